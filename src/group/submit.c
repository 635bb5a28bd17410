#include "group/submit.h"

#include "base/inlining.h"
#include "base/recorder.h"
#include "group/progress.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_BRIEF_BYTES = 128 << 10 };

static const weft_stream_deps no_deps;
static const weft_staging no_staging;

/* Of one block or, if the blocks are uneven, of all that this rank receives. */
static size_t bytes_of(const weft_group *group, const weft_call *call)
{
    size_t count = call->count;

    for (int peer = 0; weft_shape_of(call)->uneven && peer < group->size; peer++)
        count += weft_call_receives(call, group->rank, peer, group->size);
    return count * weft_dtype_size(call->dtype);
}

static uint64_t take_number(weft_group *group, weft_tally_writer writer, weft_call *call,
                            const char name[WEFT_RECORD_NAME_BYTES], bool started)
{
    call->sequence = weft_count_call(group, writer, call);
    call->timeout_ms = weft_group_call_timeout(group);
    return weft_record_open(name, WEFT_TRACK_COLLECTIVE, group->key.address, call->sequence,
                            bytes_of(group, call), started);
}

/* A callback that waits for its call does not hold up the rank's other threads, which may only be
 * busy. So that call never counts as awaited, and a cycle of waits through it is no deadlock. */
static const atomic_bool *awaited_flag(const weft_work *handle)
{
    static const atomic_bool never;

    return weft_serial_in_callback() ? &never : handle ? &handle->awaited : NULL;
}

/* Copies `bytes` to `*room`, and advances that. NULL stays NULL. */
static const void *copy_to(char **room, const void *from, size_t bytes)
{
    if (!from)
        return NULL;
    *room += bytes;
    return memcpy(*room - bytes, from, bytes);
}

static weft_queued_call *copy_call(weft_group *group, const weft_call *call)
{
    const size_t table = call->table_count * sizeof *call->table;
    const size_t text = call->refusal ? strlen(call->refusal) + 1 : 0;
    const size_t blocks = call->blocks ? (size_t)group->size * sizeof *call->blocks : 0;
    const size_t compound_op = call->compound_op ? call->compound_op->bytes : 0;
    const size_t sides = call->recv_counts ? 2 : 1;
    weft_queued_call *self =
        weft_calloc(sizeof *self + sides * (table + blocks) + compound_op + text, "a queued call");

    if (!self)
        return NULL;
    char *room = (char *)self->copies;
    self->base = (weft_queued_op){
        {.operation = weft_shape_of(call)->name, .timeout_ms = call->timeout_ms}, group};
    self->call = *call;
    self->call.table = copy_to(&room, call->table, table);
    self->call.recv_counts = copy_to(&room, call->recv_counts, table);
    self->call.blocks = copy_to(&room, call->blocks, blocks);
    self->call.recv_blocks = copy_to(&room, call->recv_blocks, blocks);
    self->call.compound_op = copy_to(&room, call->compound_op, compound_op);
    self->call.refusal = copy_to(&room, call->refusal, text);
    return self;
}

/* Takes part in the numbered `call` as a refusal, and fails with this thread's last error. */
static weft_status refuse_numbered(weft_group *group, const char *operation, weft_call call,
                                   uint64_t record, weft_status status)
{
    weft_stream *stream;
    bool published = false;
    weft_error error = weft_error_capture(weft_in(operation, status));
    call = weft_refusal_of(&call, &error);
    status = weft_group_stream(group, WEFT_FOR_COLLECTIVES, &stream);
    if (status == WEFT_OK && weft_stream_is_current(stream)) {
        weft_assign_sequence(stream, &call, record);
        weft_execute_here(group, stream, &call, record, WEFT_OK);
        published = true;
    } else if (status == WEFT_OK && weft_stream_claim(stream)) {
        published = weft_execute_try_refuse(group, stream, &call);
        weft_stream_unclaim(stream);
    }
    if (status == WEFT_OK && !published && group->backend->check(group->state) == WEFT_OK) {
        weft_queued_call *queued = copy_call(group, &call);
        if (queued)
            queued->record = record;
        status = queued ? weft_execute_later(queued, stream, &no_deps) : WEFT_ERR_RESOURCE;
        if (status != WEFT_OK)
            free(queued);
    }
    if (status != WEFT_OK)
        weft_group_break(group, operation, status);
    return weft_close_record(record, weft_error_raise(&error));
}

WEFT_SLOW_PATH weft_status weft_group_refuse(weft_group *group, const char *operation,
                                             weft_status status)
{
    weft_call call = {.kind = WEFT_CALL_REFUSED};
    const uint64_t record =
        take_number(group, WEFT_ANY_THREAD, &call, weft_record_name_of(operation).chars, true);
    return refuse_numbered(group, operation, call, record, status);
}

/* Whether the call ends within microseconds once all ranks have reached it. */
static bool is_brief(const weft_group *group, const weft_call *call, const weft_stream_deps *deps,
                     const weft_staging *staging)
{
    return deps->count == 0 && !staging->copy_in && !staging->copy_out && !call->compound_op &&
           !call->on_gpu && bytes_of(group, call) <= MAX_BRIEF_BYTES;
}

static weft_status enqueue(weft_group *group, weft_stream *stream, weft_call *call, uint64_t record,
                           const weft_stream_deps *deps, const weft_staging *staging,
                           weft_work **work)
{
    const char *name = weft_shape_of(call)->name;
    weft_queued_call *queued = NULL;
    weft_work *handle = NULL;

    weft_status status = weft_order_check(deps, stream, work);
    if (status == WEFT_OK)
        status = weft_work_create(true, &handle);
    if (status == WEFT_OK && !(queued = copy_call(group, call)))
        status = WEFT_ERR_RESOURCE;
    if (status == WEFT_OK) {
        queued->base.task.work = weft_work_retain(handle);
        queued->call.awaited = awaited_flag(handle);
        queued->staging = *staging;
        queued->record = record;
        queued->original = !work && weft_stream_deps_block(deps) ? call : NULL;
        queued->base.task.is_claimable = is_brief(group, call, deps, staging);
        handle->group = group;
        handle->progress = group->backend->arrive ? weft_progress_collectives : NULL;
        status = weft_execute_later(queued, stream, deps);
    }
    if (status == WEFT_OK)
        return weft_order_after(group, name, deps, handle, work);
    free(queued);
    weft_work_discard(handle);
    return refuse_numbered(group, name, *call, record, status);
}

static weft_status run_here(weft_group *group, weft_stream *stream, weft_call *call, bool claimed)
{
    const char *name = weft_shape_of(call)->name;
    const uint64_t record = take_number(group, WEFT_STREAM_HOLDER, call, name, true);
    weft_status status = weft_order_report_input(group, name, weft_stream_check_input(stream));
    const bool is_plain = status == WEFT_OK && !weft_serial_has_entries();

    weft_assign_sequence(stream, call, record);
    if (is_plain)
        status = weft_group_run(group, call);
    else
        call->awaited = awaited_flag(NULL);
    if (!is_plain || status == WEFT_UNPAIRED)
        status = weft_execute_here(group, stream, call, record, status);
    if (claimed)
        weft_stream_unclaim(stream);
    return weft_close_record(record, status);
}

WEFT_SLOW_PATH static weft_status submit_queued(weft_group *group, weft_stream *stream,
                                                weft_call *call, const weft_stream_deps *deps,
                                                const weft_staging *staging, uint64_t *record,
                                                weft_work **work)
{
    const char *name = weft_shape_of(call)->name;

    /* The interrupted call cannot end before this call, and peers cannot know their order. */
    if (weft_stream_is_claimed_here(stream))
        weft_group_break(
            group, name,
            weft_fail(
                WEFT_ERR_ABORTED,
                "a signal handler called it in the middle of another collective of the group"));
    const weft_status broken = group->backend->check(group->state);
    *record = take_number(group, WEFT_ANY_THREAD, call, name, broken != WEFT_OK);
    return broken != WEFT_OK ? weft_close_record(*record, broken)
                             : enqueue(group, stream, call, *record, deps, staging, work);
}

weft_status weft_group_submit(weft_group *group, weft_call *call, const weft_stream_deps *deps,
                              weft_work **work)
{
    weft_stream *stream;
    const weft_status status = weft_group_stream(group, WEFT_FOR_COLLECTIVES, &stream);

    if (status != WEFT_OK)
        return weft_group_break(group, weft_shape_of(call)->name, status);
    deps = deps ? deps : &no_deps;
    if (!work && deps->count == 0) {
        if (weft_stream_claim(stream))
            return run_here(group, stream, call, true);
        /* A function on the stream holds the stream already. */
        if (weft_stream_is_current(stream))
            return run_here(group, stream, call, false);
    }
    if (weft_stream_deps_gpu(deps))
        return weft_group_refuse(group, weft_shape_of(call)->name,
                                 weft_fail(WEFT_ERR_INVALID,
                                           "the stream is on an accelerator, but the "
                                           "operation works in host memory"));
    return submit_queued(group, stream, call, deps, &no_staging, &(uint64_t){0}, work);
}

WEFT_SLOW_PATH weft_status weft_group_submit_staged(weft_group *group, weft_call *call,
                                                    const weft_stream_deps *deps,
                                                    weft_staging *staging, weft_work **work)
{
    const char *name = weft_shape_of(call)->name;
    weft_stream *stream;
    weft_status status = weft_group_stream(group, WEFT_FOR_COLLECTIVES, &stream);

    if (status == WEFT_OK)
        status = weft_staging_begin(staging, stream, deps, !work);
    if (status != WEFT_OK)
        return weft_group_refuse(group, name, status);
    if (work || staging->copy_in || deps->count > 0)
        return submit_queued(group, stream, call, deps, staging, &(uint64_t){0}, work);
    WEFT_TRY(weft_group_submit(group, call, deps, NULL));
    return weft_staging_copy_out(staging, group, name);
}

weft_status weft_group_compare(weft_group *group, weft_call *call, uint64_t *record,
                               weft_work **work)
{
    weft_stream *stream;
    const weft_status status = weft_group_stream(group, WEFT_FOR_COLLECTIVES, &stream);

    if (status != WEFT_OK)
        return weft_group_break(group, weft_shape_of(call)->name, status);
    return submit_queued(group, stream, call, &no_deps, &no_staging, record, work);
}

weft_status weft_group_agree(weft_group *group, weft_call_kind kind, const weft_field *fields,
                             const int64_t *values, size_t count, uint64_t *sequence)
{
    weft_call call = {.kind = kind, .table = values, .table_count = count, .fields = fields};

    WEFT_TRY(weft_group_submit(group, &call, NULL, NULL));
    if (sequence)
        *sequence = call.sequence;
    return WEFT_OK;
}
