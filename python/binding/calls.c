/* Collectives, sends and receives. Each returns a handle if it was given something to keep alive,
 * and otherwise blocks. Two optional arguments follow: the call's own timeout in milliseconds, and
 * (copy_in, copy_out) as for weft_stage_next_call, which the caller keeps alive. */
#include "calls.h"

static const char *const names[] = {
    [BARRIER] = "barrier",
    [BROADCAST] = "broadcast",
    [ALL_REDUCE] = "all_reduce",
    [REDUCE] = "reduce",
    [ALL_GATHER] = "all_gather",
    [GATHER] = "gather",
    [SCATTER] = "scatter",
    [REDUCE_SCATTER] = "reduce_scatter",
    [ALL_TO_ALL] = "all_to_all",
    [ALL_GATHER_V] = "all_gather_v",
    [GATHER_V] = "gather_v",
    [SCATTER_V] = "scatter_v",
    [REDUCE_SCATTER_V] = "reduce_scatter_v",
    [ALL_TO_ALL_V] = "all_to_all_v",
    [ALL_TO_ALL_VC] = "all_to_all_vc",
};

static PyObject *index_names(void)
{
    PyObject *kinds = PyDict_New();

    for (size_t i = 0; kinds && i < sizeof names / sizeof *names; i++) {
        PyObject *kind = PyLong_FromSize_t(i);
        if (!kind || PyDict_SetItemString(kinds, names[i], kind) != 0)
            Py_CLEAR(kinds);
        Py_XDECREF(kind);
    }
    return kinds;
}

int to_kind(PyObject *name, void *out)
{
    static PyObject *kinds;

    kinds = kinds ? kinds : index_names();
    PyObject *kind = kinds ? PyObject_GetItem(kinds, name) : NULL;
    if (!kind)
        return 0;
    *(call_kind *)out = (call_kind)PyLong_AsLong(kind);
    Py_DECREF(kind);
    return 1;
}

static int to_buffer(PyObject *object, void *out)
{
    unsigned long long address, count;
    int dtype;

    if (!PyArg_ParseTuple(object, "KKi", &address, &count, &dtype))
        return 0;
    *(weft_buffer *)out = (weft_buffer){(void *)(uintptr_t)address, count, dtype, NULL};
    return 1;
}

weft_status dispatch(weft_group *group, const call *c, weft_work **work)
{
    switch (c->kind) {
    case BROADCAST:
        return weft_broadcast(group, c->dst, c->root, work);
    case ALL_REDUCE:
        return weft_all_reduce(group, c->src, c->dst, c->op, work);
    case REDUCE:
        return weft_reduce(group, c->src, c->dst, c->op, c->root, work);
    case ALL_GATHER:
        return weft_all_gather(group, c->src, c->dst, work);
    case GATHER:
        return weft_gather(group, c->src, c->dst, c->root, work);
    case SCATTER:
        return weft_scatter(group, c->src, c->dst, c->root, work);
    case REDUCE_SCATTER:
        return weft_reduce_scatter(group, c->src, c->dst, c->op, work);
    case ALL_TO_ALL:
        return weft_all_to_all(group, c->src, c->dst, work);
    case ALL_GATHER_V:
        return weft_all_gather_v(group, c->src, c->dst, c->counts, c->count, work);
    case GATHER_V:
        return weft_gather_v(group, c->src, c->dst, c->counts, c->count, c->root, work);
    case SCATTER_V:
        return weft_scatter_v(group, c->src, c->dst, c->counts, c->count, c->root, work);
    case REDUCE_SCATTER_V:
        return weft_reduce_scatter_v(group, c->src, c->dst, c->counts, c->count, c->op, work);
    case ALL_TO_ALL_V:
        return weft_all_to_all_v(group, c->src, c->dst, c->counts, c->counts + c->count / 2,
                                 c->count / 2, work);
    case ALL_TO_ALL_VC:
        return weft_all_to_all_vc(group, c->src, c->dst, c->counts, c->count, work);
    default:
        return weft_barrier(group, work);
    }
}

static weft_status run_copy(PyObject *staging, Py_ssize_t index)
{
    const bool is_caller = is_in_call();
    PyGILState_STATE state = PyGILState_UNLOCKED;

    if (is_caller)
        call_pause();
    else if (!python_enter(&state))
        return weft_set_error(WEFT_ERR_INVALID, "Python is exiting");
    PyObject *result = PyObject_CallNoArgs(PyTuple_GetItem(staging, index));
    /* A KeyboardInterrupt stays, and reaches the caller. */
    const weft_status status = result ? WEFT_OK
                               : is_caller && !PyErr_ExceptionMatches(PyExc_Exception)
                                   ? weft_set_error(WEFT_ERR_INVALID, "it was interrupted")
                                   : error_from_exception(WEFT_ERR_INVALID);
    Py_XDECREF(result);
    if (is_caller)
        call_resume();
    else
        python_leave(state);
    return status;
}

static weft_status copy_in(void *staging)
{
    return run_copy(staging, 0);
}

static weft_status copy_out(void *staging)
{
    return run_copy(staging, 1);
}

static void stage(PyObject *staging)
{
    if (staging != Py_None)
        weft_stage_next_call(PyTuple_GetItem(staging, 0) != Py_None ? copy_in : NULL,
                             PyTuple_GetItem(staging, 1) != Py_None ? copy_out : NULL, staging);
}

/* A call that failed its checks may not have consumed the staging copies. */
static void unstage(const PyObject *staging)
{
    if (staging != Py_None)
        weft_stage_next_call(NULL, NULL, NULL);
}

static void begin(handle *group, uint64_t timeout_ms)
{
    if (timeout_ms != 0)
        weft_set_thread_timeout(timeout_ms);
    call_begin(group);
}

static PyObject *finish(handle *group, uint64_t timeout_ms, weft_status status, weft_work *work,
                        PyObject *keep)
{
    if (timeout_ms != 0)
        weft_set_thread_timeout(0);
    /* Only a call that waits can be interrupted, and it has no handle. */
    return call_end(group, status) ? work_new(work, keep) : NULL;
}

static PyObject *collective(PyObject *Py_UNUSED(module), PyObject *args)
{
    unsigned long long timeout_ms = 0;
    weft_work *work = NULL;
    weft_stream *stream;
    Py_ssize_t bytes;
    PyObject *keep, *staging = Py_None;
    handle *group;
    call c;

    if (!PyArg_ParseTuple(args, "O&O&O&O&iiy#O&O|KO", to_handle, &group, to_kind, &c.kind,
                          to_buffer, &c.src, to_buffer, &c.dst, &c.op, &c.root, &c.counts, &bytes,
                          to_stream, &stream, &keep, &timeout_ms, &staging))
        return NULL;
    c.count = (size_t)bytes / sizeof *c.counts;
    c.src.stream = c.dst.stream = stream;
    stage(staging);
    begin(group, timeout_ms);
    const weft_status status = dispatch(group->pointer, &c, keep != Py_None ? &work : NULL);
    unstage(staging);
    return finish(group, timeout_ms, status, work, keep);
}

static bool read_ops(PyObject *list, weft_stream *stream, weft_p2p_op *ops, Py_ssize_t count)
{
    for (Py_ssize_t i = 0; i < count; i++) {
        int receives;
        if (!PyArg_ParseTuple(PyList_GetItem(list, i), "pO&ii", &receives, to_buffer,
                              &ops[i].buffer, &ops[i].peer, &ops[i].tag))
            return false;
        ops[i].kind = receives ? WEFT_RECV : WEFT_SEND;
        ops[i].buffer.stream = stream;
    }
    return true;
}

static PyObject *transfer(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *list, *keep, *staging = Py_None, *result = NULL;
    unsigned long long timeout_ms = 0;
    weft_work *work = NULL;
    weft_stream *stream;
    handle *group;

    if (!PyArg_ParseTuple(args, "O&O!O&O|KO", to_handle, &group, &PyList_Type, &list, to_stream,
                          &stream, &keep, &timeout_ms, &staging))
        return NULL;
    const Py_ssize_t count = PyList_Size(list);
    weft_p2p_op *ops = PyMem_Calloc((size_t)count, sizeof *ops);
    if (!ops)
        return PyErr_NoMemory();
    if (read_ops(list, stream, ops, count)) {
        weft_work **wanted = keep != Py_None ? &work : NULL;
        stage(staging);
        begin(group, timeout_ms);
        const weft_status status =
            count == 1 ? (ops->kind == WEFT_SEND ? weft_send : weft_recv)(
                             group->pointer, ops->buffer, ops->peer, ops->tag, wanted)
                       : weft_batch_send_recv(group->pointer, ops, (size_t)count, wanted);
        unstage(staging);
        result = finish(group, timeout_ms, status, work, keep);
    }
    PyMem_Free(ops);
    return result;
}

static PyObject *refuse(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *operation, *reason;
    handle *group;

    if (!PyArg_ParseTuple(args, "O&ss", to_handle, &group, &operation, &reason))
        return NULL;
    call_begin(group);
    return finish(group, 0, weft_refuse(group->pointer, operation, reason), NULL, NULL);
}

static PyObject *dtype_named(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *name;
    weft_dtype dtype;
    int base;

    if (!PyArg_ParseTuple(args, "is", &base, &name) ||
        !succeeded(weft_dtype_named(base, name, &dtype)))
        return NULL;
    return PyLong_FromLong(dtype);
}

PyMethodDef call_methods[] = {{"dtype_named", dtype_named, METH_VARARGS},
                              {"collective", collective, METH_VARARGS},
                              {"transfer", transfer, METH_VARARGS},
                              {"refuse", refuse, METH_VARARGS},
                              {NULL}};
