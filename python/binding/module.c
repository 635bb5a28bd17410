/* The module's set-up, and the functions that need no handle. */
#include "binding.h"

static PyObject *version(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    return PyUnicode_FromString(weft_version());
}

static PyObject *isa(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    const char *name;
    return succeeded(weft_isa(&name)) ? PyUnicode_FromString(name) : NULL;
}

static PyObject *trace_write(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *folder;
    Py_ssize_t length;

    if (!PyArg_ParseTuple(args, "z#", &folder, &length))
        return NULL;
    call_begin(NULL);
    return call_end(NULL, weft_trace_write(folder)) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *trace_begin(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *name;
    return PyArg_ParseTuple(args, "s", &name) ? PyLong_FromUnsignedLongLong(weft_trace_begin(name))
                                              : NULL;
}

static PyObject *trace_end(PyObject *Py_UNUSED(module), PyObject *args)
{
    unsigned long long span;

    if (!PyArg_ParseTuple(args, "K", &span))
        return NULL;
    weft_trace_end(span);
    Py_RETURN_NONE;
}

static PyMethodDef module_methods[] = {
    {"version", version, METH_NOARGS},          {"isa", isa, METH_NOARGS},
    {"trace_write", trace_write, METH_VARARGS}, {"trace_begin", trace_begin, METH_VARARGS},
    {"trace_end", trace_end, METH_VARARGS},     {NULL},
};

static bool add_enumerations(PyObject *module)
{
    PyObject *dtypes = PyDict_New(), *ops = PyDict_New();
    bool ok = dtypes && ops;

    for (int value = 0; ok && (weft_dtype_name(value) || weft_op_name(value)); value++) {
        PyObject *number = PyLong_FromLong(value);
        const char *dtype = weft_dtype_name(value), *op = weft_op_name(value);
        ok = number && (!dtype || PyDict_SetItemString(dtypes, dtype, number) == 0) &&
             (!op || PyDict_SetItemString(ops, op, number) == 0);
        Py_XDECREF(number);
    }
    ok = ok && PyModule_AddObjectRef(module, "DTYPES", dtypes) == 0 &&
         PyModule_AddObjectRef(module, "OPS", ops) == 0 &&
         PyModule_AddIntConstant(module, "ANY_RANK", WEFT_ANY_RANK) == 0;
    Py_XDECREF(dtypes);
    Py_XDECREF(ops);
    return ok;
}

PyMODINIT_FUNC PyInit__core(void); /* NOLINT(bugprone-reserved-identifier) */

PyMODINIT_FUNC PyInit__core(void) /* NOLINT(bugprone-reserved-identifier) */
{
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "weft._core", .m_size = -1,
                                     .m_methods = module_methods};
    PyMethodDef *const tables[] = {runtime_methods,     group_methods,     call_methods,
                                   stream_methods,      recompute_methods, heap_methods,
                                   matmul_methods,      attention_methods, tensor_methods,
                                   tensor_call_methods, loss_methods,      experts_methods};
    PyObject *module = runtime_init() && handle_type_init() ? PyModule_Create(&definition) : NULL;
    bool ok = module && add_enumerations(module);

    for (size_t i = 0; ok && i < sizeof tables / sizeof *tables; i++)
        ok = PyModule_AddFunctions(module, tables[i]) == 0;
    if (!ok)
        Py_CLEAR(module);
    return module;
}
