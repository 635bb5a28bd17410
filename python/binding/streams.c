/* Work handles, continuations and streams. */
#include "binding.h"

#include <weft/gpu.h>

static void release_object(void *object, weft_status Py_UNUSED(status),
                           const char *Py_UNUSED(message))
{
    PyGILState_STATE state;

    if (python_enter(&state)) {
        Py_DECREF((PyObject *)object);
        python_leave(state);
    }
}

static void destroy_work(handle *self)
{
    /* If the callback cannot be attached, the buffers leak, which is safer than freeing them. */
    if (self->keep && !weft_work_done(self->pointer))
        weft_work_notify(self->pointer, release_object, Py_NewRef(self->keep));
    weft_work_release(self->pointer);
}

PyObject *work_new(weft_work *work, PyObject *keep)
{
    return work ? handle_new(work, destroy_work, keep) : Py_NewRef(Py_None);
}

static PyObject *work_done(PyObject *Py_UNUSED(module), PyObject *object)
{
    handle *work;
    return to_handle(object, (void *)&work) ? PyBool_FromLong(weft_work_done(work->pointer)) : NULL;
}

static PyObject *work_sender(PyObject *Py_UNUSED(module), PyObject *object)
{
    handle *work;
    return to_handle(object, (void *)&work) ? PyLong_FromLong(weft_work_sender(work->pointer))
                                            : NULL;
}

static PyObject *work_wait(PyObject *Py_UNUSED(module), PyObject *args)
{
    unsigned long long timeout_ms;
    handle *work;

    if (!PyArg_ParseTuple(args, "O&K", to_handle, &work, &timeout_ms))
        return NULL;
    call_begin(work);
    const bool ok = call_end(work, weft_work_wait(work->pointer, timeout_ms));
    /* A future keeps its work's handle, and should not keep the buffers with it. */
    if (weft_work_done(work->pointer))
        Py_CLEAR(work->keep);
    return ok ? Py_NewRef(Py_None) : NULL;
}

static void call_back(void *function, weft_status status, const char *message)
{
    PyGILState_STATE state;

    if (!python_enter(&state))
        return;
    PyObject *result = PyObject_CallFunction(
        function, "(N)", status == WEFT_OK ? Py_NewRef(Py_None) : error_new(status, message));
    if (!result)
        PyErr_WriteUnraisable(function);
    Py_XDECREF(result);
    Py_DECREF((PyObject *)function);
    python_leave(state);
}

static PyObject *work_notify(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *function;
    handle *work;

    if (!PyArg_ParseTuple(args, "O&O", to_handle, &work, &function))
        return NULL;
    if (succeeded(weft_work_notify(work->pointer, call_back, Py_NewRef(function))))
        Py_RETURN_NONE;
    Py_DECREF(function);
    return NULL;
}

static void destroy_continuation(handle *self)
{
    weft_continuation_release(self->pointer);
}

static PyObject *continuation_create(PyObject *Py_UNUSED(module), PyObject *args)
{
    weft_continuation *continuation;
    handle *after = NULL;
    const char *name;

    if (!PyArg_ParseTuple(args, "s|O&", &name, to_handle, &after) ||
        !succeeded(weft_continuation_create(name, after ? after->pointer : NULL, &continuation)))
        return NULL;
    return handle_new(continuation, destroy_continuation, NULL);
}

typedef struct python_call {
    PyObject *function, *argument, *result;
} python_call;

static weft_status make_call(void *context)
{
    python_call *call = context;

    call->result = PyObject_CallFunctionObjArgs(call->function, call->argument, NULL);
    return WEFT_OK;
}

/* Also releases the continuation, since a traceback could keep the handle alive. */
static PyObject *continuation_call(PyObject *Py_UNUSED(module), PyObject *args)
{
    python_call call = {NULL};
    handle *continuation;

    if (!PyArg_ParseTuple(args, "O&OO", to_handle, &continuation, &call.function, &call.argument))
        return NULL;
    weft_continuation_run(continuation->pointer, make_call, &call);
    handle_close(continuation);
    return call.result;
}

int to_stream(PyObject *object, void *out)
{
    *(weft_stream **)out = NULL;
    if (object == Py_None)
        return 1;
    const long long id = PyLong_AsLongLong(object);
    return !PyErr_Occurred() && succeeded(weft_stream_from_id(id, (weft_stream **)out));
}

static PyObject *stream_acquire(PyObject *Py_UNUSED(module), PyObject *args)
{
    weft_stream *stream;
    int high, device;

    if (!PyArg_ParseTuple(args, "pi", &high, &device) ||
        !succeeded(
            weft_stream_acquire(device, high ? WEFT_PRIORITY_HIGH : WEFT_PRIORITY_NORMAL, &stream)))
        return NULL;
    return PyLong_FromLongLong(weft_stream_id(stream));
}

static PyObject *wrap_with(__typeof__(weft_stream_wrap_cuda) *wrap, PyObject *args)
{
    unsigned long long address;
    weft_stream *stream;
    int device;

    if (!PyArg_ParseTuple(args, "iK", &device, &address) ||
        !succeeded(wrap(device, (void *)(uintptr_t)address, &stream)))
        return NULL;
    return PyLong_FromLongLong(weft_stream_id(stream));
}

static PyObject *stream_wrap_cuda(PyObject *Py_UNUSED(module), PyObject *args)
{
    return wrap_with(weft_stream_wrap_cuda, args);
}

static PyObject *stream_wrap_acl(PyObject *Py_UNUSED(module), PyObject *args)
{
    return wrap_with(weft_stream_wrap_acl, args);
}

static PyObject *group_set_streams(PyObject *Py_UNUSED(module), PyObject *args)
{
    weft_stream *collectives, *p2p;
    handle *group;

    if (!PyArg_ParseTuple(args, "O&O&O&", to_handle, &group, to_stream, &collectives, to_stream,
                          &p2p))
        return NULL;
    call_begin(group);
    return call_end(group, weft_group_set_streams(group->pointer, collectives, p2p))
               ? Py_NewRef(Py_None)
               : NULL;
}

static PyObject *stream_device(PyObject *Py_UNUSED(module), PyObject *id)
{
    weft_stream *stream;
    return to_stream(id, (void *)&stream) ? PyLong_FromLong(weft_stream_device(stream)) : NULL;
}

static PyObject *stream_release(PyObject *Py_UNUSED(module), PyObject *args)
{
    weft_stream *stream;
    long long id;

    if (!PyArg_ParseTuple(args, "L", &id))
        return NULL;
    if (weft_stream_from_id(id, &stream) == WEFT_OK) /* a forked child finalises its parent's too */
        weft_stream_release(stream);
    Py_RETURN_NONE;
}

static PyObject *stream_is_high_priority(PyObject *Py_UNUSED(module), PyObject *id)
{
    weft_stream *stream;
    return to_stream(id, (void *)&stream)
               ? PyBool_FromLong(weft_stream_priority(stream) == WEFT_PRIORITY_HIGH)
               : NULL;
}

static weft_status call_function(void *function)
{
    PyGILState_STATE state;

    if (!python_enter(&state))
        return weft_set_error(WEFT_ERR_FUNCTION, "Python is exiting");
    PyObject *result = PyObject_CallNoArgs(function);
    const weft_status status = result ? WEFT_OK : error_from_exception(WEFT_ERR_FUNCTION);
    Py_XDECREF(result);
    python_leave(state);
    return status;
}

static PyObject *stream_run(PyObject *Py_UNUSED(module), PyObject *args)
{
    weft_stream *stream;
    PyObject *function;
    weft_work *work;

    if (!PyArg_ParseTuple(args, "O&O", to_stream, &stream, &function))
        return NULL;
    /* Here and below CUDA may wait for room in a stream that a Python function is holding up. */
    call_begin(NULL);
    const weft_status status = weft_stream_run(stream, call_function, function, &work);
    return call_end(NULL, status) ? work_new(work, function) : NULL;
}

static PyObject *stream_record(PyObject *Py_UNUSED(module), PyObject *id)
{
    weft_stream *stream;
    weft_work *work;

    if (!to_stream(id, (void *)&stream))
        return NULL;
    call_begin(NULL);
    const weft_status status = weft_stream_record(stream, &work);
    return call_end(NULL, status) ? work_new(work, NULL) : NULL;
}

static PyObject *stream_wait_for(PyObject *Py_UNUSED(module), PyObject *args)
{
    weft_stream *stream;
    handle *work;

    if (!PyArg_ParseTuple(args, "O&O&", to_stream, &stream, to_handle, &work))
        return NULL;
    call_begin(work);
    return call_end(work, weft_stream_wait_for(stream, work->pointer)) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *stream_wait(PyObject *Py_UNUSED(module), PyObject *args)
{
    unsigned long long timeout_ms;
    weft_stream *stream;

    if (!PyArg_ParseTuple(args, "O&K", to_stream, &stream, &timeout_ms))
        return NULL;
    call_begin(NULL);
    return call_end(NULL, weft_stream_wait(stream, timeout_ms)) ? Py_NewRef(Py_None) : NULL;
}

PyMethodDef stream_methods[] = {
    {"work_done", work_done, METH_O},
    {"work_sender", work_sender, METH_O},
    {"work_wait", work_wait, METH_VARARGS},
    {"work_notify", work_notify, METH_VARARGS},
    {"continuation_create", continuation_create, METH_VARARGS},
    {"continuation_call", continuation_call, METH_VARARGS},
    {"stream_acquire", stream_acquire, METH_VARARGS},
    {"stream_wrap_cuda", stream_wrap_cuda, METH_VARARGS},
    {"stream_wrap_acl", stream_wrap_acl, METH_VARARGS},
    {"group_set_streams", group_set_streams, METH_VARARGS},
    {"stream_device", stream_device, METH_O},
    {"stream_release", stream_release, METH_VARARGS},
    {"stream_is_high_priority", stream_is_high_priority, METH_O},
    {"stream_run", stream_run, METH_VARARGS},
    {"stream_record", stream_record, METH_O},
    {"stream_wait_for", stream_wait_for, METH_VARARGS},
    {"stream_wait", stream_wait, METH_VARARGS},
    {NULL},
};
