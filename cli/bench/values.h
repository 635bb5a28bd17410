/* The inputs of the timed collectives, and the check of their outputs. */
#ifndef WEFT_CLI_BENCH_VALUES_H
#define WEFT_CLI_BENCH_VALUES_H

#include "base/numbers.h"

#include <weft/buffer.h>

/* The sum of the inputs of `ranks`, from element `offset` on. With no ranks, a value that no
 * input has. */
typedef struct bench_values {
    weft_span ranks;
    size_t offset;
} bench_values;

/* Whether values can have this type. */
bool bench_has_type(weft_dtype dtype);

void bench_fill(weft_buffer buffer, bench_values values);

/* The number of elements that are not those values. */
int64_t bench_check(weft_buffer buffer, bench_values values);

#endif
