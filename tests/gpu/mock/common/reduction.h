/* The mocks' arithmetic, which shares no code with weft's. */
#ifndef WEFT_GPU_MOCK_COMMON_REDUCTION_H
#define WEFT_GPU_MOCK_COMMON_REDUCTION_H

#include <stddef.h>

typedef struct number_type {
    enum { AS_SIGNED, AS_UNSIGNED, AS_FLOAT, AS_BFLOAT } format;
    size_t width;
} number_type;

/* NCCL and HCCL number them so too. */
typedef enum reduction_op { SUM, PRODUCT, MAXIMUM, MINIMUM, AVERAGE } reduction_op;

/* Reduces `ranks` arrays that lie in `inputs`, one after the other. */
typedef struct reduction {
    char *dst, *inputs;
    size_t count;
    int ranks;
    number_type type;
    reduction_op op;
} reduction;

/* Writes the first `count` results. It goes from the last rank to the first and rounds each time,
 * because no vendor promises an order. */
void run_reduction(const reduction *job, size_t count);

#endif
