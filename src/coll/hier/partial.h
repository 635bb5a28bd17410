/* A host's partial result of a reduction, in the form in which it crosses the network. The form
 * avoids any rounding to 16 bits, division or overflow that a one-step reduction would not have. */
#ifndef WEFT_COLL_HIER_PARTIAL_H
#define WEFT_COLL_HIER_PARTIAL_H

#include "coll/hier/hier_group.h"

typedef struct weft_partial {
    const weft_kernels *kernels;
    const weft_call *call;
    int ranks;
    weft_dtype dtype;  /* of the partial results */
    weft_op op;        /* that combines them */
    size_t components; /* elements of that type for each of the call's */
    size_t width;      /* bytes for each of the call's elements */
    bool is_plain;     /* a rank's values are their own partial results */
} weft_partial;

/* For a call that reduces nothing, the plain form. */
weft_partial weft_partial_of(const weft_hier_group *hier, const weft_call *call);

/* Puts `count` of one rank's elements into the form. */
void weft_partial_make(const weft_partial *form, void *to, const void *from, size_t count);

/* Reduces the hosts' `inputs`, in order, into the call's result. It advances the pointers. */
void weft_partial_finish(const weft_partial *form, char *dst, const void **inputs,
                         size_t input_count, size_t count);

#endif
