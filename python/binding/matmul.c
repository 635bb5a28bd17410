/* Grouped matrix products. They always block. */
#include "binding.h"

int to_matrix(PyObject *object, void *out)
{
    unsigned long long address;
    long long row, column;

    if (!PyArg_ParseTuple(object, "KLL", &address, &row, &column))
        return 0;
    *(weft_matrix *)out = (weft_matrix){(void *)(uintptr_t)address, row, column};
    return 1;
}

/* From (m, k, n, x, w, y, the bias's address, packed, the shares as int64s or empty). */
static bool read_problem(PyObject *object, const handle *group, weft_matmul_problem *problem)
{
    unsigned long long bias;
    long long m, k, n;
    Py_ssize_t bytes;
    int packed;

    if (!PyArg_ParseTuple(object, "LLLO&O&O&Kpy#", &m, &k, &n, to_matrix, &problem->x, to_matrix,
                          &problem->w, to_matrix, &problem->y, &bias, &packed, &problem->shares,
                          &bytes))
        return false;
    problem->m = m;
    problem->k = k;
    problem->n = n;
    problem->bias = (void *)(uintptr_t)bias;
    problem->packed = packed;
    if (!group || bytes != weft_group_size(group->pointer) * (Py_ssize_t)sizeof(int64_t))
        problem->shares = NULL;
    return true;
}

static weft_status dispatch(const char *name, const handle *group, const weft_matmul_args *args)
{
    if (!group)
        return weft_matmul(args, NULL);
    if (strcmp(name, "all_reduce") == 0)
        return weft_matmul_all_reduce(group->pointer, args, NULL);
    if (strcmp(name, "reduce_scatter") == 0)
        return weft_matmul_reduce_scatter(group->pointer, args, NULL);
    return weft_matmul_agree(group->pointer, args);
}

/* Without a group, computes the local product. */
static PyObject *matmul(PyObject *Py_UNUSED(module), PyObject *args)
{
    weft_matmul_args a = {.size = sizeof a};
    PyObject *maybe_group, *list;
    handle *group = NULL;
    const char *name;
    int threads;

    if (!PyArg_ParseTuple(args, "OsiiiO!", &maybe_group, &name, &a.dtype, &a.bias_dtype, &threads,
                          &PyList_Type, &list) ||
        (maybe_group != Py_None && !to_handle(maybe_group, (void *)&group)))
        return NULL;
    a.threads = threads;
    a.count = (size_t)PyList_Size(list);
    weft_matmul_problem *problems = PyMem_Calloc(a.count, sizeof *problems);
    if (!problems)
        return PyErr_NoMemory();

    bool ok = true;
    for (size_t i = 0; ok && i < a.count; i++)
        ok = read_problem(PyList_GetItem(list, (Py_ssize_t)i), group, &problems[i]);
    if (ok) {
        a.problems = problems;
        call_begin(group);
        ok = call_end(group, dispatch(name, group, &a));
    }
    PyMem_Free(problems);
    return ok ? Py_NewRef(Py_None) : NULL;
}

PyMethodDef matmul_methods[] = {{"matmul", matmul, METH_VARARGS}, {NULL}};
