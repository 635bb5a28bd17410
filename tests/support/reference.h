/* Reductions and attention, element by element, sharing no code with the library. */
#ifndef WEFT_SUPPORT_REFERENCE_H
#define WEFT_SUPPORT_REFERENCE_H

#include <weft/buffer.h>

/* An element is handled as its bits, in the low bytes of a word. */
uint64_t reference_load(weft_dtype dtype, const void *array, size_t index);
void reference_store(weft_dtype dtype, void *array, size_t index, uint64_t bits);

/* For the four float types. Encoding rounds to nearest, ties to even. */
double reference_decode(weft_dtype dtype, uint64_t bits);
uint64_t reference_encode(weft_dtype dtype, double value);

/* An element made from random bits. Floats span a few binades, so the order of a sum shows. */
uint64_t reference_element(weft_dtype dtype, uint64_t random);

bool reference_allows(weft_dtype dtype, weft_op op);
uint64_t reference_reduce(weft_dtype dtype, weft_op op, const uint64_t *inputs, size_t count);

/* The same for inputs that lie on `hosts`, which are numbered from 0: each host's are combined
 * first, and then the hosts' results. */
uint64_t reference_reduce_by_host(weft_dtype dtype, weft_op op, const uint64_t *inputs,
                                  const int *hosts, size_t count);

/* One head in float64, on dense rows. Query i sees the keys from first[i] to before end[i]. It sets
 * `out` and `grad_q`, and adds to `grad_k` and `grad_v`. */
typedef struct reference_head {
    size_t queries, size;
    double scale;
    const int32_t *first, *end;
    const float *q, *k, *v, *grad_out;
    double *out, *grad_q, *grad_k, *grad_v;

    size_t value_size; /* 0: `size` */
    double softcap, slope, dropout;
    const float *sink;
    double *grad_sink; /* added to */
    uint64_t seed;
    uint32_t row, index; /* of the head */
} reference_head;

void reference_attention(const reference_head *head);

/* Within 2e-6 + 1e-5 relative. The first term grows with a row whose values pass 1. */
bool reference_row_matches(const float *got, const double *want, size_t size);

#endif
