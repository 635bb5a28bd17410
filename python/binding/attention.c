/* Attention plans. A collective takes the plan's group too, to check that it is still open. */
#include "binding.h"

static void *address_of(unsigned long long number)
{
    return (void *)(uintptr_t)number;
}

static void destroy_plan(handle *self)
{
    weft_attention_plan_destroy(self->pointer);
}

/* The documents come as the bytes of int64s, or None. */
static PyObject *plan_create(PyObject *Py_UNUSED(module), PyObject *args)
{
    weft_attention_options options = {.size = sizeof options};
    weft_attention_plan *plan = NULL;
    long long length, window;
    const char *documents;
    Py_ssize_t bytes;
    handle *group;

    if (!PyArg_ParseTuple(args, "O&Lpz#Liii", to_handle, &group, &length, &options.causal,
                          &documents, &bytes, &window, &options.layout, &options.method,
                          &options.team_size))
        return NULL;
    options.length = length;
    options.window = window;
    options.documents = (const void *)documents;
    options.document_count = (size_t)bytes / sizeof *options.documents;
    call_begin(group);
    if (!call_end(group, weft_attention_plan_create(group->pointer, &options, &plan))) {
        weft_attention_plan_destroy(plan);
        return NULL;
    }
    return handle_new(plan, destroy_plan, NULL);
}

static PyObject *plan_tokens(PyObject *Py_UNUSED(module), PyObject *args)
{
    handle *plan;
    int rank;

    if (!PyArg_ParseTuple(args, "O&i", to_handle, &plan, &rank))
        return NULL;
    return PyLong_FromLongLong(weft_attention_tokens(plan->pointer, rank));
}

static PyObject *plan_positions(PyObject *Py_UNUSED(module), PyObject *args)
{
    unsigned long long positions;
    handle *plan;
    int rank;

    if (!PyArg_ParseTuple(args, "O&iK", to_handle, &plan, &rank, &positions) ||
        !succeeded(weft_attention_positions(plan->pointer, rank, address_of(positions))))
        return NULL;
    Py_RETURN_NONE;
}

static PyObject *plan_intervals(PyObject *Py_UNUSED(module), PyObject *args)
{
    unsigned long long first, end;
    long long window;
    handle *plan;
    int rank;

    if (!PyArg_ParseTuple(args, "O&iLKK", to_handle, &plan, &rank, &window, &first, &end) ||
        !succeeded(weft_attention_intervals(plan->pointer, rank, window, address_of(first),
                                            address_of(end))))
        return NULL;
    Py_RETURN_NONE;
}

/* For O&, from (batch, heads, kv heads, head size, dtype, scale, window, threads, on a GPU). */
static int to_shape(PyObject *object, void *out)
{
    weft_attention_args *args = out;
    long long batch, heads, kv_heads, head_size, window;
    int on_gpu;

    if (!PyArg_ParseTuple(object, "LLLLidLip", &batch, &heads, &kv_heads, &head_size, &args->dtype,
                          &args->scale, &window, &args->threads, &on_gpu))
        return 0;
    args->size = sizeof *args;
    args->batch = batch;
    args->heads = heads;
    args->kv_heads = kv_heads;
    args->head_size = head_size;
    args->window = window;
    args->on_gpu = on_gpu;
    return 1;
}

/* For O&, from (address, batch stride, head stride, token stride). */
static int to_tensor(PyObject *object, void *out)
{
    unsigned long long address;
    long long batch, head, token;

    if (!PyArg_ParseTuple(object, "KLLL", &address, &batch, &head, &token))
        return 0;
    *(weft_tensor *)out = (weft_tensor){address_of(address), batch, head, token};
    return 1;
}

static PyObject *attention_choose(PyObject *Py_UNUSED(module), PyObject *args)
{
    weft_attention_args a = {0};
    handle *group, *plan;
    weft_method method;
    int team_size;

    if (!PyArg_ParseTuple(args, "O&O&O&", to_handle, &group, to_handle, &plan, to_shape, &a))
        return NULL;
    call_begin(group);
    if (!call_end(group, weft_attention_choose(plan->pointer, &a, &method, &team_size)))
        return NULL;
    return Py_BuildValue("ii", (int)method, team_size);
}

/* Runs the forward pass or, given the four gradients, the backward pass. */
static PyObject *attend(PyObject *Py_UNUSED(module), PyObject *args)
{
    enum { FORWARD_ARGUMENTS = 8 };
    weft_attention_args a = {0};
    unsigned long long lse;
    handle *group, *plan;

    if (!PyArg_ParseTuple(args, "O&O&O&KO&O&O&O&|O&O&O&O&", to_handle, &group, to_handle, &plan,
                          to_shape, &a, &lse, to_tensor, &a.q, to_tensor, &a.k, to_tensor, &a.v,
                          to_tensor, &a.out, to_tensor, &a.grad_out, to_tensor, &a.grad_q,
                          to_tensor, &a.grad_k, to_tensor, &a.grad_v))
        return NULL;
    a.lse = address_of(lse);
    const bool backward = PyTuple_Size(args) > FORWARD_ARGUMENTS;
    call_begin(group);
    return call_end(group, (backward ? weft_attention_backward
                                     : weft_attention_forward)(plan->pointer, &a))
               ? Py_NewRef(Py_None)
               : NULL;
}

PyMethodDef attention_methods[] = {{"plan_create", plan_create, METH_VARARGS},
                                   {"plan_tokens", plan_tokens, METH_VARARGS},
                                   {"plan_positions", plan_positions, METH_VARARGS},
                                   {"plan_intervals", plan_intervals, METH_VARARGS},
                                   {"attention_choose", attention_choose, METH_VARARGS},
                                   {"attend", attend, METH_VARARGS},
                                   {NULL}};
