/* Sends and receives on a GPU. The library pairs them by order alone and checks nothing, so the two
 * hosts exchange a header for each transfer, in the same order. */
#include "base/inlining.h"
#include "base/recorder.h"
#include "offload/device_op.h"

#include <inttypes.h>
#include <stdlib.h>

typedef struct p2p_header {
    uint64_t count;
    int32_t dtype, tag;
} p2p_header;

typedef struct header_pair {
    p2p_header own, peers;
    weft_p2p_kind kind;
    int peer;
} header_pair;

typedef struct batch_op {
    weft_device_op device_op;
    size_t count;
    header_pair headers[];
} batch_op;

typedef struct batch_arguments {
    const weft_p2p_op *ops;
    size_t count;
} batch_arguments;

static p2p_header header_of(const weft_p2p_op *op)
{
    return (p2p_header){op->buffer.count, (int32_t)op->buffer.dtype, op->tag};
}

static weft_status check_match(const weft_group *group, const char *operation, int sender,
                               p2p_header sent, int receiver, p2p_header expected)
{
    if (sent.count == expected.count && sent.dtype == expected.dtype && sent.tag == expected.tag)
        return WEFT_OK;
    return weft_fail(
        WEFT_ERR_MISMATCH,
        "%s: %s sent %" PRIu64 " elements of %s with tag %d, but %s's receive "
        "is for %" PRIu64 " of %s with tag %d%s",
        operation, weft_group_name(group, sender).chars, sent.count, weft_dtype_name(sent.dtype),
        sent.tag, weft_group_name(group, receiver).chars, expected.count,
        weft_dtype_name(expected.dtype), expected.tag,
        sent.tag != expected.tag ? "; on an accelerator they match in order, not by tag" : "");
}

static weft_status check_result(const weft_device_op *device_op)
{
    const batch_op *self = (const batch_op *)device_op;
    const char *operation = device_op->base.task.operation;
    const weft_group *group = device_op->base.group;
    const int rank = group->rank;

    for (const header_pair *each = self->headers; each < self->headers + self->count; each++)
        WEFT_TRY(each->kind == WEFT_SEND
                     ? check_match(group, operation, rank, each->own, each->peer, each->peers)
                     : check_match(group, operation, each->peer, each->peers, rank, each->own));
    return WEFT_OK;
}

static weft_status check_connected(const weft_gpu *gpu, const void *arguments)
{
    const batch_arguments *batch = arguments;
    return weft_pairs_check_connected(gpu, batch->ops, batch->count);
}

static weft_status create_fence(weft_device_op *device_op, const void *arguments)
{
    const batch_arguments *batch = arguments;
    const weft_p2p_op *const end = batch->ops + batch->count;
    weft_op_info call = device_op->call;
    weft_rank_set peers = {{0}};

    for (const weft_p2p_op *op = batch->ops; op < end; op++)
        weft_ranks_add(peers.words, op->peer);
    call.peers = peers.words;
    WEFT_TRY(weft_fence_create(&device_op->gpu->fences, &call,
                               weft_rank_words(device_op->gpu->size), batch->count,
                               &device_op->fence));
    device_op->call = device_op->fence->call;
    for (const weft_p2p_op *op = batch->ops; op < end; op++)
        if (op->kind == WEFT_RECV)
            weft_fence_add_output(device_op->fence, op->buffer.data, weft_buffer_bytes(op->buffer),
                                  op->buffer.dtype);
    return WEFT_OK;
}

static weft_p2p_op header_message(weft_p2p_kind kind, p2p_header *header, int peer, bool is_senders)
{
    return (weft_p2p_op){kind,
                         {header, sizeof *header, WEFT_BYTES, NULL},
                         peer,
                         is_senders ? WEFT_TAG_SENDING : WEFT_TAG_RECEIVING};
}

static weft_status compare(weft_device_op *device_op, void *arguments)
{
    batch_op *self = (batch_op *)device_op;
    weft_group *group = device_op->base.group;
    const batch_arguments *batch = arguments;
    weft_p2p_op *messages = weft_calloc(2 * batch->count * sizeof *messages, "comparing a batch");
    size_t bytes = 0;

    if (!messages)
        return weft_in(device_op->base.task.operation, WEFT_ERR_RESOURCE);
    self->count = batch->count;
    for (size_t i = 0; i < batch->count; i++) {
        const weft_p2p_op *op = &batch->ops[i];
        header_pair *each = &self->headers[i];
        *each = (header_pair){.own = header_of(op), .kind = op->kind, .peer = op->peer};
        messages[2 * i] = header_message(WEFT_SEND, &each->own, op->peer, op->kind == WEFT_SEND);
        messages[2 * i + 1] =
            header_message(WEFT_RECV, &each->peers, op->peer, op->kind != WEFT_SEND);
        if (op->kind == WEFT_RECV && device_op->base.task.work->sender < 0)
            device_op->base.task.work->sender = op->peer;
        bytes += weft_buffer_bytes(op->buffer);
    }
    const weft_status status = weft_group_post_control(group, device_op->call.kind, messages,
                                                       2 * batch->count, &device_op->comparison);
    free(messages);
    WEFT_TRY(status);
    weft_count_ops(group, WEFT_ANY_THREAD, batch->ops, batch->count);
    device_op->record = weft_record_open(weft_record_name_of(device_op->base.task.operation).chars,
                                         WEFT_TRACK_P2P, group->key.address, 0, bytes, false);
    return WEFT_OK;
}

/* The first op from `start` on that has `kind` and names this rank, or `count`. */
static size_t next_own(const weft_p2p_op *ops, size_t count, size_t start, weft_p2p_kind kind,
                       int rank)
{
    while (start < count && (ops[start].kind != kind || ops[start].peer != rank))
        start++;
    return start;
}

/* Pairs this rank's sends to itself with their receives. With a `stream`, also copies the data. */
static weft_status pair_own(const weft_group *group, const weft_p2p_op *ops, size_t count,
                            const weft_device_stream *stream)
{
    const int rank = group->rank;

    for (size_t send = 0, receive = 0;; send++, receive++) {
        send = next_own(ops, count, send, WEFT_SEND, rank);
        receive = next_own(ops, count, receive, WEFT_RECV, rank);
        if (send == count && receive == count)
            return WEFT_OK;
        if (send == count || receive == count)
            return weft_fail(
                WEFT_ERR_INVALID,
                "on an accelerator a send to this rank and its receive must be in one batch");
        WEFT_TRY(check_match(group, "to this rank", rank, header_of(&ops[send]), rank,
                             header_of(&ops[receive])));
        if (stream && ops[send].buffer.count > 0)
            WEFT_TRY(WEFT_ON_DEVICE(*stream, copy_async, ops[receive].buffer.data,
                                    ops[send].buffer.data, weft_buffer_bytes(ops[send].buffer)));
    }
}

static weft_status launch(weft_gpu *gpu, const void *arguments, weft_device_stream stream,
                          uint64_t timeout_ms)
{
    const batch_arguments *batch = arguments;

    WEFT_TRY(pair_own(gpu->group, batch->ops, batch->count, &stream));
    return weft_pairs_launch(gpu, batch->ops, batch->count, stream, timeout_ms);
}

static const weft_device_op_type type = {WEFT_FOR_P2P, check_connected, create_fence,
                                         compare,      check_result,    launch};

static weft_status check(const weft_group *group, const weft_ccl_ops *ccl, const weft_p2p_op *ops,
                         size_t count)
{
    if (count > WEFT_MAX_TRANSFERS / 2)
        return weft_fail(WEFT_ERR_RESOURCE, "count is %zu, but on an accelerator the limit is %d",
                         count, WEFT_MAX_TRANSFERS / 2);
    for (size_t i = 0; i < count; i++)
        if (ops[i].peer == WEFT_ANY_RANK)
            return weft_fail(WEFT_ERR_INVALID,
                             "peer is WEFT_ANY_RANK, but %s cannot receive from any rank",
                             ccl->name);
    return pair_own(group, ops, count, NULL);
}

WEFT_SLOW_PATH weft_status weft_gpu_batch(weft_group *group, const weft_ccl_ops *ccl,
                                          weft_call_kind kind, const weft_p2p_op *ops, size_t count,
                                          const weft_stream_deps *deps, weft_work **work)
{
    const char *name = weft_call_shapes[kind].name;
    const size_t bytes = sizeof(batch_op) + count * sizeof(header_pair);
    batch_arguments batch = {ops, count};
    weft_device_op *device_op;

    WEFT_TRY(group->backend->check(group->state));
    WEFT_TRY(weft_in(name, check(group, ccl, ops, count)));
    WEFT_TRY(weft_in(
        name, weft_device_op_create(group, ccl, &type, kind, &batch, deps, bytes, &device_op)));
    return weft_device_op_launch(device_op, &batch, deps, work);
}
