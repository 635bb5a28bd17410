#include "base/error.h"

#include <weft/recompute.h>

#include <math.h>

weft_status weft_recompute_in_flight(int stage, int stages, int micro_batches, int chunks,
                                     double *in_flight)
{
    if (stages < 1 || micro_batches < 1 || chunks < 1)
        return weft_fail(WEFT_ERR_INVALID,
                         "recompute_in_flight: there are %d stages, %d micro-batches and %d "
                         "chunks, but each must be at least 1",
                         stages, micro_batches, chunks);
    if (stage < 0 || stage >= stages)
        return weft_fail(WEFT_ERR_INVALID,
                         "recompute_in_flight: stage is %d, but must be from 0 to %d", stage,
                         stages - 1);
    if (!in_flight)
        return weft_fail(WEFT_ERR_INVALID, "recompute_in_flight: in_flight is NULL");

    /* The forward passes of a chunk that come before the stage's first backward pass. */
    const double later = stages - stage - 1;
    const double passes = 1 + (chunks == 1 ? later : 2 * later + (chunks - 1.0) * stages);
    *in_flight = fmin(passes / chunks, micro_batches);
    return WEFT_OK;
}
