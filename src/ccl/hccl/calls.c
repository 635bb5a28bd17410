/* Data that is moved but not reduced travels as bytes. */
#include "ccl/hccl/calls.h"

#include "base/dtype.h"
#include "ccl/hccl/reductions.h"

#include <stdlib.h>
#include <string.h>

#define BYTES HCCL_DATA_TYPE_INT8

/* Calls a function of HCCL's whose last arguments are the communicator and the stream. */
#define ISSUE(on, function, ...)                         \
    (atomic_load((on)->is_aborted)                       \
         ? weft_fail(WEFT_ERR_ABORTED, "it was aborted") \
         : WEFT_HCCL(function, __VA_ARGS__, (on)->comm, (on)->stream.handle))

enum { SCRATCH_ALIGNMENT = 512 };

/* This rank's blocks on one side of a collective, in bytes. */
typedef struct side {
    char *base;
    uint64_t *counts, *offsets;
    uint64_t *packed_offsets; /* as if the blocks lay one after the other */
    size_t total;
} side;

struct weft_hccl_call {
    weft_call_kind kind;
    int rank, size, root;
    weft_hccl_reduction reduction;
    size_t width; /* of an element */
    side src, dst;
    uint64_t *matrix; /* for HcclAlltoAllVC, or NULL */
    HcclSendRecvItem *items;
    uint32_t item_count;
    uint64_t lists[];
};

static weft_status create(size_t numbers, size_t items, weft_hccl_call **made)
{
    weft_hccl_call *self =
        weft_calloc(sizeof *self + numbers * sizeof *self->lists + items * sizeof *self->items,
                    "a call of HCCL's");

    if (!self)
        return WEFT_ERR_RESOURCE;
    self->items = (HcclSendRecvItem *)(self->lists + numbers);
    *made = self;
    return WEFT_OK;
}

/* An empty item is left out, since it may have no address. */
static void add_item(weft_hccl_call *self, HcclSendRecvType direction, void *data, size_t bytes,
                     int peer)
{
    if (bytes > 0)
        self->items[self->item_count++] =
            (HcclSendRecvItem){direction, data, bytes, BYTES, (uint32_t)peer};
}

weft_status weft_hccl_copy_batch(const weft_ccl_comm *comm, const weft_ccl_batch *batch,
                                 weft_hccl_call **call)
{
    const weft_p2p_op *const end = batch->ops + batch->count;
    size_t items = 0;

    for (const weft_p2p_op *op = batch->ops; op < end; op++)
        items += weft_ccl_batch_has(batch, op);
    WEFT_TRY(create(0, items, call));
    (*call)->kind = WEFT_CALL_BATCH;
    for (const weft_p2p_op *op = batch->ops; op < end; op++)
        if (weft_ccl_batch_has(batch, op))
            add_item(*call, op->kind == WEFT_SEND ? HCCL_SEND : HCCL_RECV, op->buffer.data,
                     weft_buffer_bytes(op->buffer), 1 - comm->rank);
    return WEFT_OK;
}

static side copy_side(const char *base, const weft_span *spans, size_t size, uint64_t *lists)
{
    side self = {(char *)base, lists, lists + size, lists + 2 * size};

    for (size_t peer = 0; peer < size; peer++) {
        self.counts[peer] = spans[peer].count;
        self.offsets[peer] = spans[peer].start;
        self.packed_offsets[peer] = self.total;
        self.total += spans[peer].count;
    }
    return self;
}

static char *block_of(const side *self, int peer)
{
    return weft_ccl_block(self->base, (weft_span){self->offsets[peer]});
}

static void add_blocks(weft_hccl_call *self, const weft_ccl_collective *c)
{
    for (int peer = 0; peer < self->size; peer++) {
        const weft_span out = c->sent[peer], in = c->received[peer];
        if (peer == self->rank)
            continue;
        add_item(self, HCCL_SEND, weft_ccl_block(c->src, out), out.count, peer);
        add_item(self, HCCL_RECV, weft_ccl_block(c->dst, in), in.count, peer);
    }
}

weft_status weft_hccl_copy_collective(const weft_ccl_collective *c, weft_hccl_call **call)
{
    const weft_call *given = c->call;
    const size_t size = (size_t)c->comm->size, per_side = 3 * size;
    const bool has_matrix = given->kind == WEFT_CALL_ALL_TO_ALL_VC && weft_hccl.HcclAlltoAllVC;
    const size_t cells = has_matrix ? given->table_count : 0;
    weft_hccl_reduction reduction = {BYTES};

    if (weft_shape_of(given)->reduces)
        WEFT_TRY(weft_hccl_find_reduction(given->op, given->dtype, c->comm->size, &reduction));
    WEFT_TRY(create(cells + 2 * per_side, 2 * size, call));

    weft_hccl_call *self = *call;
    self->kind = given->kind;
    self->rank = c->comm->rank;
    self->size = c->comm->size;
    self->root = given->root;
    self->reduction = reduction;
    self->width = weft_dtype_size(given->dtype);
    self->matrix = has_matrix ? self->lists : NULL;
    for (size_t i = 0; i < cells; i++)
        self->matrix[i] = (uint64_t)given->table[i] * self->width;
    self->src = copy_side(c->src, c->sent, size, self->lists + cells);
    self->dst = copy_side(c->dst, c->received, size, self->lists + cells + per_side);
    add_blocks(self, c);
    return WEFT_OK;
}

/* ---- Scratch memory */

static bool is_in_place(const weft_hccl_call *self)
{
    return block_of(&self->src, self->rank) == block_of(&self->dst, self->rank);
}

/* An all-to-all takes one buffer on each side, and needs its address even if it is empty. */
static size_t packing_bytes(const weft_hccl_call *self, const side *blocks)
{
    const bool is_packed =
        memcmp(blocks->offsets, blocks->packed_offsets, (size_t)self->size * sizeof(uint64_t)) == 0;
    return is_packed && blocks->total > 0 ? 0 : weft_round_up(blocks->total + 1, SCRATCH_ALIGNMENT);
}

size_t weft_hccl_scratch_bytes(const weft_hccl_call *self)
{
    size_t bytes = 0;

    switch (self->kind) {
    case WEFT_CALL_ALL_GATHER:
    case WEFT_CALL_REDUCE_SCATTER: /* no document allows these two in place */
        return is_in_place(self) ? self->src.counts[self->rank] : 0;
    case WEFT_CALL_REDUCE:
    case WEFT_CALL_REDUCE_SCATTER_V: /* HcclReduce needs an output off the root too */
        for (int root = 0; root < self->size; root++)
            bytes = root == self->rank ? bytes : weft_max(bytes, self->src.counts[root]);
        return bytes;
    case WEFT_CALL_ALL_TO_ALL_V:
    case WEFT_CALL_ALL_TO_ALL_VC:
        return packing_bytes(self, &self->src) + packing_bytes(self, &self->dst);
    default:
        return 0;
    }
}

/* ---- Issuing */

static weft_status copy(const weft_hccl_target *on, char *dst, const char *src, size_t bytes)
{
    return bytes > 0 && dst != src ? on->stream.ops->copy_async(on->stream, dst, src, bytes)
                                   : WEFT_OK;
}

static weft_status all_gather(const weft_hccl_call *self, const weft_hccl_target *on)
{
    const size_t bytes = self->src.counts[self->rank];
    char *src = on->scratch ? on->scratch : self->src.base;

    WEFT_TRY(copy(on, src, self->src.base, bytes));
    return ISSUE(on, HcclAllGather, src, self->dst.base, bytes, BYTES);
}

static weft_status reduce_scatter(const weft_hccl_call *self, const weft_hccl_target *on)
{
    const size_t bytes = self->dst.counts[self->rank];
    char *dst = on->scratch ? on->scratch : self->dst.base;

    WEFT_TRY(ISSUE(on, HcclReduceScatter, self->src.base, dst, bytes / self->width,
                   self->reduction.type, self->reduction.op));
    return copy(on, self->dst.base, dst, bytes);
}

/* HcclReduceScatterV would not do: it lacks types, and depends on how the ranks lie on hosts. */
static weft_status reduce_each_block(const weft_hccl_call *self, const weft_hccl_target *on)
{
    for (int root = 0; root < self->size; root++)
        if (self->src.counts[root] > 0)
            WEFT_TRY(ISSUE(on, HcclReduce, block_of(&self->src, root),
                           root == self->rank ? self->dst.base : on->scratch,
                           self->src.counts[root] / self->width, self->reduction.type,
                           self->reduction.op, (uint32_t)root));
    return WEFT_OK;
}

static weft_status all_to_all_v(const weft_hccl_call *self, const weft_hccl_target *on)
{
    const side *from = &self->src, *to = &self->dst;
    const size_t src_room = packing_bytes(self, from), dst_room = packing_bytes(self, to);
    char *src = src_room > 0 ? on->scratch : from->base;
    char *dst = dst_room > 0 ? on->scratch + src_room : to->base;

    for (int peer = 0; peer < self->size; peer++)
        WEFT_TRY(
            copy(on, src + from->packed_offsets[peer], block_of(from, peer), from->counts[peer]));
    WEFT_TRY(self->matrix ? ISSUE(on, HcclAlltoAllVC, src, self->matrix, BYTES, dst, BYTES)
                          : ISSUE(on, HcclAlltoAllV, src, from->counts, from->packed_offsets, BYTES,
                                  dst, to->counts, to->packed_offsets, BYTES));
    for (int peer = 0; peer < self->size; peer++)
        WEFT_TRY(copy(on, block_of(to, peer), dst + to->packed_offsets[peer], to->counts[peer]));
    return WEFT_OK;
}

/* The batch has one buffer for each peer and direction, and the peers' batches match it. */
static weft_status exchange_blocks(const weft_hccl_call *self, const weft_hccl_target *on)
{
    WEFT_TRY(copy(on, block_of(&self->dst, self->rank), block_of(&self->src, self->rank),
                  self->src.counts[self->rank]));
    return self->item_count > 0 ? ISSUE(on, HcclBatchSendRecv, self->items, self->item_count)
                                : WEFT_OK;
}

/* A batch of HCCL's must meet an equal batch, but a peer may answer weft's with single calls. */
static weft_status transfer_each(const weft_hccl_call *self, const weft_hccl_target *on)
{
    for (const HcclSendRecvItem *item = self->items; item < self->items + self->item_count; item++)
        WEFT_TRY(item->sendRecvType == HCCL_SEND
                     ? ISSUE(on, HcclSend, item->buf, item->count, BYTES, item->remoteRank)
                     : ISSUE(on, HcclRecv, item->buf, item->count, BYTES, item->remoteRank));
    return WEFT_OK;
}

weft_status weft_hccl_issue(const weft_hccl_call *self, const weft_hccl_target *on)
{
    const side *src = &self->src, *dst = &self->dst;

    switch (self->kind) {
    case WEFT_CALL_BATCH:
        return transfer_each(self, on);
    case WEFT_CALL_BROADCAST:
        return ISSUE(on, HcclBroadcast, dst->base, dst->total, BYTES, (uint32_t)self->root);
    case WEFT_CALL_ALL_REDUCE:
        return ISSUE(on, HcclAllReduce, src->base, dst->base, src->counts[0] / self->width,
                     self->reduction.type, self->reduction.op);
    case WEFT_CALL_ALL_GATHER:
        return all_gather(self, on);
    case WEFT_CALL_REDUCE_SCATTER:
        return reduce_scatter(self, on);
    case WEFT_CALL_REDUCE:
    case WEFT_CALL_REDUCE_SCATTER_V:
        return reduce_each_block(self, on);
    case WEFT_CALL_ALL_TO_ALL:
        return ISSUE(on, HcclAlltoAll, src->base, src->counts[0], BYTES, dst->base, dst->counts[0],
                     BYTES);
    case WEFT_CALL_ALL_TO_ALL_V:
    case WEFT_CALL_ALL_TO_ALL_VC:
        return all_to_all_v(self, on);
    default:
        return exchange_blocks(self, on);
    }
}
