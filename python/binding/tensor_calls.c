/* Calls on tensors, in the forms of torch.distributed. Each returns NotImplemented, having done
 * nothing, unless read_tensor takes all its tensors and they fit together. Otherwise it returns a
 * handle if `kept` is a tuple of its tensors, and blocks if that is None. */
#include "calls.h"

/* Beyond this many ranks, calls with lists or splits are declined. Their checks here compare all
 * pairs of blocks, and such a call takes far longer than the general path adds. */
enum { MOST_LISTED_RANKS = 128 };

static PyObject *decline(void)
{
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_NotImplemented);
}

static size_t bytes_of(weft_buffer buffer)
{
    return buffer.count * weft_dtype_size(buffer.dtype);
}

static bool overlap(weft_buffer a, weft_buffer b)
{
    return (uintptr_t)a.data < (uintptr_t)b.data + bytes_of(b) &&
           (uintptr_t)b.data < (uintptr_t)a.data + bytes_of(a);
}

static bool overlaps_any(weft_buffer buffer, const weft_buffer *others, int count)
{
    for (int i = 0; i < count; i++)
        if (overlap(buffer, others[i]))
            return true;
    return false;
}

static bool is_list_of(PyObject *list, Py_ssize_t length)
{
    return PyList_Check(list) && PyList_Size(list) == length;
}

static bool read_list(PyObject *list, int length, weft_buffer *buffers)
{
    host_tensor tensor;

    if (!is_list_of(list, length))
        return false;
    for (int i = 0; i < length; i++) {
        if (!read_tensor(PyList_GetItem(list, i), &tensor))
            return false;
        buffers[i] = tensor.buffer;
    }
    return true;
}

static bool is_rank(const handle *group, int rank)
{
    return rank >= 0 && rank < weft_group_size(group->pointer);
}

/* Takes over `keep`. */
static PyObject *finish(handle *group, weft_status status, weft_work *work, PyObject *keep)
{
    PyObject *result = call_end(group, status) ? work_new(work, keep) : NULL;

    Py_DECREF(keep);
    return result;
}

static PyObject *run(handle *group, const call *c, PyObject *kept)
{
    PyObject *keep = storages_of(kept);
    weft_work *work = NULL;

    if (!keep)
        return NULL;
    call_begin(group);
    const weft_status status = dispatch(group->pointer, c, keep != Py_None ? &work : NULL);
    return finish(group, status, work, keep);
}

static PyObject *tensor_collective(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *output, *input, *kept;
    host_tensor src, dst;
    call c = {0};
    handle *group;

    if (!PyArg_ParseTuple(args, "O&O&OOiiO", to_handle, &group, to_kind, &c.kind, &output, &input,
                          &c.op, &c.root, &kept))
        return NULL;
    if (!is_rank(group, c.root) || !read_tensor(input, &src) ||
        (output != input && !read_tensor(output, &dst)))
        return decline();
    c.src = src.buffer;
    c.dst = output != input ? dst.buffer : src.buffer;
    return run(group, &c, kept);
}

/* ---- Gathering into a list, and scattering from one */

/* Gloo allows one tensor to appear several times, which takes a copy. */
static bool are_separate_blocks(weft_buffer single, const weft_buffer *blocks, int count)
{
    for (int i = 0; i < count; i++)
        if (blocks[i].count != single.count || blocks[i].dtype != single.dtype ||
            overlap(blocks[i], single) || overlaps_any(blocks[i], blocks, i))
            return false;
    return true;
}

/* The buffer that is not a list is `c->src`, whichever way the data goes. */
static weft_status dispatch_list(weft_group *group, const call *c, const weft_buffer *blocks,
                                 weft_work **work)
{
    switch (c->kind) {
    case ALL_GATHER:
        return weft_all_gather_list(group, c->src, blocks, c->count, work);
    case GATHER:
        return weft_gather_list(group, c->src, blocks, c->count, c->root, work);
    case SCATTER:
        return weft_scatter_list(group, blocks, c->count, c->src, c->root, work);
    case REDUCE_SCATTER:
        return weft_reduce_scatter_list(group, blocks, c->count, c->src, c->op, work);
    default:
        return weft_refuse(group, NULL, "this collective takes no list");
    }
}

/* `own` holds one tensor. `lists` holds one list, or none if another rank is the root. */
static PyObject *list_collective(PyObject *Py_UNUSED(module), PyObject *args)
{
    weft_buffer blocks[MOST_LISTED_RANKS];
    PyObject *own, *lists, *kept;
    weft_work *work = NULL;
    call c = {0};
    handle *group;

    if (!PyArg_ParseTuple(args, "O&O&OOiiO", to_handle, &group, to_kind, &c.kind, &own, &lists,
                          &c.op, &c.root, &kept))
        return NULL;
    const bool has_list =
        (c.kind != GATHER && c.kind != SCATTER) || c.root == weft_group_rank(group->pointer);
    const int count = has_list ? weft_group_size(group->pointer) : 0;
    if (count > MOST_LISTED_RANKS || !is_rank(group, c.root) || !read_list(own, 1, &c.src) ||
        !is_list_of(lists, has_list) ||
        (has_list && !read_list(PyList_GetItem(lists, 0), count, blocks)) ||
        !are_separate_blocks(c.src, blocks, count))
        return decline();
    c.count = (size_t)count;
    PyObject *keep = storages_of(kept);
    if (!keep)
        return NULL;
    call_begin(group);
    const weft_status status =
        dispatch_list(group->pointer, &c, blocks, keep != Py_None ? &work : NULL);
    return finish(group, status, work, keep);
}

/* ---- All-to-all, always with counts: one rank may pass splits where another's are even */

/* Converts rows for each rank to elements. No splits mean even ones. */
static bool read_splits(PyObject *splits, host_tensor tensor, int ranks, int64_t *counts)
{
    const bool is_even = is_list_of(splits, 0);
    const int64_t width = tensor.rows > 0 ? (int64_t)tensor.buffer.count / tensor.rows : 0;
    int64_t left = tensor.rows;

    if (!is_even && !is_list_of(splits, ranks))
        return false;
    for (int i = 0; i < ranks; i++) {
        int64_t rows = tensor.rows / ranks;
        if (!is_even) {
            PyObject *split = PyList_GetItem(splits, i);
            rows = PyLong_CheckExact(split) ? PyLong_AsLongLongAndOverflow(split, &(int){0}) : -1;
        }
        if (rows < 0 || rows > left)
            return false;
        counts[i] = rows * width;
        left -= rows;
    }
    return left == 0;
}

static PyObject *tensor_all_to_all(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *output, *input, *output_splits, *input_splits, *kept;
    int64_t counts[2 * MOST_LISTED_RANKS];
    host_tensor src, dst;
    handle *group;

    if (!PyArg_ParseTuple(args, "O&OOOOO", to_handle, &group, &output, &input, &output_splits,
                          &input_splits, &kept))
        return NULL;
    const int ranks = weft_group_size(group->pointer);
    if (ranks > MOST_LISTED_RANKS || !read_tensor(input, &src) || !read_tensor(output, &dst) ||
        overlap(src.buffer, dst.buffer) || !read_splits(input_splits, src, ranks, counts) ||
        !read_splits(output_splits, dst, ranks, counts + ranks))
        return decline();
    const call c = {ALL_TO_ALL_V, src.buffer, dst.buffer, .counts = counts,
                    .count = 2 * (size_t)ranks};
    return run(group, &c, kept);
}

static PyObject *list_all_to_all(PyObject *Py_UNUSED(module), PyObject *args)
{
    weft_buffer src[MOST_LISTED_RANKS], dst[MOST_LISTED_RANKS];
    PyObject *outputs, *inputs, *kept;
    weft_work *work = NULL;
    handle *group;

    if (!PyArg_ParseTuple(args, "O&OOO", to_handle, &group, &outputs, &inputs, &kept))
        return NULL;
    const int ranks = weft_group_size(group->pointer);
    if (ranks > MOST_LISTED_RANKS || !read_list(inputs, ranks, src) ||
        !read_list(outputs, ranks, dst))
        return decline();
    for (int i = 0; i < ranks; i++)
        if (src[i].dtype != src->dtype || dst[i].dtype != src->dtype ||
            overlaps_any(dst[i], src, ranks) || overlaps_any(dst[i], dst, i))
            return decline();
    PyObject *keep = storages_of(kept);
    if (!keep)
        return NULL;
    call_begin(group);
    const weft_status status = weft_all_to_all_list(group->pointer, src, dst, (size_t)ranks,
                                                    keep != Py_None ? &work : NULL);
    return finish(group, status, work, keep);
}

/* ---- Sends and receives */

/* From a Python integer that is not negative. */
static bool read_int(PyObject *object, int *out)
{
    const long value = PyLong_CheckExact(object) ? PyLong_AsLongAndOverflow(object, out) : -1;

    *out = (int)value;
    return value >= 0 && value <= INT_MAX;
}

/* Never blocks. `tensors` holds one tensor, and a `peer` of None is any rank. */
static PyObject *tensor_transfer(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *tensors, *given_peer, *given_tag;
    int receives, peer = WEFT_ANY_RANK, tag;
    weft_work *work = NULL;
    weft_buffer data;
    handle *group;

    if (!PyArg_ParseTuple(args, "O&pOOO", to_handle, &group, &receives, &tensors, &given_peer,
                          &given_tag))
        return NULL;
    if ((given_peer != Py_None && !read_int(given_peer, &peer)) || !read_int(given_tag, &tag) ||
        !read_list(tensors, 1, &data))
        return decline();
    PyObject *keep = storages_of(tensors);
    if (!keep)
        return NULL;
    call_begin(group);
    const weft_status status =
        (receives ? weft_recv : weft_send)(group->pointer, data, peer, tag, &work);
    return finish(group, status, work, keep);
}

PyMethodDef tensor_call_methods[] = {
    {"tensor_collective", tensor_collective, METH_VARARGS},
    {"list_collective", list_collective, METH_VARARGS},
    {"tensor_all_to_all", tensor_all_to_all, METH_VARARGS},
    {"list_all_to_all", list_all_to_all, METH_VARARGS},
    {"tensor_transfer", tensor_transfer, METH_VARARGS},
    {NULL},
};
