/* The extension weft._core: the C API function for function, on Python's limited API.
 *
 * Buffers cross as (address, count, dtype), and streams as their ids. */
#ifndef WEFT_BINDING_BINDING_H
#define WEFT_BINDING_BINDING_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <weft/weft.h>

/* Owns one object of the library's. */
typedef struct handle {
    PyObject base;
    void *pointer; /* NULL once destroyed */
    void (*destroy)(struct handle *self);
    PyObject *keep; /* what the object uses, such as a work's buffers */
    int calls;      /* in progress without the GIL; the last to end destroys a closed handle */
    bool closed;
} handle;

/* Once, as the module loads. On failure an exception is set. */
bool runtime_init(void);
bool handle_type_init(void);

/* Takes over `pointer`, even on failure. */
PyObject *handle_new(void *pointer, void (*destroy)(handle *self), PyObject *keep);

/* For PyArg_ParseTuple's O&, to a `handle *`. A closed handle is an error. */
int to_handle(PyObject *object, void *out);

void handle_close(handle *self);

/* These two bracket a library call: they release the GIL and keep `used` (optional) alive.
 * If the call failed, call_end returns false with an exception set. */
void call_begin(handle *used);
bool call_end(handle *used, weft_status status);

/* Retake and release the GIL around a Python callback that the library runs on the calling thread.
 * The callback may call the library again. */
void call_pause(void);
void call_resume(void);

/* Whether this thread is between call_begin and call_end, and not paused. */
bool is_in_call(void);

/* As call_end, for a call that kept the GIL. */
bool succeeded(weft_status status);

/* An instance of the exception for `status`. */
PyObject *error_new(weft_status status, const char *message);

/* For the library's threads. python_enter takes the GIL, or fails if Python is exiting. */
bool python_enter(PyGILState_STATE *state);
void python_leave(PyGILState_STATE state);
bool python_is_exiting(void);

/* Makes the pending exception this thread's last error, and clears it. */
weft_status error_from_exception(weft_status status);

/* None for NULL. The handle keeps `keep` alive until the work ends, even if it is dropped. */
PyObject *work_new(weft_work *work, PyObject *keep);

/* For O&, from an id or None to a `weft_stream *`. */
int to_stream(PyObject *object, void *out);

/* For O&, from an integer to any pointer. */
int to_address(PyObject *object, void *out);

/* For O&, from (address, row stride, column stride) to a weft_matrix. */
int to_matrix(PyObject *object, void *out);

typedef struct host_tensor {
    weft_buffer buffer;
    int64_t rows; /* -1 for a scalar */
} host_tensor;

/* Whether `tensor` is an ordinary contiguous CPU tensor, whose memory holds its values. It leaves
 * only an exception such as KeyboardInterrupt set. */
bool read_tensor(PyObject *tensor, host_tensor *out);

/* A new list of the tensors' storages, or None for None. A call in flight must hold these, since
 * `tensor.data = other` frees a tensor's memory. */
PyObject *storages_of(PyObject *tensors);

extern PyMethodDef group_methods[], call_methods[], stream_methods[], attention_methods[];
extern PyMethodDef recompute_methods[], matmul_methods[], heap_methods[], runtime_methods[];
extern PyMethodDef tensor_methods[], tensor_call_methods[], loss_methods[], experts_methods[];

#endif
