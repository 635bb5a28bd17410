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

/* The documents come as the bytes of int64s, or None. Another plan may follow, for its layout, with
 * the addresses of first_key and end_key and the number of their rows. */
static PyObject *plan_create(PyObject *Py_UNUSED(module), PyObject *args)
{
    weft_attention_options options = {.size = sizeof options};
    weft_attention_plan *plan = NULL;
    unsigned long long first_key = 0, end_key = 0;
    long long length, window, rows = 0;
    const char *documents;
    Py_ssize_t bytes;
    handle *group, *layout_of = NULL;

    if (!PyArg_ParseTuple(args, "O&Lpz#Liii|O&KKL", to_handle, &group, &length, &options.causal,
                          &documents, &bytes, &window, &options.layout, &options.method,
                          &options.team_size, to_handle, &layout_of, &first_key, &end_key, &rows))
        return NULL;
    options.length = length;
    options.window = window;
    options.documents = (const void *)documents;
    options.document_count = (size_t)bytes / sizeof *options.documents;
    options.layout_of = layout_of ? layout_of->pointer : NULL;
    options.first_key = address_of(first_key);
    options.end_key = address_of(end_key);
    options.interval_rows = rows;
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

/* For O&, from the fields of `Shape` in plan.py. */
static int to_shape(PyObject *object, void *out)
{
    weft_attention_args *args = out;
    long long batch, heads, kv_heads, head_size, value_size, window;
    int on_gpu;

    if (!PyArg_ParseTuple(object, "LLLLLidLip", &batch, &heads, &kv_heads, &head_size, &value_size,
                          &args->dtype, &args->scale, &window, &args->threads, &on_gpu))
        return 0;
    args->size = sizeof *args;
    args->batch = batch;
    args->heads = heads;
    args->kv_heads = kv_heads;
    args->head_size = head_size;
    args->value_size = value_size;
    args->window = window;
    args->on_gpu = on_gpu;
    return 1;
}

/* For O&, from softcap, dropout, the seed, and the addresses of sinks, slopes and grad_sinks. */
static int to_scores(PyObject *object, void *out)
{
    weft_attention_args *args = out;
    unsigned long long seed, sinks, slopes, grad_sinks;

    if (!PyArg_ParseTuple(object, "ddKKKK", &args->softcap, &args->dropout, &seed, &sinks, &slopes,
                          &grad_sinks))
        return 0;
    args->seed = seed;
    args->sinks = address_of(sinks);
    args->alibi_slopes = address_of(slopes);
    args->grad_sinks = address_of(grad_sinks);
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

    if (!PyArg_ParseTuple(args, "O&O&O&O&", to_handle, &group, to_handle, &plan, to_shape, &a,
                          to_scores, &a))
        return NULL;
    call_begin(group);
    if (!call_end(group, weft_attention_choose(plan->pointer, &a, &method, &team_size)))
        return NULL;
    return Py_BuildValue("ii", (int)method, team_size);
}

/* Runs the forward pass or, given the four gradients, the backward pass. */
static PyObject *attend(PyObject *Py_UNUSED(module), PyObject *args)
{
    enum { FORWARD_ARGUMENTS = 9 };
    weft_attention_args a = {0};
    unsigned long long lse;
    handle *group, *plan;

    if (!PyArg_ParseTuple(args, "O&O&O&O&KO&O&O&O&|O&O&O&O&", to_handle, &group, to_handle, &plan,
                          to_shape, &a, to_scores, &a, &lse, to_tensor, &a.q, to_tensor, &a.k,
                          to_tensor, &a.v, to_tensor, &a.out, to_tensor, &a.grad_out, to_tensor,
                          &a.grad_q, to_tensor, &a.grad_k, to_tensor, &a.grad_v))
        return NULL;
    a.lse = address_of(lse);
    const bool backward = PyTuple_Size(args) > FORWARD_ARGUMENTS;
    call_begin(group);
    return call_end(group, (backward ? weft_attention_backward
                                     : weft_attention_forward)(plan->pointer, &a))
               ? Py_NewRef(Py_None)
               : NULL;
}

/* One query of each batch row. */
static PyObject *decode(PyObject *Py_UNUSED(module), PyObject *args)
{
    weft_decode_step step = {.size = sizeof step};
    weft_attention_args a = {0};
    long long position, keys;
    handle *group;

    if (!PyArg_ParseTuple(args, "O&O&O&LLO&O&O&O&O&O&", to_handle, &group, to_shape, &a, to_scores,
                          &a, &position, &keys, to_address, &step.key_positions, to_address,
                          &step.first_positions, to_tensor, &a.q, to_tensor, &a.k, to_tensor, &a.v,
                          to_tensor, &a.out))
        return NULL;
    step.position = position;
    step.keys = keys;
    call_begin(group);
    return call_end(group, weft_attention_decode(group->pointer, &step, &a)) ? Py_NewRef(Py_None)
                                                                             : NULL;
}

/* The forward pass takes q, k, v and out. The backward pass takes out's gradient in its place, and
 * then the gradients to write. */
static PyObject *recurrence(PyObject *Py_UNUSED(module), PyObject *args)
{
    enum { FORWARD_ARGUMENTS = 10 };
    weft_recurrence_args a = {.size = sizeof a};
    const bool backward = PyTuple_Size(args) > FORWARD_ARGUMENTS;
    long long rule, batch, heads, key_heads, key_size, value_size;
    handle *group, *plan;

    if (!PyArg_ParseTuple(
            args, "O&O&(LLLLLLidi)O&O&O&O&O&O&O&|O&O&O&O&O&", to_handle, &group, to_handle, &plan,
            &rule, &batch, &heads, &key_heads, &key_size, &value_size, &a.dtype, &a.scale,
            &a.threads, to_address, &a.states, to_tensor, &a.q, to_tensor, &a.k, to_tensor, &a.v,
            to_address, &a.log_decay, to_address, &a.beta, to_tensor,
            backward ? &a.grad_out : &a.out, to_tensor, &a.grad_q, to_tensor, &a.grad_k, to_tensor,
            &a.grad_v, to_address, &a.grad_log_decay, to_address, &a.grad_beta))
        return NULL;
    a.rule = rule;
    a.batch = batch;
    a.heads = heads;
    a.key_heads = key_heads;
    a.key_size = key_size;
    a.value_size = value_size;
    call_begin(group);
    return call_end(group, (backward ? weft_recurrence_backward
                                     : weft_recurrence_forward)(plan->pointer, &a))
               ? Py_NewRef(Py_None)
               : NULL;
}

PyMethodDef attention_methods[] = {{"plan_create", plan_create, METH_VARARGS},
                                   {"plan_tokens", plan_tokens, METH_VARARGS},
                                   {"plan_positions", plan_positions, METH_VARARGS},
                                   {"plan_intervals", plan_intervals, METH_VARARGS},
                                   {"attention_choose", attention_choose, METH_VARARGS},
                                   {"attend", attend, METH_VARARGS},
                                   {"decode", decode, METH_VARARGS},
                                   {"recurrence", recurrence, METH_VARARGS},
                                   {NULL}};
