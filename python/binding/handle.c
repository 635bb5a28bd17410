#include "binding.h"

static PyTypeObject *handle_type;

void handle_close(handle *self)
{
    self->closed = true;
    if (self->calls > 0 || !self->pointer)
        return;
    handle last = *self; /* destroying may release the GIL, and another thread close it again */
    self->pointer = NULL;
    self->keep = NULL;
    last.destroy(&last);
    Py_XDECREF(last.keep);
}

static void dealloc(PyObject *object)
{
    /* At exit the process's end tells the peers, and work in flight must keep its buffers. */
    if (!python_is_exiting())
        handle_close((handle *)object);
    PyObject_Free(object);
    Py_DECREF(handle_type);
}

bool handle_type_init(void)
{
    static PyType_Slot slots[] = {{Py_tp_dealloc, __extension__(void *) dealloc}, {0, NULL}};
    static PyType_Spec spec = {"weft._core.Handle", sizeof(handle), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};

    handle_type = (PyTypeObject *)PyType_FromSpec(&spec);
    return handle_type != NULL;
}

PyObject *handle_new(void *pointer, void (*destroy)(handle *self), PyObject *keep)
{
    handle spare = {.pointer = NULL};
    handle *made = (handle *)PyType_GenericAlloc(handle_type, 0), *self = made ? made : &spare;

    self->pointer = pointer;
    self->destroy = destroy;
    self->keep = Py_XNewRef(keep);
    if (!made)
        handle_close(self);
    return (PyObject *)made;
}

int to_handle(PyObject *object, void *out)
{
    if (Py_TYPE(object) != handle_type) {
        PyErr_SetString(PyExc_TypeError, "expected a weft handle");
        return 0;
    }
    *(handle **)out = (handle *)object;
    return !((handle *)object)->closed ||
           succeeded(weft_set_error(WEFT_ERR_INVALID, "the group has been closed"));
}

void call_begin(handle *used)
{
    if (used)
        used->calls++;
    call_resume();
}

bool call_end(handle *used, weft_status status)
{
    call_pause();
    const bool ok = succeeded(status) && !PyErr_Occurred();
    if (used && --used->calls == 0 && used->closed)
        handle_close(used);
    return ok;
}
