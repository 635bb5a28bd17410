/* Each pair connects and launches at its own pace, and on a stream of its own: a peer may answer
 * the batch with single calls, in an order that depends on the batch's other peers. */
#include "offload/offload.h"

#include "base/scratch.h"

typedef enum part_stage { ABSENT, WAITING, LAUNCHING, LAUNCHED } part_stage;

enum { NO_PAIR = -1 };

typedef struct batch {
    weft_gpu *gpu;
    const weft_p2p_op *ops;
    size_t count;
    weft_device_stream stream;
    int first;      /* this pair's transfers run on `stream` itself */
    int connecting; /* the pair that holds a library that blocks to connect, or NO_PAIR */
    weft_status status;
    uint8_t *stages; /* a part_stage for each pair */
} batch;

/* The lower rank's sends come first on both ranks, so both launch their pairs in one order. */
static int pair_of(const weft_gpu *gpu, const weft_p2p_op *op)
{
    const int rank = gpu->group->rank;

    if (op->peer == rank || op->buffer.count == 0)
        return NO_PAIR;
    return 2 * op->peer + (gpu->ccl->is_one_way && (op->kind == WEFT_SEND) == (rank > op->peer));
}

weft_status weft_pairs_check_connected(const weft_gpu *gpu, const weft_p2p_op *ops, size_t count)
{
    for (const weft_p2p_op *op = ops; op < ops + count; op++)
        if (pair_of(gpu, op) != NO_PAIR && !atomic_load(&gpu->pairs[pair_of(gpu, op)].communicator))
            return weft_fail(WEFT_ERR_INVALID,
                             "the first transfer with %s on %s cannot be captured into a graph: "
                             "run it once before",
                             weft_group_name(gpu->group, op->peer).chars, gpu->ccl->device->a_noun);
    return WEFT_OK;
}

static weft_status fork_stream(const batch *self, weft_pair *pair)
{
    const weft_stream *p2p_stream =
        atomic_load(&self->gpu->group->streams[WEFT_STREAM_ROLES + WEFT_FOR_P2P]);

    if (!pair->stream)
        WEFT_TRY(weft_stream_acquire_on(self->stream.ops, self->gpu->device, p2p_stream->priority,
                                        &pair->stream));
    return weft_device_order(self->stream, pair->stream->native);
}

static weft_status start_part(const batch *self, int index)
{
    const weft_pair *pair = &self->gpu->pairs[index];
    const int peer = weft_peer_of_pair(index);
    const bool both_ways = !self->gpu->ccl->is_one_way;
    const bool sends = index % 2 == (self->gpu->group->rank > peer);
    const weft_ccl_batch part = {self->ops,
                                 self->count,
                                 peer,
                                 .sends = both_ways || sends,
                                 .receives = both_ways || !sends,
                                 index == self->first ? self->stream : pair->stream->native};

    return weft_communicator_start_batch(pair->communicator, &part);
}

/* A library that blocks to connect serves one pair at a time, until its first launch has ended. */
static weft_status connect_part(batch *self, int index)
{
    const bool may_commit = self->connecting == NO_PAIR || self->connecting == index;

    WEFT_TRY(weft_gpu_connect_pair(self->gpu, index, may_commit));
    if (self->gpu->ccl->blocks_to_connect && self->gpu->pairs[index].is_committed)
        self->connecting = index;
    return WEFT_OK;
}

/* A launch that cannot overlap with others waits for the lower peers' launches. All ranks then
 * launch their pairs in one order, so no cycle of waits forms. */
static weft_status advance(batch *self, int index, bool is_next)
{
    weft_communicator *communicator = self->gpu->pairs[index].communicator;
    uint8_t *stage = &self->stages[index];
    bool is_ready;

    if (!communicator)
        return connect_part(self, index);
    WEFT_TRY(weft_communicator_query(communicator, &is_ready));
    if (is_ready && *stage == WAITING &&
        (is_next || weft_communicator_launches_overlap(communicator))) {
        *stage = LAUNCHING;
        WEFT_TRY(start_part(self, index));
        WEFT_TRY(weft_communicator_query(communicator, &is_ready));
    }
    if (is_ready && *stage == LAUNCHING) {
        *stage = LAUNCHED;
        self->connecting = self->connecting == index ? NO_PAIR : self->connecting;
    }
    return WEFT_OK;
}

static weft_poll poll_parts(void *context)
{
    batch *self = context;
    bool all_launched = true;

    for (int i = self->first; i < 2 * self->gpu->size && self->status == WEFT_OK; i++) {
        if (self->stages[i] == ABSENT || self->stages[i] == LAUNCHED)
            continue;
        self->status = advance(self, i, all_launched);
        all_launched &= self->stages[i] == LAUNCHED;
    }
    return all_launched || self->status != WEFT_OK ? WEFT_POLL_DONE : WEFT_POLL_IDLE;
}

static weft_status launch(weft_gpu *gpu, const weft_p2p_op *ops, size_t count,
                          weft_device_stream stream, uint64_t timeout_ms, uint8_t *stages)
{
    const int pairs = 2 * gpu->size;
    batch self = {gpu,
                  ops,
                  count,
                  stream,
                  .first = pairs,
                  .connecting = NO_PAIR,
                  .stages = memset(stages, ABSENT, (size_t)pairs)};

    WEFT_TRY(weft_gpu_begin_transfers(gpu));
    for (const weft_p2p_op *op = ops; op < ops + count; op++) {
        const int index = pair_of(gpu, op);
        if (index == NO_PAIR)
            continue;
        self.stages[index] = WAITING;
        self.first = index < self.first ? index : self.first;
    }
    for (int i = self.first + 1; i < pairs; i++)
        if (self.stages[i] != ABSENT)
            WEFT_TRY(fork_stream(&self, &gpu->pairs[i]));

    const weft_status status = weft_wait(&(weft_waiter){
        .poll = poll_parts, .context = &self, .timeout_ms = timeout_ms, .may_block = true});
    WEFT_TRY(weft_communicator_describe_wait(gpu->ccl, status));
    WEFT_TRY(self.status);

    for (int i = self.first + 1; i < pairs; i++)
        if (self.stages[i] != ABSENT)
            WEFT_TRY(weft_device_order(gpu->pairs[i].stream->native, stream));
    return WEFT_OK;
}

weft_status weft_pairs_launch(weft_gpu *gpu, const weft_p2p_op *ops, size_t count,
                              weft_device_stream stream, uint64_t timeout_ms)
{
    weft_scratch scratch;
    uint8_t *stages = weft_scratch_take(&scratch, 2 * (size_t)gpu->size, "a batch");

    if (!stages)
        return WEFT_ERR_RESOURCE;
    return weft_scratch_free(&scratch, launch(gpu, ops, count, stream, timeout_ms, stages));
}
