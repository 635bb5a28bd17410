/* From a tensor to its buffer, through DLPack's C exchange API. Asking PyTorch's Python methods for
 * the same facts takes longer than a small collective. */
#include "binding.h"

enum { DLPACK_MAJOR_VERSION = 1, DLPACK_CPU = 1 };

/* The layouts of DLTensor and DLPackExchangeAPI, which are fixed within a major version. */
typedef struct dlpack_tensor {
    char *data;
    int32_t device_type, device_id, ndim;
    uint32_t dtype;
    const int64_t *shape, *strides;
    uint64_t byte_offset;
} dlpack_tensor;

typedef struct dlpack_api {
    uint32_t major, minor;
    const struct dlpack_api *previous;
    void (*unused[3])(void);
    int (*describe)(void *object, dlpack_tensor *out); /* optional */
} dlpack_api;

/* A tensor without memory has its storage offset in bytes as its address. None is this large. */
#define MAX_STORAGE_OFFSET (UINT64_C(1) << 44)

static const dlpack_api *api;
static PyObject *classes, *dtypes, *dtype_name, *is_neg_name, *storage_name, *storage_offset_name;

/* Takes the framework's capsule, its set of ordinary classes, and a dict from its types to C's. */
static PyObject *use_tensors(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *capsule;

    if (!PyArg_ParseTuple(args, "OO!O!", &capsule, &PySet_Type, &classes, &PyDict_Type, &dtypes))
        return NULL;
    Py_INCREF(classes);
    Py_INCREF(dtypes);
    dtype_name = PyUnicode_InternFromString("dtype");
    is_neg_name = PyUnicode_InternFromString("is_neg");
    storage_name = PyUnicode_InternFromString("untyped_storage");
    storage_offset_name = PyUnicode_InternFromString("storage_offset");
    const dlpack_api *found = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
    if (PyErr_Occurred())
        return NULL;
    while (found && found->major != DLPACK_MAJOR_VERSION)
        found = found->previous;
    api = found && found->describe ? found : NULL;
    Py_RETURN_NONE;
}

/* Takes over `object`, which may be NULL. -1 on failure. */
static long long take_integer(PyObject *object)
{
    const long long value = object ? PyLong_AsLongLong(object) : -1;

    Py_XDECREF(object);
    return value;
}

/* DLPack's own codes do not tell all of PyTorch's types apart. */
static bool read_dtype(PyObject *tensor, weft_dtype *out)
{
    PyObject *dtype = PyObject_GetAttr(tensor, dtype_name);
    PyObject *code = dtype ? PyDict_GetItemWithError(dtypes, dtype) : NULL;

    Py_XDECREF(dtype);
    if (code)
        *out = (weft_dtype)PyLong_AsLong(code);
    return code != NULL;
}

static bool count_contiguous(const dlpack_tensor *tensor, size_t *count)
{
    bool is_contiguous = true;

    *count = 1;
    for (int i = tensor->ndim - 1; i >= 0; i--) {
        is_contiguous &= tensor->shape[i] == 1 || (size_t)tensor->strides[i] == *count;
        *count *= (size_t)tensor->shape[i];
    }
    return is_contiguous || *count == 0;
}

/* FSDP, for one, frees a parameter's storage and keeps its shape. */
static bool has_memory(PyObject *tensor, weft_buffer buffer)
{
    if (buffer.count == 0 || (uintptr_t)buffer.data > MAX_STORAGE_OFFSET)
        return true;
    const long long offset =
        take_integer(PyObject_CallMethodObjArgs(tensor, storage_offset_name, NULL));
    return offset >= 0 && (uintptr_t)buffer.data > (size_t)offset * weft_dtype_size(buffer.dtype);
}

/* PyTorch raises for a tensor that is sparse, nested or wrapped by torch.func. */
static bool describe(PyObject *tensor, host_tensor *out)
{
    weft_buffer *buffer = &out->buffer;
    dlpack_tensor described;

    if (PySet_Contains(classes, (PyObject *)Py_TYPE(tensor)) != 1 ||
        !read_dtype(tensor, &buffer->dtype) || api->describe(tensor, &described) != 0 ||
        described.device_type != DLPACK_CPU || !count_contiguous(&described, &buffer->count))
        return false;
    buffer->data = buffer->count > 0 ? described.data + described.byte_offset : NULL;
    buffer->stream = NULL;
    out->rows = described.ndim > 0 ? described.shape[0] : -1;
    return take_integer(PyObject_CallMethodObjArgs(tensor, is_neg_name, NULL)) == 0 &&
           has_memory(tensor, *buffer);
}

bool read_tensor(PyObject *tensor, host_tensor *out)
{
    if (api && tensor && describe(tensor, out))
        return true;
    if (PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_Exception))
        PyErr_Clear();
    return false;
}

PyObject *storages_of(PyObject *tensors)
{
    if (tensors == Py_None)
        return Py_NewRef(Py_None);
    PyObject *storages = PySequence_List(tensors);

    for (Py_ssize_t i = 0; storages && i < PyList_Size(storages); i++) {
        PyObject *storage =
            PyObject_CallMethodObjArgs(PyList_GetItem(storages, i), storage_name, NULL);
        if (!storage || PyList_SetItem(storages, i, storage) != 0)
            Py_CLEAR(storages);
    }
    return storages;
}

static PyObject *host_buffer(PyObject *Py_UNUSED(module), PyObject *object)
{
    host_tensor tensor;

    if (!read_tensor(object, &tensor))
        return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
    return Py_BuildValue("KKi", (unsigned long long)(uintptr_t)tensor.buffer.data,
                         (unsigned long long)tensor.buffer.count, (int)tensor.buffer.dtype);
}

PyMethodDef tensor_methods[] = {
    {"use_tensors", use_tensors, METH_VARARGS},
    {"host_buffer", host_buffer, METH_O},
    {NULL},
};
