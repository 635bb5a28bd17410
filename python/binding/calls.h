/* A collective as Python names it, for the calls on buffers and those on tensors. */
#ifndef WEFT_BINDING_CALLS_H
#define WEFT_BINDING_CALLS_H

#include "binding.h"

typedef enum call_kind {
    BARRIER,
    BROADCAST,
    ALL_REDUCE,
    REDUCE,
    ALL_GATHER,
    GATHER,
    SCATTER,
    REDUCE_SCATTER,
    ALL_TO_ALL,
    ALL_GATHER_V,
    GATHER_V,
    SCATTER_V,
    REDUCE_SCATTER_V,
    ALL_TO_ALL_V,
    ALL_TO_ALL_VC,
} call_kind;

typedef struct call {
    call_kind kind;
    weft_buffer src, dst;
    int op, root;
    const int64_t *counts; /* for all_to_all_v: those sent, then those received */
    size_t count;
} call;

/* For O&, from a collective's name to a `call_kind`. */
int to_kind(PyObject *name, void *out);

weft_status dispatch(weft_group *group, const call *c, weft_work **work);

#endif
