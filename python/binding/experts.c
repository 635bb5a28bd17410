/* Routes, dispatch and combine. A collective takes the route's group too, to check that it is
 * still open. */
#include "binding.h"

static PyObject *first_expert(PyObject *Py_UNUSED(module), PyObject *args)
{
    long long experts;
    int rank, ranks;

    return PyArg_ParseTuple(args, "Lii", &experts, &rank, &ranks)
               ? PyLong_FromLongLong(weft_first_expert(experts, rank, ranks))
               : NULL;
}

static void destroy_route(handle *self)
{
    weft_route_destroy(self->pointer);
}

static PyObject *route_create(PyObject *Py_UNUSED(module), PyObject *args)
{
    long long experts, tokens, choices;
    weft_route *route = NULL;
    const int64_t *ids;
    handle *group;

    if (!PyArg_ParseTuple(args, "O&LLLO&", to_handle, &group, &experts, &tokens, &choices,
                          to_address, &ids))
        return NULL;
    const weft_route_options options = {sizeof options, experts, tokens, choices, ids};
    call_begin(group);
    if (!call_end(group, weft_route_create(group->pointer, &options, &route))) {
        weft_route_destroy(route);
        return NULL;
    }
    return handle_new(route, destroy_route, NULL);
}

/* A copy of the table of that name. */
static PyObject *route_table(PyObject *Py_UNUSED(module), PyObject *args)
{
    weft_route_tables t = {.size = sizeof t};
    long long ranks, tokens, choices;
    const char *name;
    handle *route;

    if (!PyArg_ParseTuple(args, "O&sLLL", to_handle, &route, &name, &ranks, &tokens, &choices) ||
        !succeeded(weft_route_get_tables(route->pointer, &t)))
        return NULL;
    const struct {
        const char *name;
        const int64_t *entries;
        int64_t count;
    } tables[] = {{"counts", t.counts, t.experts},
                  {"matrix", t.matrix, ranks * ranks},
                  {"token_of", t.token_of, t.sent},
                  {"sent_as", t.sent_as, tokens * choices},
                  {"row_of", t.row_of, t.received * choices}};
    for (size_t i = 0; i < sizeof tables / sizeof *tables; i++)
        if (strcmp(name, tables[i].name) == 0)
            return PyByteArray_FromStringAndSize((const char *)tables[i].entries,
                                                 tables[i].count * (Py_ssize_t)sizeof(int64_t));
    return PyErr_Format(PyExc_KeyError, "%s", name);
}

/* `name` is dispatch, combine or combine_backward. The rest is in the order of the struct. */
static PyObject *experts_pass(PyObject *Py_UNUSED(module), PyObject *args)
{
    weft_experts_args a = {.size = sizeof a};
    handle *group, *route;
    const char *name;
    long long width;

    if (!PyArg_ParseTuple(args, "O&O&s(Liipp)(O&O&O&O&O&O&)", to_handle, &group, to_handle, &route,
                          &name, &width, &a.dtype, &a.threads, &a.is_weighted, &a.has_grad_weights,
                          to_address, &a.tokens, to_address, &a.rows, to_address, &a.weights,
                          to_address, &a.grad_tokens, to_address, &a.grad_rows, to_address,
                          &a.grad_weights))
        return NULL;
    a.width = width;
    call_begin(group);
    const weft_status status = strcmp(name, "dispatch") == 0 ? weft_dispatch(route->pointer, &a)
                               : strcmp(name, "combine") == 0
                                   ? weft_combine(route->pointer, &a)
                                   : weft_combine_backward(route->pointer, &a);
    return call_end(group, status) ? Py_NewRef(Py_None) : NULL;
}

PyMethodDef experts_methods[] = {{"first_expert", first_expert, METH_VARARGS},
                                 {"route_create", route_create, METH_VARARGS},
                                 {"route_table", route_table, METH_VARARGS},
                                 {"experts_pass", experts_pass, METH_VARARGS},
                                 {NULL}};
