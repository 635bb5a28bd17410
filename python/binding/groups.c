/* Groups, meshes and shared buffers. */
#include "binding.h"

#include <weft/gpu.h>

static void destroy_group(handle *self)
{
    PyObject *type, *value, *traceback;

    PyErr_Fetch(&type, &value, &traceback);
    call_resume(); /* its streams may be running Python */
    weft_group_destroy(self->pointer);
    call_pause();
    /* A destructor cannot raise, so a Ctrl-C that ended the wait is signalled again. */
    if (PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_KeyboardInterrupt))
        PyErr_SetInterrupt();
    else if (PyErr_Occurred())
        PyErr_WriteUnraisable(NULL);
    PyErr_Restore(type, value, traceback);
}

static PyObject *group_result(handle *used, weft_status status, weft_group *group)
{
    if (!call_end(used, status)) {
        weft_group_destroy(group);
        return NULL;
    }
    return group ? handle_new(group, destroy_group, NULL) : Py_NewRef(Py_None);
}

static weft_status agree(void *function, const char *key, char *value, size_t capacity)
{
    call_pause();
    PyObject *stored = PyObject_CallFunction(function, "ss", key, value);
    const char *text = stored ? PyUnicode_AsUTF8AndSize(stored, NULL) : NULL;

    if (text)
        snprintf(value, capacity, "%s", text);
    Py_XDECREF(stored);
    call_resume();
    return text ? WEFT_OK : WEFT_ERR_SYSTEM; /* the exception stays, and reaches the caller */
}

/* For O&, from (timeout in milliseconds, high priority). */
static int to_options(PyObject *object, void *out)
{
    unsigned long long timeout_ms;
    int high_priority;

    if (!PyArg_ParseTuple(object, "Kp", &timeout_ms, &high_priority))
        return 0;
    *(weft_group_options *)out = (weft_group_options){.size = sizeof(weft_group_options),
                                                      .timeout_ms = timeout_ms,
                                                      .high_priority = (uint64_t)high_priority};
    return 1;
}

static PyObject *group_create(PyObject *Py_UNUSED(module), PyObject *args)
{
    weft_store store = {agree, NULL};
    weft_group_options options;
    weft_group *group = NULL;
    Py_ssize_t length, job_rank_bytes;
    handle *job = NULL;
    int as_subgroup, started_apart;

    if (!PyArg_ParseTuple(args, "O&iiOz#zzz#pp|O&", to_options, &options, &options.rank,
                          &options.ranks, &store.context, &options.directory, &length,
                          &options.backend, &options.host_label, &options.job_ranks,
                          &job_rank_bytes, &as_subgroup, &started_apart, to_handle, &job))
        return NULL;
    options.job_rank_count = (size_t)job_rank_bytes / sizeof *options.job_ranks;
    options.store = store.context != Py_None ? &store : NULL;
    options.job = job ? job->pointer : NULL;
    options.as_subgroup = (uint64_t)as_subgroup;
    options.started_apart = (uint64_t)started_apart;
    call_begin(job);
    const weft_status status = weft_group_create(&options, &group);
    /* The store may have gone with the rank that timed out first, and the timeout says more. */
    if (status == WEFT_ERR_TIMEOUT) {
        call_pause();
        PyErr_Clear();
        call_resume();
    }
    return group_result(job, status, group);
}

static PyObject *group_subset(PyObject *Py_UNUSED(module), PyObject *args)
{
    weft_group_options options;
    weft_group *group = NULL;
    const int *ranks;
    Py_ssize_t bytes;
    handle *parent;

    if (!PyArg_ParseTuple(args, "O&y#O&", to_handle, &parent, &ranks, &bytes, to_options, &options))
        return NULL;
    call_begin(parent);
    const weft_status status =
        weft_group_subset(parent->pointer, ranks, (size_t)bytes / sizeof *ranks, &options, &group);
    return group_result(parent, status, group);
}

static PyObject *group_split(PyObject *Py_UNUSED(module), PyObject *args)
{
    weft_group_options options;
    weft_group *group = NULL;
    handle *parent;
    int color, key;

    if (!PyArg_ParseTuple(args, "O&iiO&", to_handle, &parent, &color, &key, to_options, &options))
        return NULL;
    call_begin(parent);
    const weft_status status = weft_group_split(parent->pointer, color, key, &options, &group);
    return group_result(parent, status, group);
}

static PyObject *group_rank_and_size(PyObject *Py_UNUSED(module), PyObject *object)
{
    handle *group;
    return to_handle(object, (void *)&group) ? Py_BuildValue("ii", weft_group_rank(group->pointer),
                                                             weft_group_size(group->pointer))
                                             : NULL;
}

static PyObject *group_backend(PyObject *Py_UNUSED(module), PyObject *object)
{
    handle *group;
    return to_handle(object, (void *)&group)
               ? PyUnicode_FromString(weft_group_backend(group->pointer))
               : NULL;
}

static PyObject *bfloat16_kernels(PyObject *Py_UNUSED(module), PyObject *object)
{
    handle *group = NULL;
    const char *name;

    if (object != Py_None && !to_handle(object, (void *)&group))
        return NULL;
    return succeeded(weft_bfloat16_kernels(group ? group->pointer : NULL, &name))
               ? PyUnicode_FromString(name)
               : NULL;
}

static PyObject *group_host(PyObject *Py_UNUSED(module), PyObject *args)
{
    handle *group;
    int rank;
    return PyArg_ParseTuple(args, "O&i", to_handle, &group, &rank)
               ? PyLong_FromLong(weft_group_host(group->pointer, rank))
               : NULL;
}

static PyObject *group_is_gone(PyObject *Py_UNUSED(module), PyObject *args)
{
    handle *group;
    int rank;
    return PyArg_ParseTuple(args, "O&i", to_handle, &group, &rank)
               ? PyBool_FromLong(weft_group_is_gone(group->pointer, rank))
               : NULL;
}

static PyObject *group_counters(PyObject *Py_UNUSED(module), PyObject *object)
{
    weft_counters c = {.size = sizeof c};
    handle *group;

    if (!to_handle(object, (void *)&group) || !succeeded(weft_group_counters(group->pointer, &c)))
        return NULL;
    return Py_BuildValue(
        "KKKKKK", (unsigned long long)c.collectives, (unsigned long long)c.exchanges,
        (unsigned long long)c.bytes_sent, (unsigned long long)c.bytes_received,
        (unsigned long long)c.network_messages, (unsigned long long)c.network_bytes);
}

static PyObject *group_stream(PyObject *Py_UNUSED(module), PyObject *args)
{
    weft_stream *stream;
    handle *group;
    int p2p, device;

    if (!PyArg_ParseTuple(args, "O&pi", to_handle, &group, &p2p, &device) ||
        !succeeded((p2p ? weft_group_p2p_stream : weft_group_collective_stream)(group->pointer,
                                                                                device, &stream)))
        return NULL;
    return PyLong_FromLongLong(weft_stream_id(stream));
}

static PyObject *group_connect_gpu(PyObject *Py_UNUSED(module), PyObject *args)
{
    handle *group;
    int device;

    if (!PyArg_ParseTuple(args, "O&i", to_handle, &group, &device))
        return NULL;
    call_begin(group);
    return call_end(group, weft_group_connect_gpu(group->pointer, device)) ? Py_NewRef(Py_None)
                                                                           : NULL;
}

static PyObject *group_synchronize_gpu(PyObject *Py_UNUSED(module), PyObject *object)
{
    handle *group;

    if (!to_handle(object, (void *)&group))
        return NULL;
    call_begin(group);
    return call_end(group, weft_group_synchronize_gpu(group->pointer)) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *hccl_version(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    int version;
    return succeeded(weft_hccl_version(&version)) ? PyLong_FromLong(version) : NULL;
}

static PyObject *nccl_version(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    int version;
    return succeeded(weft_nccl_version(&version)) ? PyLong_FromLong(version) : NULL;
}

static PyObject *group_set_timeout(PyObject *Py_UNUSED(module), PyObject *args)
{
    unsigned long long timeout_ms;
    handle *group;

    if (!PyArg_ParseTuple(args, "O&K", to_handle, &group, &timeout_ms) ||
        !succeeded(weft_group_set_timeout(group->pointer, timeout_ms)))
        return NULL;
    Py_RETURN_NONE;
}

static PyObject *group_abort(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *reason;
    handle *group;

    if (!PyArg_ParseTuple(args, "O&z", to_handle, &group, &reason))
        return NULL;
    call_begin(group);
    weft_group_abort(group->pointer, reason);
    return call_end(group, WEFT_OK) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *group_finalize(PyObject *Py_UNUSED(module), PyObject *args)
{
    unsigned long long timeout_ms;
    handle *group;

    if (!PyArg_ParseTuple(args, "O&K", to_handle, &group, &timeout_ms))
        return NULL;
    call_begin(group);
    return call_end(group, weft_group_finalize(group->pointer, timeout_ms)) ? Py_NewRef(Py_None)
                                                                            : NULL;
}

static PyObject *group_close(PyObject *Py_UNUSED(module), PyObject *object)
{
    handle *group;

    if (!to_handle(object, (void *)&group))
        return NULL;
    handle_close(group);
    Py_RETURN_NONE;
}

static void destroy_memory(handle *self)
{
    weft_free(self->pointer);
}

static PyObject *alloc(PyObject *Py_UNUSED(module), PyObject *args)
{
    unsigned long long bytes;
    void *memory = NULL;
    handle *group;

    if (!PyArg_ParseTuple(args, "O&K", to_handle, &group, &bytes))
        return NULL;
    call_begin(group);
    if (!call_end(group, weft_alloc(group->pointer, bytes, &memory))) {
        weft_free(memory);
        return NULL;
    }
    return Py_BuildValue("NK", handle_new(memory, destroy_memory, NULL),
                         (unsigned long long)(uintptr_t)memory);
}

static void destroy_mesh(handle *self)
{
    weft_mesh_destroy(self->pointer);
}

/* Reads a tuple of (name, size), or of names if `axes` is NULL. One entry more than a mesh may have
 * is enough for the library to refuse it. Returns the count, or -1. */
static Py_ssize_t read_axes(PyObject *tuple, weft_axis *axes, const char **names)
{
    const Py_ssize_t count = Py_MIN(PyTuple_Size(tuple), WEFT_MAX_AXES + 1);

    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *item = PyTuple_GetItem(tuple, i);
        if (!(axes ? PyArg_ParseTuple(item, "si", &axes[i].name, &axes[i].size)
                   : PyArg_Parse(item, "s", &names[i])))
            return -1;
    }
    return count;
}

static PyObject *mesh_create(PyObject *Py_UNUSED(module), PyObject *args)
{
    weft_axis axes[WEFT_MAX_AXES + 1];
    weft_mesh *mesh = NULL;
    PyObject *tuple;
    handle *group;

    const Py_ssize_t count = PyArg_ParseTuple(args, "O&O", to_handle, &group, &tuple)
                                 ? read_axes(tuple, axes, NULL)
                                 : -1;
    if (count < 0)
        return NULL;
    call_begin(group);
    if (!call_end(group, weft_mesh_create(group->pointer, axes, (size_t)count, &mesh))) {
        weft_mesh_destroy(mesh);
        return NULL;
    }
    return handle_new(mesh, destroy_mesh, NULL);
}

/* The next two take the mesh's group too, to check that it is still open. */
static PyObject *mesh_coordinate(PyObject *Py_UNUSED(module), PyObject *args)
{
    handle *group, *mesh;
    const char *axis;
    int index;

    if (!PyArg_ParseTuple(args, "O&O&s", to_handle, &group, to_handle, &mesh, &axis) ||
        !succeeded(weft_mesh_coordinate(mesh->pointer, axis, &index)))
        return NULL;
    return PyLong_FromLong(index);
}

static PyObject *mesh_group(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *names[WEFT_MAX_AXES + 1];
    weft_group *group = NULL;
    handle *parent, *mesh;
    PyObject *tuple;

    const Py_ssize_t count =
        PyArg_ParseTuple(args, "O&O&O", to_handle, &parent, to_handle, &mesh, &tuple)
            ? read_axes(tuple, NULL, names)
            : -1;
    if (count < 0)
        return NULL;
    call_begin(parent);
    const weft_status status = weft_mesh_group(mesh->pointer, names, (size_t)count, &group);
    return group_result(parent, status, group);
}

PyMethodDef group_methods[] = {
    {"group_create", group_create, METH_VARARGS},
    {"group_subset", group_subset, METH_VARARGS},
    {"group_split", group_split, METH_VARARGS},
    {"group_rank_and_size", group_rank_and_size, METH_O},
    {"group_backend", group_backend, METH_O},
    {"bfloat16_kernels", bfloat16_kernels, METH_O},
    {"group_host", group_host, METH_VARARGS},
    {"group_is_gone", group_is_gone, METH_VARARGS},
    {"group_counters", group_counters, METH_O},
    {"group_stream", group_stream, METH_VARARGS},
    {"group_synchronize_gpu", group_synchronize_gpu, METH_O},
    {"group_connect_gpu", group_connect_gpu, METH_VARARGS},
    {"nccl_version", nccl_version, METH_NOARGS},
    {"hccl_version", hccl_version, METH_NOARGS},
    {"group_set_timeout", group_set_timeout, METH_VARARGS},
    {"group_abort", group_abort, METH_VARARGS},
    {"group_finalize", group_finalize, METH_VARARGS},
    {"group_close", group_close, METH_O},
    {"alloc", alloc, METH_VARARGS},
    {"mesh_create", mesh_create, METH_VARARGS},
    {"mesh_coordinate", mesh_coordinate, METH_VARARGS},
    {"mesh_group", mesh_group, METH_VARARGS},
    {NULL},
};
