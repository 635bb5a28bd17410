#include "base/inlining.h"
#include "base/recorder.h"
#include "group/counters.h"
#include "group/p2p_check.h"
#include "group/staging.h"
#include "group/submit.h"
#include "offload/calls.h"

#include <stdlib.h>

/* A batch that outlives its call. */
typedef struct held_batch {
    weft_batch batch;
    weft_work *work;
    uint64_t record;
    weft_error refusal;
    weft_transfer transfers[];
} held_batch;

typedef struct queued_batch {
    weft_job job;
    held_batch *held;
    weft_staging staging;
} queued_batch;

/* Fills in `batch`, whose transfers have their room, and returns the number of its record. */
static uint64_t prepare(weft_group *group, weft_batch *batch, const weft_p2p_op *ops, bool started)
{
    static const weft_record_name private_name = {"exchange"};
    const bool is_private = batch->channel == WEFT_CHANNEL_PRIVATE;
    size_t bytes = 0;

    batch->timeout_ms = weft_group_call_timeout(group);
    for (size_t i = 0; i < batch->count; i++) {
        batch->transfers[i] = (weft_transfer){.op = ops[i]};
        bytes += weft_buffer_bytes(ops[i].buffer);
    }
    return weft_record_open(is_private ? private_name.chars : weft_call_shapes[batch->kind].name,
                            WEFT_TRACK_P2P, group->key.address, 0, bytes, started);
}

static void conclude(const weft_batch *batch, uint64_t record)
{
    weft_conclude(record, weft_error_raise(&batch->error));
}

static void finish_held(weft_batch *batch)
{
    held_batch *held = (held_batch *)batch;

    for (size_t i = batch->count; i-- > 0 && !weft_work_done(held->work);)
        if (held->transfers[i].op.kind == WEFT_RECV && held->transfers[i].finished &&
            held->transfers[i].op.peer != WEFT_ANY_RANK)
            held->work->sender = held->transfers[i].op.peer;
    conclude(batch, held->record);
    weft_work_finish(held->work, &batch->error);
    free(held);
}

/* `*work` is a second reference to the batch's handle. */
static held_batch *hold(weft_group *group, weft_call_kind kind, weft_channel channel,
                        const weft_p2p_op *ops, size_t count, weft_work **work)
{
    held_batch *held = weft_calloc(sizeof *held + count * sizeof *held->transfers, "a batch");

    if (!held || weft_work_create(true, &held->work) != WEFT_OK) {
        free(held);
        return NULL;
    }
    held->work->group = group;
    held->batch = (weft_batch){
        .kind = kind,
        .channel = channel,
        .transfers = held->transfers,
        .count = count,
        .on_done = finish_held,
        .awaited = &held->work->awaited,
    };
    if (channel == WEFT_CHANNEL_USER && !weft_call_has_own_timeout())
        held->batch.waiting_since = &held->work->waiting_since;
    held->record = prepare(group, &held->batch, ops, false);
    *work = weft_work_retain(held->work);
    return held;
}

static void start(weft_group *group, held_batch *held)
{
    weft_record_start(held->record);
    weft_work_begin(held->work);
    atomic_store(&held->work->stream, NULL); /* which does not wait for it */
    group->backend->post(group->state, &held->batch);
}

/* With failed inputs the batch still takes its place in the order of messages, as refused. */
static weft_status run_batch(weft_task *task, weft_stream *stream)
{
    queued_batch *self = (queued_batch *)task;
    held_batch *held = self->held;
    weft_status status = weft_job_await_inputs(&self->job, stream);

    if (status == WEFT_OK)
        status = weft_in(task->operation, weft_staging_copy_in(&self->staging));
    weft_error_keep(&held->refusal, status);
    if (held->refusal.status != WEFT_OK) {
        held->batch.refusal = held->refusal.message;
        held->batch.error = held->refusal;
    }
    start(self->job.group, held);
    return WEFT_OK;
}

static weft_status enqueue(weft_group *group, weft_stream *stream, held_batch *held,
                           const weft_uses *uses, weft_staging staging)
{
    queued_batch *queued = weft_calloc(sizeof *queued, "a queued batch");
    weft_status status = WEFT_ERR_RESOURCE;

    if (queued) {
        *queued = (queued_batch){{{.run = run_batch,
                                   .work = held->work,
                                   .only_starts = true,
                                   .operation = weft_call_shapes[held->batch.kind].name,
                                   .timeout_ms = held->batch.timeout_ms},
                                  group},
                                 held,
                                 staging};
        status = weft_job_push(&queued->job, stream, uses);
    }
    if (status != WEFT_OK) {
        free(queued);
        weft_error_keep(&held->batch.error, status);
        finish_held(&held->batch);
    }
    return status;
}

static void unclaim(void *stream)
{
    weft_stream_unclaim(stream);
}

/* For a short blocking batch on a claimed stream, which it gives back once the batch has started.
 */
static weft_status exchange_here(weft_group *group, weft_stream *stream, weft_call_kind kind,
                                 const weft_p2p_op *ops, size_t count)
{
    weft_transfer transfers[WEFT_SHORT_BATCH];
    weft_batch batch = {.kind = kind, .transfers = transfers, .count = count};
    const uint64_t record = prepare(group, &batch, ops, true);
    weft_error_keep(&batch.error, group->backend->exchange(group->state, &batch, unclaim, stream));
    conclude(&batch, record);
    return batch.error.status;
}

/* Any other batch. It starts now if the stream is `claimed`, or is running the caller. */
WEFT_SLOW_PATH static weft_status submit_held(weft_group *group, weft_stream *stream, bool claimed,
                                              weft_call_kind kind, const weft_p2p_op *ops,
                                              size_t count, const weft_uses *uses,
                                              const weft_staging *staging, weft_work **work)
{
    const char *name = weft_call_shapes[kind].name;
    const bool starts_now = claimed || (uses->count == 0 && weft_stream_is_current(stream));
    weft_work *handle;
    held_batch *held = hold(group, kind, WEFT_CHANNEL_USER, ops, count, &handle);

    if (held && starts_now)
        start(group, held);
    if (claimed)
        weft_stream_unclaim(stream);
    if (!held)
        return weft_in(name, WEFT_ERR_RESOURCE);

    const weft_status status = starts_now ? WEFT_OK : enqueue(group, stream, held, uses, *staging);
    if (status == WEFT_OK)
        return weft_order_after(group, name, uses, handle, work);
    weft_work_release(handle);
    return weft_in(name, status);
}

/* A transfer ends under the back end's lock, where the caller's code cannot run. */
WEFT_SLOW_PATH static weft_status begin_staging(weft_group *group, weft_staging *staging,
                                                const weft_uses *uses)
{
    weft_stream *stream;

    if (staging->copy_out)
        return weft_fail(WEFT_ERR_INVALID, "the call has a copy_out, but only collectives may");
    WEFT_TRY(weft_group_stream(group, WEFT_FOR_P2P, &stream));
    return weft_staging_begin(staging, stream, uses, true);
}

WEFT_FAST_PATH static weft_status submit(weft_group *group, weft_call_kind kind,
                                         const weft_p2p_op *ops, size_t count, weft_work **work)
{
    const char *name = weft_call_shapes[kind].name;
    weft_staging staging = {NULL};
    const bool is_staged = weft_staging_may_be_set() && weft_staging_take(&staging);
    weft_stream *stream;
    weft_uses uses;

    if (work)
        *work = NULL;
    WEFT_TRY(weft_group_check(group, name));
    WEFT_TRY(weft_in(name, weft_check_ops(group, ops, count, &uses)));
    if (is_staged)
        WEFT_TRY(weft_in(name, begin_staging(group, &staging, &uses)));
    if (weft_uses_gpu(&uses))
        return weft_gpu_batch(group, kind, ops, count, &uses, work);
    WEFT_TRY(weft_in(name, weft_group_stream(group, WEFT_FOR_P2P, &stream)));
    WEFT_TRY(weft_in(name, weft_order_check(&uses, stream, work)));
    if (work || uses.count > 0)
        WEFT_TRY(group->backend->check(group->state));

    weft_count_ops(group, ops, count);
    const bool ready =
        uses.count == 0 && !staging.copy_in && weft_stream_check_input(stream) == WEFT_OK;
    const bool claimed = ready && weft_stream_claim(stream);
    if (claimed && !work && count <= WEFT_SHORT_BATCH)
        return exchange_here(group, stream, kind, ops, count);
    return submit_held(group, stream, claimed, kind, ops, count, &uses, &staging, work);
}

weft_status weft_send(weft_group *group, weft_buffer data, int peer, int tag, weft_work **work)
{
    return submit(group, WEFT_CALL_SEND, &(weft_p2p_op){WEFT_SEND, data, peer, tag}, 1, work);
}

weft_status weft_recv(weft_group *group, weft_buffer data, int peer, int tag, weft_work **work)
{
    return submit(group, WEFT_CALL_RECV, &(weft_p2p_op){WEFT_RECV, data, peer, tag}, 1, work);
}

weft_status weft_batch_send_recv(weft_group *group, const weft_p2p_op *ops, size_t count,
                                 weft_work **work)
{
    return submit(group, WEFT_CALL_BATCH, ops, count, work);
}

weft_status weft_group_tell(weft_group *group, weft_call_kind kind, const weft_p2p_op *ops,
                            size_t count, weft_work **work)
{
    held_batch *held = hold(group, kind, WEFT_CHANNEL_PRIVATE, ops, count, work);

    if (!held)
        return weft_group_break(group, weft_call_shapes[kind].name, WEFT_ERR_RESOURCE);
    start(group, held);
    return WEFT_OK;
}

weft_status weft_group_post(weft_group *group, weft_call_kind kind, const weft_p2p_op *ops,
                            size_t count, weft_work **work)
{
    weft_count_ops(group, ops, count);
    return weft_group_tell(group, kind, ops, count, work);
}
