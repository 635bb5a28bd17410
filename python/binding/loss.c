/* The linear cross-entropy. It always blocks. */
#include "binding.h"

#include <weft/loss.h>

int to_address(PyObject *object, void *out)
{
    void *address = PyLong_AsVoidPtr(object);

    memcpy(out, (const void *)&address, sizeof address);
    return !PyErr_Occurred();
}

/* With a workspace of 0, only returns the size that it must have. */
static PyObject *linear_cross_entropy(PyObject *Py_UNUSED(module), PyObject *args)
{
    weft_cross_entropy_args a = {.size = sizeof a};
    long long tokens, features, classes;
    size_t bytes = 0;

    if (!PyArg_ParseTuple(args, "(LLL)O&O&(O&O&O&O&O&O&O&)ddiiO&", &tokens, &features, &classes,
                          to_matrix, &a.hidden, to_matrix, &a.weight, to_address, &a.bias,
                          to_address, &a.labels, to_address, &a.losses, to_address, &a.grad_losses,
                          to_address, &a.grad_hidden, to_address, &a.grad_weight, to_address,
                          &a.grad_bias, &a.scale, &a.softcap, &a.dtype, &a.threads, to_address,
                          &a.workspace))
        return NULL;
    a.tokens = tokens;
    a.features = features;
    a.classes = classes;
    call_begin(NULL);
    const weft_status status =
        a.workspace ? weft_linear_cross_entropy(&a) : weft_cross_entropy_workspace(&a, &bytes);
    return call_end(NULL, status) ? PyLong_FromSize_t(bytes) : NULL;
}

PyMethodDef loss_methods[] = {{"linear_cross_entropy", linear_cross_entropy, METH_VARARGS}, {NULL}};
