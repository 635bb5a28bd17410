#include "base/inlining.h"
#include "base/recorder.h"
#include "group/check.h"
#include "group/progress.h"
#include "group/submit.h"

#include <stdlib.h>

/* A short batch, for which its caller waits. */
typedef struct blocking_batch {
    weft_batch batch;
    weft_group *group;
    const weft_p2p_op *ops;
} blocking_batch;

/* A batch that outlives its call. */
typedef struct async_batch {
    weft_batch batch;
    weft_work *work;
    uint64_t record;
    weft_error refusal;
    weft_transfer transfers[];
} async_batch;

typedef struct queued_batch {
    weft_queued_op base;
    async_batch *async;
    weft_staging staging;
} queued_batch;

/* Fills in `batch`, whose `transfers` are allocated, and returns its record's number. */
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

static void finish_async(weft_batch *batch)
{
    async_batch *async = (async_batch *)batch;

    for (size_t i = batch->count; i-- > 0 && !weft_work_done(async->work);)
        if (async->transfers[i].op.kind == WEFT_RECV && async->transfers[i].finished &&
            async->transfers[i].op.peer != WEFT_ANY_RANK)
            async->work->sender = async->transfers[i].op.peer;
    weft_close_record(async->record, weft_error_raise(&batch->error));
    weft_work_finish(async->work, &batch->error);
    free(async);
}

/* `*work` is a second reference to the batch's handle. */
static async_batch *create_async(weft_group *group, weft_call_kind kind, weft_channel channel,
                                 const weft_p2p_op *ops, size_t count, weft_work **work)
{
    async_batch *async = weft_calloc(sizeof *async + count * sizeof *async->transfers, "a batch");

    if (!async || weft_work_create(true, &async->work) != WEFT_OK) {
        free(async);
        return NULL;
    }
    async->work->group = group;
    async->batch = (weft_batch){
        .kind = kind,
        .channel = channel,
        .transfers = async->transfers,
        .count = count,
        .on_done = finish_async,
        .awaited = &async->work->awaited,
    };
    if (channel == WEFT_CHANNEL_USER && !weft_call_has_own_timeout())
        async->batch.waiting_since = &async->work->waiting_since;
    async->record = prepare(group, &async->batch, ops, false);
    *work = weft_work_retain(async->work);
    return async;
}

static void start(weft_group *group, async_batch *async)
{
    weft_record_start(async->record);
    weft_work_begin(async->work);
    atomic_store(&async->work->stream, NULL); /* the stream only starts the batch */
    group->backend->post(group->state, &async->batch);
}

/* If an input failed, the batch is still posted, as a refusal, to keep the order of messages. */
static weft_status run_batch(weft_task *task, weft_stream *stream)
{
    queued_batch *self = (queued_batch *)task;
    async_batch *async = self->async;
    weft_status status = weft_queued_op_await_inputs(&self->base, stream);

    if (status == WEFT_OK)
        status = weft_in(task->operation, weft_staging_copy_in(&self->staging));
    weft_error_keep(&async->refusal, status);
    if (async->refusal.status != WEFT_OK) {
        async->batch.refusal = async->refusal.message;
        async->batch.error = async->refusal;
    }
    start(self->base.group, async);
    return WEFT_OK;
}

static weft_status enqueue(weft_group *group, weft_stream *stream, async_batch *async,
                           const weft_stream_deps *deps, weft_staging staging)
{
    queued_batch *queued = weft_calloc(sizeof *queued, "a queued batch");
    weft_status status = WEFT_ERR_RESOURCE;

    if (queued) {
        *queued = (queued_batch){{{.run = run_batch,
                                   .work = async->work,
                                   .only_starts = true,
                                   .operation = weft_call_shapes[async->batch.kind].name,
                                   .timeout_ms = async->batch.timeout_ms},
                                  group},
                                 async,
                                 staging};
        status = weft_queued_op_push(&queued->base, stream, deps);
    }
    if (status != WEFT_OK) {
        free(queued);
        weft_error_keep(&async->batch.error, status);
        finish_async(&async->batch);
    }
    return status;
}

static void count_blocking(weft_batch *batch)
{
    const blocking_batch *self = (blocking_batch *)batch;

    weft_count_ops(self->group, WEFT_LOCK_HOLDER, self->ops, batch->count);
}

static weft_status exchange_here(weft_group *group, weft_call_kind kind, const weft_p2p_op *ops,
                                 size_t count)
{
    weft_transfer transfers[WEFT_SHORT_BATCH];
    blocking_batch self = {
        {.kind = kind, .transfers = transfers, .count = count, .on_post = count_blocking},
        group,
        ops};
    const uint64_t record = prepare(group, &self.batch, ops, true);

    return weft_close_record(record, group->backend->exchange(group->state, &self.batch));
}

/* Any other batch. It starts now if it `is_ready`, or if the stream is running the caller. */
WEFT_SLOW_PATH static weft_status submit_async(weft_group *group, weft_stream *stream,
                                               bool is_ready, weft_call_kind kind,
                                               const weft_p2p_op *ops, size_t count,
                                               const weft_stream_deps *deps,
                                               const weft_staging *staging, weft_work **work)
{
    const char *name = weft_call_shapes[kind].name;
    const bool starts_now = is_ready || (deps->count == 0 && weft_stream_is_current(stream));
    weft_work *handle;

    weft_count_ops(group, WEFT_ANY_THREAD, ops, count);
    async_batch *async = create_async(group, kind, WEFT_CHANNEL_USER, ops, count, &handle);
    if (!async)
        return weft_in(name, WEFT_ERR_RESOURCE);
    if (starts_now) {
        handle->progress = group->backend->progress ? weft_progress_transfers : NULL;
        start(group, async);
    }

    const weft_status status = starts_now ? WEFT_OK : enqueue(group, stream, async, deps, *staging);
    if (status == WEFT_OK)
        return weft_order_after(group, name, deps, handle, work);
    weft_work_release(handle);
    return weft_in(name, status);
}

weft_status weft_group_submit_batch(weft_group *group, weft_call_kind kind, const weft_p2p_op *ops,
                                    size_t count, const weft_stream_deps *deps,
                                    const weft_staging *staging, weft_work **work)
{
    const char *name = weft_call_shapes[kind].name;
    weft_stream *stream;

    WEFT_TRY(weft_in(name, weft_group_stream(group, WEFT_FOR_P2P, &stream)));
    WEFT_TRY(weft_in(name, weft_order_check(deps, stream, work)));
    if (work || deps->count > 0)
        WEFT_TRY(group->backend->check(group->state));

    /* The stream need not be claimed, since the back end's lock orders concurrent batches. */
    const bool is_ready = deps->count == 0 && !staging->copy_in && !weft_stream_has_tasks(stream) &&
                          weft_stream_check_input(stream) == WEFT_OK;
    if (is_ready && !work && count <= WEFT_SHORT_BATCH)
        return exchange_here(group, kind, ops, count);
    return submit_async(group, stream, is_ready, kind, ops, count, deps, staging, work);
}

weft_status weft_group_post_control(weft_group *group, weft_call_kind kind, const weft_p2p_op *ops,
                                    size_t count, weft_work **work)
{
    async_batch *async = create_async(group, kind, WEFT_CHANNEL_PRIVATE, ops, count, work);

    if (!async)
        return weft_group_break(group, weft_call_shapes[kind].name, WEFT_ERR_RESOURCE);
    start(group, async);
    return WEFT_OK;
}

weft_status weft_group_post(weft_group *group, weft_call_kind kind, const weft_p2p_op *ops,
                            size_t count, weft_work **work)
{
    weft_count_ops(group, WEFT_ANY_THREAD, ops, count);
    return weft_group_post_control(group, kind, ops, count, work);
}
