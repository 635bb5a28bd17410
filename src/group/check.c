#include "group/check.h"

#include "base/dtype.h"
#include "group/overlap.h"

#include <inttypes.h>

/* The sum is in bytes, because a rank may have no buffer that bounds the other ranks' counts. */
static weft_status check_counts(const weft_call *call, const int64_t *counts, const char *name,
                                int size)
{
    const size_t count = call->table_count, width = weft_dtype_size(call->dtype);
    int64_t sum = 0, bytes;

    if (count != (size_t)size)
        return weft_fail(WEFT_ERR_INVALID, "%s has %zu entries, but the group has %d ranks", name,
                         count, size);
    if (!counts)
        return weft_fail(WEFT_ERR_INVALID, "%s is NULL", name);
    for (size_t i = 0; i < count; i++) {
        if (counts[i] < 0)
            return weft_fail(WEFT_ERR_INVALID, "%s[%zu] is %" PRId64 ", but must not be negative",
                             name, i, counts[i]);
        if (__builtin_mul_overflow(counts[i], width, &bytes) ||
            __builtin_add_overflow(sum, bytes, &sum))
            return weft_fail(WEFT_ERR_INVALID,
                             "%s[%zu] is %" PRId64 ", with which the sum overflows", name, i,
                             counts[i]);
    }
    return WEFT_OK;
}

static weft_status check_matrix(const int64_t *matrix, size_t count, int ranks)
{
    const size_t size = (size_t)ranks;

    if (count != size * size)
        return weft_fail(WEFT_ERR_INVALID, "the matrix has %zu entries, but %zu ranks need %zu",
                         count, size, size * size);
    if (!matrix)
        return weft_fail(WEFT_ERR_INVALID, "the matrix is NULL");
    for (size_t i = 0; i < count; i++)
        if (matrix[i] < 0)
            return weft_fail(WEFT_ERR_INVALID,
                             "count[%zu][%zu] is %" PRId64 ", but must not be negative", i / size,
                             i % size, matrix[i]);
    for (size_t i = 0; i < size; i++) {
        int64_t row = 0, column = 0;
        for (size_t j = 0; j < size; j++) {
            if (__builtin_add_overflow(row, matrix[i * size + j], &row))
                return weft_fail(WEFT_ERR_INVALID,
                                 "count[%zu][%zu] is %" PRId64
                                 ", with which the row's sum overflows",
                                 i, j, matrix[i * size + j]);
            if (__builtin_add_overflow(column, matrix[j * size + i], &column))
                return weft_fail(WEFT_ERR_INVALID,
                                 "count[%zu][%zu] is %" PRId64
                                 ", with which the column's sum overflows",
                                 j, i, matrix[j * size + i]);
        }
    }
    return WEFT_OK;
}

static weft_status check_tables(const weft_call *call, int size)
{
    if (call->kind == WEFT_CALL_ALL_TO_ALL_VC)
        return check_matrix(call->table, call->table_count, size);
    if (call->kind != WEFT_CALL_ALL_TO_ALL_V)
        return check_counts(call, call->table, "counts", size);
    WEFT_TRY(check_counts(call, call->table, "send_counts", size));
    return check_counts(call, call->recv_counts, "recv_counts", size);
}

/* Elements of src that belong to the ranks before `end`, and of dst. */
static size_t sent_before(const weft_group *group, const weft_call *call, int end)
{
    size_t sum = 0;
    for (int peer = 0; peer < end; peer++)
        sum += weft_call_sends(call, group->rank, peer, group->size);
    return sum;
}

static size_t received_before(const weft_group *group, const weft_call *call, int end)
{
    size_t sum = 0;
    for (int peer = 0; peer < end; peer++)
        sum += weft_call_receives(call, group->rank, peer, group->size);
    return sum;
}

static weft_status check_uneven(const weft_group *group, const weft_call *call, weft_buffer src,
                                weft_buffer dst)
{
    const weft_call_shape *shape = weft_shape_of(call);
    const int rank = group->rank, size = group->size;

    WEFT_TRY(check_tables(call, size));
    /* A lone block goes to or comes from the root, which is rank 0 in a call that has none. */
    const size_t sent = shape->scatters ? sent_before(group, call, size)
                                        : weft_call_sends(call, rank, call->root, size);
    const size_t received = shape->gathers ? received_before(group, call, size)
                                           : weft_call_receives(call, rank, call->root, size);
    if (src.count < sent)
        return weft_fail(WEFT_ERR_INVALID,
                         "src has %zu elements, but the counts make rank %d send %zu", src.count,
                         rank, sent);
    if (dst.count < received)
        return weft_fail(WEFT_ERR_INVALID,
                         "dst has %zu elements, but the counts make rank %d receive %zu", dst.count,
                         rank, received);
    return WEFT_OK;
}

static weft_status check_even(const weft_group *group, weft_call *call, const weft_buffer *src,
                              const weft_buffer *dst)
{
    const weft_call_shape *shape = weft_shape_of(call);
    const size_t size = (size_t)group->size;
    size_t needed;

    if (!src) {
        call->count = dst ? dst->count : 0;
        return WEFT_OK;
    }
    if (shape->scatters && src->count % size != 0)
        return weft_fail(WEFT_ERR_INVALID,
                         "src has %zu elements, which do not divide among %zu ranks", src->count,
                         size);
    call->count = shape->scatters ? src->count / size : src->count;
    if (__builtin_mul_overflow(call->count, shape->gathers ? size : 1, &needed))
        needed = SIZE_MAX;
    if (dst && dst->count != needed)
        return weft_fail(WEFT_ERR_INVALID,
                         "dst has %zu elements, but a src of %zu on %zu ranks needs %zu",
                         dst->count, src->count, size, needed);
    return WEFT_OK;
}

static bool overlap(weft_buffer a, weft_buffer b)
{
    const size_t width = weft_dtype_size(a.dtype);
    const uintptr_t from = (uintptr_t)a.data, to = (uintptr_t)b.data;
    return a.count > 0 && b.count > 0 && from + a.count * width > to && to + b.count * width > from;
}

static weft_status check_overlap(const weft_group *group, const weft_call *call, weft_buffer src,
                                 weft_buffer dst)
{
    const weft_call_shape *shape = weft_shape_of(call);
    const size_t width = weft_dtype_size(call->dtype);
    const uintptr_t from = (uintptr_t)src.data, to = (uintptr_t)dst.data;

    if (!overlap(src, dst))
        return WEFT_OK;

    const size_t own_in_src = shape->scatters ? sent_before(group, call, group->rank) : 0;
    const size_t own_in_dst = shape->gathers ? received_before(group, call, group->rank) : 0;
    const bool has_in_place = !(shape->scatters && shape->gathers);
    if (has_in_place && from + own_in_src * width == to + own_in_dst * width)
        return WEFT_OK;
    return weft_fail(WEFT_ERR_INVALID,
                     "src (%zu bytes at %p) and dst (%zu bytes at %p) overlap, but %s",
                     src.count * width, src.data, dst.count * width, dst.data,
                     !has_in_place     ? "the call cannot work in place"
                     : shape->scatters ? "in place dst must be this rank's block of src"
                     : shape->gathers  ? "in place src must be this rank's block of dst"
                                       : "in place they must be the same");
}

weft_status weft_check_call(const weft_group *group, weft_call *call, weft_buffer src,
                            weft_buffer dst, weft_stream_deps *deps)
{
    const weft_call_shape *shape = weft_shape_of(call);
    const bool sends = weft_participants_include(shape->senders, call, group->rank);
    const bool receives = weft_participants_include(shape->receivers, call, group->rank);
    const bool one_buffer = call->kind == WEFT_CALL_BROADCAST;

    weft_stream_deps_init(deps);
    if (call->root < 0 || call->root >= group->size)
        return weft_fail(WEFT_ERR_INVALID, "root is %d, but must be from 0 to %d", call->root,
                         group->size - 1);
    if (sends) {
        WEFT_TRY(weft_check_buffer(src, one_buffer ? "data" : "src"));
        WEFT_TRY(weft_stream_deps_add(deps, src));
        call->src = src.data;
        call->dtype = src.dtype;
    }
    if (receives) {
        WEFT_TRY(weft_check_buffer(dst, one_buffer ? "data" : "dst"));
        WEFT_TRY(weft_stream_deps_add(deps, dst));
        call->dst = dst.data;
        call->dtype = dst.dtype;
    }
    if (sends && receives && src.dtype != dst.dtype)
        return weft_fail(WEFT_ERR_INVALID, "src is %s and dst is %s, but their types must match",
                         weft_dtype_name(src.dtype), weft_dtype_name(dst.dtype));
    if (shape->reduces)
        WEFT_TRY(weft_check_op(call->op, call->dtype));
    WEFT_TRY(shape->uneven ? check_uneven(group, call, src, dst)
                           : check_even(group, call, sends ? &src : NULL, receives ? &dst : NULL));
    return sends && receives ? check_overlap(group, call, src, dst) : WEFT_OK;
}

static weft_status check_block(const weft_group *group, weft_buffer single,
                               const weft_buffer *blocks, int index, bool may_overlap)
{
    const weft_buffer block = blocks[index];

    WEFT_TRY(weft_check_buffer(block, "it"));
    if (block.count != single.count || block.dtype != single.dtype)
        return weft_fail(WEFT_ERR_INVALID, "it has %zu elements of %s, but must have %zu of %s",
                         block.count, weft_dtype_name(block.dtype), single.count,
                         weft_dtype_name(single.dtype));
    if (overlap(block, single) && (index != group->rank || block.data != single.data))
        return weft_fail(WEFT_ERR_INVALID,
                         "it overlaps the other buffer, which only this rank's block may be");
    for (int earlier = 0; may_overlap && earlier < index; earlier++)
        if (overlap(block, blocks[earlier]))
            return weft_fail(WEFT_ERR_INVALID, "it overlaps block %d, but both are written",
                             earlier);
    return WEFT_OK;
}

static weft_status check_length(const weft_group *group, const weft_buffer *blocks, size_t count)
{
    if (blocks && count == (size_t)group->size)
        return WEFT_OK;
    return weft_fail(WEFT_ERR_INVALID, "the list has %zu blocks, but the group has %d ranks",
                     blocks ? count : 0, group->size);
}

/* Of the blocks that are not empty, unless all are. */
static char *lowest_address(const weft_buffer *blocks, size_t count)
{
    const weft_buffer *lowest = blocks;

    for (const weft_buffer *each = blocks; each < blocks + count; each++)
        if (each->count > 0 &&
            (lowest->count == 0 || (uintptr_t)each->data < (uintptr_t)lowest->data))
            lowest = each;
    return lowest->data;
}

weft_status weft_check_list_call(const weft_group *group, weft_call *call, weft_buffer single,
                                 const weft_buffer *blocks, size_t count, weft_stream_deps *deps)
{
    const weft_call_shape *shape = weft_shape_of(call);

    if (!weft_participants_include(shape->scatters ? shape->senders : shape->receivers, call,
                                   group->rank))
        return weft_check_call(group, call, single, single, deps);
    WEFT_TRY(check_length(group, blocks, count));
    weft_stream_deps_init(deps);
    WEFT_TRY(weft_check_buffer(single, shape->scatters ? "dst" : "src"));
    WEFT_TRY(weft_stream_deps_add(deps, single));

    const bool may_overlap =
        shape->gathers && (count <= WEFT_FEW_RANKS || !weft_blocks_are_apart(blocks, NULL, count));
    for (int i = 0; i < group->size; i++) {
        const weft_status status = check_block(group, single, blocks, i, may_overlap);
        if (status != WEFT_OK)
            return weft_fail(status, "block %d: %s", i, weft_last_error());
        WEFT_TRY(weft_stream_deps_add(deps, blocks[i]));
    }
    char *lowest = lowest_address(blocks, count);
    call->src = shape->scatters ? lowest : single.data;
    call->dst = shape->scatters ? single.data : lowest;
    call->blocks = blocks;
    call->count = single.count;
    call->dtype = single.dtype;
    return shape->reduces ? weft_check_op(call->op, call->dtype) : WEFT_OK;
}

static weft_status check_side(const weft_group *group, const weft_call *call,
                              const weft_buffer *blocks, int64_t *counts, weft_stream_deps *deps)
{
    for (int i = 0; i < group->size; i++) {
        const weft_status status = weft_check_buffer(blocks[i], "it");
        if (status != WEFT_OK)
            return weft_fail(status, "block %d: %s", i, weft_last_error());
        if (blocks[i].dtype != call->dtype)
            return weft_fail(WEFT_ERR_INVALID, "block %d is %s, but src's first block is %s", i,
                             weft_dtype_name(blocks[i].dtype), weft_dtype_name(call->dtype));
        WEFT_TRY(weft_stream_deps_add(deps, blocks[i]));
        counts[i] = (int64_t)blocks[i].count;
    }
    return WEFT_OK;
}

weft_status weft_check_lists_call(const weft_group *group, weft_call *call, const weft_buffer *src,
                                  const weft_buffer *dst, size_t count, int64_t *counts,
                                  weft_stream_deps *deps)
{
    weft_stream_deps_init(deps);
    WEFT_TRY(weft_in("src", check_length(group, src, count)));
    WEFT_TRY(weft_in("dst", check_length(group, dst, count)));
    call->dtype = src->dtype;
    WEFT_TRY(weft_in("src", check_side(group, call, src, counts, deps)));
    WEFT_TRY(weft_in("dst", check_side(group, call, dst, counts + count, deps)));
    const bool are_apart = count > WEFT_FEW_RANKS && weft_blocks_are_apart(dst, src, count);
    for (size_t i = 0; !are_apart && i < count; i++)
        for (size_t other = 0; other < count; other++)
            if (overlap(dst[i], src[other]) || (other < i && overlap(dst[i], dst[other])))
                return weft_fail(WEFT_ERR_INVALID,
                                 "dst's block %zu overlaps another block, but is written", i);
    call->src = lowest_address(src, count);
    call->dst = lowest_address(dst, count);
    call->blocks = src;
    call->recv_blocks = dst;
    call->table = counts;
    call->recv_counts = counts + count;
    call->table_count = count;
    return check_tables(call, group->size);
}
