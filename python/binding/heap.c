/* The process's resident memory. */
#include "binding.h"

#include <weft/heap.h>

static PyObject *heap_trim(PyObject *Py_UNUSED(module), PyObject *args)
{
    int workspaces;
    size_t resident;

    return PyArg_ParseTuple(args, "p", &workspaces) &&
                   succeeded(weft_heap_trim(workspaces, &resident))
               ? PyLong_FromSize_t(resident)
               : NULL;
}

/* A size of None lifts the limit. */
static PyObject *heap_limit(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *size;
    const char *library;

    if (!PyArg_ParseTuple(args, "Os", &size, &library))
        return NULL;
    const size_t bytes = size == Py_None ? SIZE_MAX : PyLong_AsSize_t(size);
    return !PyErr_Occurred() && succeeded(weft_heap_limit(bytes, library)) ? Py_NewRef(Py_None)
                                                                           : NULL;
}

/* Measures the peak while `function` runs. */
static PyObject *heap_peak(PyObject *Py_UNUSED(module), PyObject *function)
{
    weft_heap_meter *meter;
    size_t buffer;

    if (!succeeded(weft_heap_meter_start(&meter)))
        return NULL;
    PyObject *result = PyObject_CallNoArgs(function);
    const size_t peak = weft_heap_meter_stop(meter, &buffer);
    if (!result)
        return NULL;
    Py_DECREF(result);
    return Py_BuildValue("nn", (Py_ssize_t)peak, (Py_ssize_t)buffer);
}

static PyObject *heap_tally_start(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    return succeeded(weft_heap_tally_start()) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *heap_tally_read(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    size_t bytes, peak;

    if (!succeeded(weft_heap_tally_read(&bytes, &peak)))
        return NULL;
    return Py_BuildValue("nn", (Py_ssize_t)bytes, (Py_ssize_t)peak);
}

static PyObject *heap_tally_stop(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    weft_heap_tally_stop();
    Py_RETURN_NONE;
}

PyMethodDef heap_methods[] = {{"heap_trim", heap_trim, METH_VARARGS},
                              {"heap_limit", heap_limit, METH_VARARGS},
                              {"heap_peak", heap_peak, METH_O},
                              {"heap_tally_start", heap_tally_start, METH_NOARGS},
                              {"heap_tally_read", heap_tally_read, METH_NOARGS},
                              {"heap_tally_stop", heap_tally_stop, METH_NOARGS},
                              {NULL}};
