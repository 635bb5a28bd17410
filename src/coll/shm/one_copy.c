/* The one-copy path, on which ranks read their peers' private buffers through the kernel. */
#include "transport/shm/one_copy.h"
#include "coll/shm/algorithms.h"

static bool read_blocks(const weft_rounds *rounds, const weft_pipeline *pipeline)
{
    /* Each rank starts with itself, so that they do not all read one peer at once. */
    for (int step = 0; step < rounds->size; step++) {
        const int peer = (rounds->rank + step) % rounds->size;
        const weft_span span = rounds->received[peer];

        if (span.count == 0)
            continue;
        char *to = pipeline->dst + span.start;
        if (step > 0) {
            if (!weft_one_copy_read(rounds->segment, rounds->rank, peer, to, rounds->sources[peer],
                                    span.count))
                return false;
        } else if (to != pipeline->src + rounds->sent[peer].start) {
            weft_copier_copy(&rounds->copier, pipeline->non_temporal, to,
                             pipeline->src + rounds->sent[peer].start, span.count);
        }
    }
    return true;
}

weft_status weft_one_copy_run(weft_rounds *rounds, const weft_pipeline *pipeline)
{
    bool has_read = read_blocks(rounds, pipeline);

    WEFT_TRY(weft_rounds_all(rounds, &has_read));
    /* A peer that timed out has returned to its caller, which may have changed the source since. */
    if (has_read)
        return weft_local_monitor_check(&rounds->monitor->local);
    weft_tuning_stop_one_copy(&rounds->tuning);
    return weft_pipeline_run(rounds, pipeline);
}
