/* Collectives, sends and receives. Each returns a handle if it was given something to keep alive,
 * and otherwise blocks. */
#include "binding.h"

typedef struct call {
    weft_buffer src, dst;
    int op, root;
    const int64_t *counts; /* for all_to_all_v: those sent, then those received */
    size_t count;
} call;

static int to_buffer(PyObject *object, void *out)
{
    unsigned long long address, count;
    int dtype;

    if (!PyArg_ParseTuple(object, "KKi", &address, &count, &dtype))
        return 0;
    *(weft_buffer *)out = (weft_buffer){(void *)(uintptr_t)address, count, dtype, NULL};
    return 1;
}

static weft_status dispatch(const char *name, weft_group *group, const call *c, weft_work **work)
{
    if (strcmp(name, "all_reduce") == 0)
        return weft_all_reduce(group, c->src, c->dst, c->op, work);
    if (strcmp(name, "broadcast") == 0)
        return weft_broadcast(group, c->dst, c->root, work);
    if (strcmp(name, "reduce") == 0)
        return weft_reduce(group, c->src, c->dst, c->op, c->root, work);
    if (strcmp(name, "all_gather") == 0)
        return weft_all_gather(group, c->src, c->dst, work);
    if (strcmp(name, "gather") == 0)
        return weft_gather(group, c->src, c->dst, c->root, work);
    if (strcmp(name, "scatter") == 0)
        return weft_scatter(group, c->src, c->dst, c->root, work);
    if (strcmp(name, "reduce_scatter") == 0)
        return weft_reduce_scatter(group, c->src, c->dst, c->op, work);
    if (strcmp(name, "all_to_all") == 0)
        return weft_all_to_all(group, c->src, c->dst, work);
    if (strcmp(name, "all_gather_v") == 0)
        return weft_all_gather_v(group, c->src, c->dst, c->counts, c->count, work);
    if (strcmp(name, "reduce_scatter_v") == 0)
        return weft_reduce_scatter_v(group, c->src, c->dst, c->counts, c->count, c->op, work);
    if (strcmp(name, "all_to_all_v") == 0)
        return weft_all_to_all_v(group, c->src, c->dst, c->counts, c->counts + c->count / 2,
                                 c->count / 2, work);
    if (strcmp(name, "all_to_all_vc") == 0)
        return weft_all_to_all_vc(group, c->src, c->dst, c->counts, c->count, work);
    if (strcmp(name, "barrier") == 0)
        return weft_barrier(group, work);
    return weft_refuse(group, name, "there is no such collective");
}

static PyObject *finish(handle *group, weft_status status, weft_work *work, PyObject *keep)
{
    /* Only a call that waits can be interrupted, and it has no handle. */
    return call_end(group, status) ? work_new(work, keep) : NULL;
}

static PyObject *collective(PyObject *Py_UNUSED(module), PyObject *args)
{
    weft_work *work = NULL;
    weft_stream *stream;
    const char *name;
    Py_ssize_t bytes;
    PyObject *keep;
    handle *group;
    call c;

    if (!PyArg_ParseTuple(args, "O&sO&O&iiy#O&O", to_handle, &group, &name, to_buffer, &c.src,
                          to_buffer, &c.dst, &c.op, &c.root, &c.counts, &bytes, to_stream, &stream,
                          &keep))
        return NULL;
    c.count = (size_t)bytes / sizeof *c.counts;
    c.src.stream = c.dst.stream = stream;
    call_begin(group);
    const weft_status status = dispatch(name, group->pointer, &c, keep != Py_None ? &work : NULL);
    return finish(group, status, work, keep);
}

/* Always blocks. The list holds the addresses of blocks like `single`. */
static PyObject *list_collective(PyObject *Py_UNUSED(module), PyObject *args)
{
    weft_buffer single, blocks[WEFT_MAX_RANKS];
    weft_status status;
    const char *name;
    int op, root;
    PyObject *list;
    handle *group;

    if (!PyArg_ParseTuple(args, "O&sO&O!ii", to_handle, &group, &name, to_buffer, &single,
                          &PyList_Type, &list, &op, &root))
        return NULL;
    const size_t count = (size_t)Py_MIN(PyList_Size(list), WEFT_MAX_RANKS);
    for (size_t i = 0; i < count; i++) {
        blocks[i] = single;
        blocks[i].data = PyLong_AsVoidPtr(PyList_GetItem(list, (Py_ssize_t)i));
    }
    if (PyErr_Occurred())
        return NULL;
    call_begin(group);
    if (strcmp(name, "all_gather") == 0)
        status = weft_all_gather_list(group->pointer, single, blocks, count, NULL);
    else if (strcmp(name, "gather") == 0)
        status = weft_gather_list(group->pointer, single, blocks, count, root, NULL);
    else if (strcmp(name, "scatter") == 0)
        status = weft_scatter_list(group->pointer, blocks, count, single, root, NULL);
    else
        status = weft_reduce_scatter_list(group->pointer, blocks, count, single, op, NULL);
    return finish(group, status, NULL, NULL);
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
    PyObject *list, *keep, *result = NULL;
    weft_work *work = NULL;
    weft_stream *stream;
    handle *group;

    if (!PyArg_ParseTuple(args, "O&O!O&O", to_handle, &group, &PyList_Type, &list, to_stream,
                          &stream, &keep))
        return NULL;
    const Py_ssize_t count = PyList_Size(list);
    weft_p2p_op *ops = PyMem_Calloc((size_t)count, sizeof *ops);
    if (!ops)
        return PyErr_NoMemory();
    if (read_ops(list, stream, ops, count)) {
        weft_work **wanted = keep != Py_None ? &work : NULL;
        call_begin(group);
        const weft_status status =
            count == 1 ? (ops->kind == WEFT_SEND ? weft_send : weft_recv)(
                             group->pointer, ops->buffer, ops->peer, ops->tag, wanted)
                       : weft_batch_send_recv(group->pointer, ops, (size_t)count, wanted);
        result = finish(group, status, work, keep);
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
    return finish(group, weft_refuse(group->pointer, operation, reason), NULL, NULL);
}

PyMethodDef call_methods[] = {{"collective", collective, METH_VARARGS},
                              {"list_collective", list_collective, METH_VARARGS},
                              {"transfer", transfer, METH_VARARGS},
                              {"refuse", refuse, METH_VARARGS},
                              {NULL}};
