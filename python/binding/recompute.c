/* The recompute solver. Modules cross as the bytes of an array of structs. */
#include "binding.h"

#include <weft/recompute.h>

/* (flags, modules planned for, the plan's fields). If nothing fits the budget, the flags are None,
 * so that the caller can try another before it reports the smallest. */
static PyObject *run(handle *group, const weft_recompute_problem *problem,
                     weft_recompute_module *modules, bool *flags)
{
    weft_recompute_plan plan = {sizeof plan};

    call_begin(group);
    const weft_status status =
        group ? weft_recompute_agree(group->pointer, problem, flags, &plan, modules)
              : weft_recompute_solve(problem, flags, &plan);
    const bool too_small = status == WEFT_ERR_INVALID && plan.least_budget_bytes >= 0;
    if (!call_end(group, too_small ? WEFT_OK : status))
        return NULL;
    return Py_BuildValue("y#y#(LLLdd)", too_small ? NULL : (char *)flags,
                         (Py_ssize_t)problem->count, (char *)modules,
                         (Py_ssize_t)(problem->count * sizeof *modules), (long long)plan.peak_bytes,
                         (long long)plan.held_bytes, (long long)plan.least_budget_bytes,
                         plan.extra_seconds, plan.loss_seconds);
}

/* With a group, all ranks get the same plan. */
static PyObject *recompute_solve(PyObject *Py_UNUSED(module), PyObject *args)
{
    weft_recompute_problem problem = {.size = sizeof problem};
    handle *group = NULL;
    const char *bytes;
    Py_ssize_t length;
    long long budget;

    if (!PyArg_ParseTuple(args, "y#Ldp|O&", &bytes, &length, &budget, &problem.in_flight,
                          &problem.count_recomputation, to_handle, &group))
        return NULL;
    weft_recompute_module *modules = PyMem_Malloc((size_t)length);
    problem.count = (size_t)length / sizeof *modules;
    bool *flags = PyMem_Calloc(problem.count, sizeof *flags);
    problem.modules = modules ? memcpy(modules, bytes, (size_t)length) : NULL;
    problem.budget_bytes = budget;

    PyObject *result = modules && flags ? run(group, &problem, modules, flags) : PyErr_NoMemory();
    PyMem_Free(modules);
    PyMem_Free(flags);
    return result;
}

static PyObject *recompute_in_flight(PyObject *Py_UNUSED(module), PyObject *args)
{
    int stage, stages, micro_batches, chunks;
    double in_flight;

    if (!PyArg_ParseTuple(args, "iiii", &stage, &stages, &micro_batches, &chunks) ||
        !succeeded(weft_recompute_in_flight(stage, stages, micro_batches, chunks, &in_flight)))
        return NULL;
    return PyFloat_FromDouble(in_flight);
}

PyMethodDef recompute_methods[] = {{"recompute_solve", recompute_solve, METH_VARARGS},
                                   {"recompute_in_flight", recompute_in_flight, METH_VARARGS},
                                   {NULL}};
