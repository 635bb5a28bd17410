#include "group/check.h"

#include "base/dtype.h"

#include <stdlib.h>

static weft_status check_op(const weft_group *group, const weft_p2p_op *op, weft_stream_deps *deps)
{
    if (op->kind != WEFT_SEND && op->kind != WEFT_RECV)
        return weft_fail(WEFT_ERR_INVALID, "kind is %d, but must be WEFT_SEND or WEFT_RECV",
                         (int)op->kind);
    if (op->peer == WEFT_ANY_RANK && op->kind == WEFT_SEND)
        return weft_fail(WEFT_ERR_INVALID, "peer is WEFT_ANY_RANK, but a send needs one rank");
    if (op->peer != WEFT_ANY_RANK && (op->peer < 0 || op->peer >= group->size))
        return weft_fail(WEFT_ERR_INVALID, "peer is %d, but must be from 0 to %d", op->peer,
                         group->size - 1);
    WEFT_TRY(weft_check_buffer(op->buffer, "the buffer"));
    return weft_stream_deps_add(deps, op->buffer);
}

typedef struct extent {
    uintptr_t start, end;
    size_t index;
} extent;

static int by_start(const void *a, const void *b)
{
    const uintptr_t left = ((const extent *)a)->start, right = ((const extent *)b)->start;
    return (left > right) - (left < right);
}

/* qsort would take a tenth of the time of a small exchange. */
static void sort(extent *extents, size_t count)
{
    if (count != 2) {
        qsort(extents, count, sizeof *extents, by_start);
    } else if (extents[0].start > extents[1].start) {
        const extent first = extents[1];
        extents[1] = extents[0];
        extents[0] = first;
    }
}

static bool returns_to_itself(const weft_p2p_op *ops, const extent *a, const extent *b, int rank)
{
    const weft_p2p_op *one = &ops[a->index], *other = &ops[b->index];
    return a->start == b->start && a->end == b->end && one->kind != other->kind &&
           one->peer == rank && other->peer == rank && one->tag == other->tag;
}

/* Sorted by start, a buffer overlaps some earlier buffer only if it overlaps the furthest one. */
static weft_status find_overlap(const weft_p2p_op *ops, extent *extents, size_t count, int rank)
{
    const extent *furthest[2] = {NULL, NULL}; /* by kind */

    sort(extents, count);
    for (const extent *each = extents; each < extents + count; each++) {
        const weft_p2p_kind kind = ops[each->index].kind;
        if (each->start == each->end)
            continue;
        for (int earlier = kind == WEFT_SEND ? WEFT_RECV : WEFT_SEND; earlier <= WEFT_RECV;
             earlier++) {
            const extent *other = furthest[earlier];
            if (other && other->end > each->start && !returns_to_itself(ops, each, other, rank))
                return weft_fail(
                    WEFT_ERR_INVALID,
                    "the buffers of ops[%zu] and ops[%zu] overlap, but a receive needs its own",
                    weft_min(other->index, each->index), weft_max(other->index, each->index));
        }
        const extent *same = furthest[kind];
        if (!same || each->end > same->end)
            furthest[kind] = each;
    }
    return WEFT_OK;
}

static weft_status check_overlap(const weft_p2p_op *ops, size_t count, int rank)
{
    extent few[WEFT_SHORT_BATCH];
    extent *extents =
        count <= WEFT_SHORT_BATCH ? few : weft_calloc(count * sizeof *extents, "checking a batch");

    if (!extents)
        return WEFT_ERR_RESOURCE;
    for (size_t i = 0; i < count; i++) {
        const weft_buffer *buffer = &ops[i].buffer;
        const uintptr_t start = (uintptr_t)buffer->data;
        extents[i] = (extent){start, start + weft_buffer_bytes(*buffer), i};
    }
    const weft_status status = find_overlap(ops, extents, count, rank);
    if (extents != few)
        free(extents);
    return status;
}

weft_status weft_check_ops(const weft_group *group, const weft_p2p_op *ops, size_t count,
                           weft_stream_deps *deps)
{
    weft_stream_deps_init(deps);
    if (count > WEFT_MAX_TRANSFERS)
        return weft_fail(WEFT_ERR_RESOURCE, "count is %zu, but the limit is %d", count,
                         WEFT_MAX_TRANSFERS);
    if (!ops && count > 0)
        return weft_fail(WEFT_ERR_INVALID, "count is %zu, but ops is NULL", count);
    for (size_t i = 0; i < count; i++) {
        const weft_status status = check_op(group, &ops[i], deps);
        if (status != WEFT_OK)
            return count > 1 ? weft_fail(status, "ops[%zu]: %s", i, weft_last_error()) : status;
    }
    return count > 1 ? check_overlap(ops, count, group->rank) : WEFT_OK;
}
