/* Each pair connects and launches at its own pace, and on a stream of its own: a peer may answer
 * the batch with single calls, in an order that depends on the batch's other peers. */
#include "offload/offload.h"

typedef enum part_stage { ABSENT, WAITING, LAUNCHING, LAUNCHED } part_stage;

typedef struct batch {
    weft_gpu *gpu;
    const weft_p2p_op *ops;
    size_t count;
    weft_device_stream stream;
    int first_peer; /* this peer's transfers run on `stream` itself */
    weft_status status;
    uint8_t stages[WEFT_MAX_RANKS];
} batch;

static bool needs_pair(const weft_gpu *gpu, const weft_p2p_op *op)
{
    return op->peer != gpu->group->rank && op->buffer.count > 0;
}

weft_status weft_pairs_check_connected(const weft_gpu *gpu, const weft_p2p_op *ops, size_t count)
{
    for (const weft_p2p_op *op = ops; op < ops + count; op++)
        if (needs_pair(gpu, op) && !atomic_load(&gpu->pairs[op->peer].communicator))
            return weft_fail(WEFT_ERR_INVALID,
                             "the first transfer with %s on a GPU cannot be captured into a graph: "
                             "run it once before",
                             weft_group_name(gpu->group, op->peer).chars);
    return WEFT_OK;
}

static weft_status order(weft_device_stream earlier, weft_device_stream later,
                         weft_device_event *event)
{
    WEFT_TRY(weft_event_record(earlier, event));
    return WEFT_ON_DEVICE(later, wait_event, event);
}

static weft_status fork_stream(const batch *self, weft_pair *pair)
{
    const weft_stream *p2p_stream =
        atomic_load(&self->gpu->group->streams[WEFT_STREAM_ROLES + WEFT_FOR_P2P]);

    if (!pair->stream)
        WEFT_TRY(weft_stream_acquire_on(self->stream.ops, self->gpu->device, p2p_stream->priority,
                                        &pair->stream));
    if (!pair->event)
        WEFT_TRY(weft_event_acquire(self->stream, &pair->event));
    return order(self->stream, pair->stream->native, pair->event);
}

/* A launch that cannot overlap with others waits for the lower peers' launches. All ranks then
 * launch their pairs in one order, so no cycle of waits forms. */
static weft_status advance(batch *self, int peer, bool is_next)
{
    weft_pair *pair = &self->gpu->pairs[peer];
    uint8_t *stage = &self->stages[peer];
    bool is_ready;

    if (!pair->communicator)
        return weft_gpu_connect_pair(self->gpu, peer);
    WEFT_TRY(weft_communicator_query(pair->communicator, &is_ready));
    if (is_ready && *stage == WAITING &&
        (is_next || weft_communicator_launches_overlap(pair->communicator))) {
        *stage = LAUNCHING;
        WEFT_TRY(weft_communicator_start_batch(pair->communicator, self->ops, self->count, peer,
                                               peer == self->first_peer ? self->stream
                                                                        : pair->stream->native));
        WEFT_TRY(weft_communicator_query(pair->communicator, &is_ready));
    }
    if (is_ready && *stage == LAUNCHING)
        *stage = LAUNCHED;
    return WEFT_OK;
}

static weft_poll poll_parts(void *context)
{
    batch *self = context;
    bool all_launched = true;

    for (int peer = self->first_peer; peer < self->gpu->size && self->status == WEFT_OK; peer++) {
        if (self->stages[peer] == ABSENT || self->stages[peer] == LAUNCHED)
            continue;
        self->status = advance(self, peer, all_launched);
        all_launched &= self->stages[peer] == LAUNCHED;
    }
    return all_launched || self->status != WEFT_OK ? WEFT_POLL_DONE : WEFT_POLL_IDLE;
}

weft_status weft_pairs_launch(weft_gpu *gpu, const weft_p2p_op *ops, size_t count,
                              weft_device_stream stream, uint64_t timeout_ms)
{
    batch self = {gpu, ops, count, stream, .first_peer = gpu->size};

    WEFT_TRY(weft_gpu_begin_transfers(gpu));
    for (const weft_p2p_op *op = ops; op < ops + count; op++) {
        if (!needs_pair(gpu, op))
            continue;
        self.stages[op->peer] = WAITING;
        self.first_peer = op->peer < self.first_peer ? op->peer : self.first_peer;
    }
    for (int peer = self.first_peer + 1; peer < gpu->size; peer++)
        if (self.stages[peer] != ABSENT)
            WEFT_TRY(fork_stream(&self, &gpu->pairs[peer]));

    const weft_status status = weft_wait(&(weft_waiter){
        .poll = poll_parts, .context = &self, .timeout_ms = timeout_ms, .may_block = true});
    WEFT_TRY(weft_communicator_describe_wait(gpu->ccl, status));
    WEFT_TRY(self.status);

    for (int peer = self.first_peer + 1; peer < gpu->size; peer++)
        if (self.stages[peer] != ABSENT)
            WEFT_TRY(order(gpu->pairs[peer].stream->native, stream, gpu->pairs[peer].event));
    return WEFT_OK;
}
