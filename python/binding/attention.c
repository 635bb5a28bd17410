/* Attention plans. Each function takes the plan's group too, to be sure that it is open. */
#include "binding.h"

static void *address_of(unsigned long long number)
{
    return (void *)(uintptr_t)number;
}

static void destroy_plan(handle *self)
{
    weft_attention_plan_destroy(self->pointer);
}

static PyObject *plan_create(PyObject *Py_UNUSED(module), PyObject *args)
{
    weft_attention_options options = {.size = sizeof options, .method = WEFT_METHOD_RING};
    weft_attention_plan *plan = NULL;
    long long length;
    handle *group;

    if (!PyArg_ParseTuple(args, "O&Lpi", to_handle, &group, &length, &options.causal,
                          &options.layout))
        return NULL;
    options.length = length;
    call_begin(group);
    if (!call_end(group, weft_attention_plan_create(group->pointer, &options, &plan))) {
        weft_attention_plan_destroy(plan);
        return NULL;
    }
    return handle_new(plan, destroy_plan, NULL);
}

/* As the bytes of int64s. */
static PyObject *plan_positions(PyObject *Py_UNUSED(module), PyObject *args)
{
    handle *group, *plan;
    int rank;

    if (!PyArg_ParseTuple(args, "O&O&i", to_handle, &group, to_handle, &plan, &rank))
        return NULL;
    const int64_t tokens = Py_MAX(weft_attention_tokens(plan->pointer, rank), 0);
    PyObject *bytes = PyBytes_FromStringAndSize(NULL, tokens * (Py_ssize_t)sizeof tokens);
    if (bytes && !succeeded(weft_attention_positions(plan->pointer, rank,
                                                     (int64_t *)PyBytes_AsString(bytes))))
        Py_CLEAR(bytes);
    return bytes;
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

/* With the four gradients it is the backward pass. */
static PyObject *attend(PyObject *Py_UNUSED(module), PyObject *args)
{
    weft_attention_args a = {.size = sizeof a, .grad_v.token_stride = -1};
    long long batch, heads, kv_heads, head_size;
    unsigned long long lse;
    handle *group, *plan;

    if (!PyArg_ParseTuple(args, "O&O&(LLLL)diKO&O&O&O&|O&O&O&O&", to_handle, &group, to_handle,
                          &plan, &batch, &heads, &kv_heads, &head_size, &a.scale, &a.threads, &lse,
                          to_tensor, &a.q, to_tensor, &a.k, to_tensor, &a.v, to_tensor, &a.out,
                          to_tensor, &a.grad_out, to_tensor, &a.grad_q, to_tensor, &a.grad_k,
                          to_tensor, &a.grad_v))
        return NULL;
    a.batch = batch;
    a.heads = heads;
    a.kv_heads = kv_heads;
    a.head_size = head_size;
    a.lse = address_of(lse);
    const bool backward = a.grad_v.token_stride >= 0;
    call_begin(group);
    return call_end(group, (backward ? weft_attention_backward
                                     : weft_attention_forward)(plan->pointer, &a))
               ? Py_NewRef(Py_None)
               : NULL;
}

PyMethodDef attention_methods[] = {{"plan_create", plan_create, METH_VARARGS},
                                   {"plan_positions", plan_positions, METH_VARARGS},
                                   {"attend", attend, METH_VARARGS},
                                   {NULL}};
