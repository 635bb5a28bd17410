#include "support/cases.h"

#include "support/reference.h"

#include <weft/counters.h>

#include <stdlib.h>
#include <string.h>

enum { GUARD_BYTES = 64, TAIL = 3, POISON = 0xa5 };

static bool is_one_of(const test_case *self, unsigned kinds)
{
    return (kinds >> self->kind & 1) != 0;
}

#define KIND(name) (1U << CASE_##name)
#define EXCHANGES (KIND(ALL_TO_ALL) | KIND(ALL_TO_ALL_V) | KIND(ALL_TO_ALL_VC))
#define SCATTERS \
    (EXCHANGES | KIND(SCATTER) | KIND(SCATTER_V) | KIND(REDUCE_SCATTER) | KIND(REDUCE_SCATTER_V))
#define GATHERS (EXCHANGES | KIND(ALL_GATHER) | KIND(GATHER) | KIND(ALL_GATHER_V) | KIND(GATHER_V))
#define FROM_ROOT (KIND(BROADCAST) | KIND(SCATTER) | KIND(SCATTER_V))
#define TO_ROOT (KIND(REDUCE) | KIND(GATHER) | KIND(GATHER_V))
#define UNEVEN                                                                        \
    (KIND(ALL_GATHER_V) | KIND(GATHER_V) | KIND(SCATTER_V) | KIND(REDUCE_SCATTER_V) | \
     KIND(ALL_TO_ALL_V) | KIND(ALL_TO_ALL_VC))
#define REDUCES (KIND(ALL_REDUCE) | KIND(REDUCE) | KIND(REDUCE_SCATTER) | KIND(REDUCE_SCATTER_V))

test_case case_random(weft_group *group, uint64_t *state, size_t most_count)
{
    test_case self = {.group = group};

    self.kind = test_random(state, CASE_KINDS);
    do {
        self.dtype = WEFT_BYTES + test_random(state, WEFT_FLOAT64);
        self.op = test_random(state, WEFT_BIT_XOR + 1);
    } while (is_one_of(&self, REDUCES) && !reference_allows(self.dtype, self.op));
    self.count = test_random(state, (most_count >> test_random(state, 12)) + 1);
    self.seed = test_random(state, UINT64_MAX);
    self.in_place = test_random(state, 2) == 1;
    return self;
}

size_t case_bytes(size_t count, weft_dtype dtype, int ranks)
{
    return 2 * (count * (size_t)ranks + TAIL) * weft_dtype_size(dtype) + 3 * (size_t)GUARD_BYTES;
}

static size_t count_between(const test_case *self, int from, int to)
{
    if (is_one_of(self, FROM_ROOT) && from != self->root)
        return 0;
    if (is_one_of(self, TO_ROOT) && to != self->root)
        return 0;
    if (!is_one_of(self, UNEVEN))
        return self->count;

    const int row = is_one_of(self, GATHERS) ? from : 0,
              column = is_one_of(self, SCATTERS) ? to : 0;
    const uint64_t random =
        weft_hash(self->seed, (uint64_t)row * TEST_MAX_RANKS + (uint64_t)column);
    return random % 4 == 0 ? 0 : random % 4 == 1 ? self->count : random / 4 % (self->count + 1);
}

/* Where the block for `to` starts in the src of `from`; for `size`, where the last one ends. */
static size_t src_start(const test_case *self, int from, int to)
{
    size_t start = 0;
    for (int peer = 0; peer < to && is_one_of(self, SCATTERS); peer++)
        start += (size_t)self->matrix[from][peer];
    return start;
}

static size_t dst_start(const test_case *self, int from)
{
    size_t start = 0;
    for (int peer = 0; peer < from && is_one_of(self, GATHERS); peer++)
        start += (size_t)self->matrix[peer][self->rank];
    return start;
}

static uint64_t input(const test_case *self, int rank, size_t index)
{
    const uint64_t random = weft_hash(self->seed + (uint64_t)rank, index);
    const int small = (int)(random % 4) + 1;

    /* On up to 5 ranks even bfloat16 holds every product of these, and no sum of them wraps. */
    if (self->any_order && is_one_of(self, REDUCES) && self->dtype >= WEFT_FLOAT16)
        return reference_encode(self->dtype, random >> 63 ? -small : small);
    if (self->any_order && is_one_of(self, REDUCES) && self->op == WEFT_AVG)
        return (uint64_t)small;
    return reference_element(self->dtype, random);
}

void case_prepare(test_case *self)
{
    const size_t width = weft_dtype_size(self->dtype), tail = is_one_of(self, UNEVEN) ? TAIL : 0;
    const int rank = self->rank = weft_group_rank(self->group),
              size = self->size = weft_group_size(self->group);
    size_t sent = 0, received = 0;

    self->root = (int)(self->seed % (uint64_t)size);
    for (int from = 0; from < size; from++)
        for (int to = 0; to < size; to++)
            self->matrix[from][to] = (int64_t)count_between(self, from, to);
    for (int peer = 0; peer < size; peer++) {
        self->hosts[peer] = weft_group_host(self->group, peer);
        sent = weft_max(sent, src_start(self, rank, peer) + (size_t)self->matrix[rank][peer]);
        received = weft_max(received, dst_start(self, peer) + (size_t)self->matrix[peer][rank]);
    }

    self->bytes = (sent + received + 2 * tail) * width + 3 * (size_t)GUARD_BYTES;
    self->memory = self->arena ? self->arena : test_alloc(self->bytes);
    memset(self->memory, POISON, self->bytes);
    char *src = self->memory + GUARD_BYTES, *dst = src + (sent + tail) * width + GUARD_BYTES;
    if (self->kind == CASE_BROADCAST ||
        (self->in_place && !is_one_of(self, EXCHANGES) && received > 0)) {
        if (!is_one_of(self, SCATTERS))
            src = dst + dst_start(self, rank) * width;
        else if (sent > 0)
            dst = src + src_start(self, rank, rank) * width;
    }
    self->src = (weft_buffer){src, sent + tail, self->dtype, self->stream};
    self->dst = (weft_buffer){dst, received + tail, self->dtype, self->stream};
    for (size_t i = 0; i < sent; i++)
        reference_store(self->dtype, src, i, input(self, rank, i));
    self->before = memcpy(test_alloc(self->bytes), self->memory, self->bytes);
}

/* Away from the root, the `rooted` kinds must ignore the buffer, so they get nothing or garbage. */
static weft_buffer only_at_root(const test_case *self, unsigned rooted, weft_buffer buffer)
{
    const weft_buffer garbage = {(void *)1, SIZE_MAX, 99, (weft_stream *)1};

    if (!is_one_of(self, rooted) || self->rank == self->root)
        return buffer;
    return (weft_buffer[]){
        buffer, {0}, garbage}[weft_hash(self->seed, (uint64_t)self->rank) / 3 % 3];
}

static weft_status start_uneven(const test_case *self, weft_buffer src, weft_buffer dst,
                                weft_work **work)
{
    const size_t size = (size_t)self->size;
    const int own = is_one_of(self, FROM_ROOT | TO_ROOT) ? self->root : self->rank;
    int64_t row[TEST_MAX_RANKS], column[TEST_MAX_RANKS], matrix[TEST_MAX_RANKS * TEST_MAX_RANKS];

    /* On the stack, so that a queued call which did not copy them would read garbage. */
    for (size_t i = 0; i < size; i++) {
        row[i] = self->matrix[own][i];
        column[i] = self->matrix[i][own];
        memcpy(matrix + i * size, self->matrix[i], size * sizeof *matrix);
    }
    if (self->kind == CASE_ALL_GATHER_V)
        return weft_all_gather_v(self->group, src, dst, column, size, work);
    if (self->kind == CASE_GATHER_V)
        return weft_gather_v(self->group, src, dst, column, size, self->root, work);
    if (self->kind == CASE_SCATTER_V)
        return weft_scatter_v(self->group, src, dst, row, size, self->root, work);
    if (self->kind == CASE_REDUCE_SCATTER_V)
        return weft_reduce_scatter_v(self->group, src, dst, row, size, self->op, work);
    if (self->kind == CASE_ALL_TO_ALL_V)
        return weft_all_to_all_v(self->group, src, dst, row, column, size, work);
    return weft_all_to_all_vc(self->group, src, dst, matrix, size * size, work);
}

static weft_status start_listed(const test_case *self, weft_work **work)
{
    const size_t size = (size_t)self->size;
    weft_buffer blocks[TEST_MAX_RANKS];

    for (size_t i = 0; i < size; i++) {
        blocks[i] = is_one_of(self, SCATTERS) ? self->src : self->dst;
        blocks[i].count /= size;
        blocks[i].data =
            (char *)blocks[i].data + i * blocks[i].count * weft_dtype_size(self->dtype);
    }
    if (self->kind == CASE_ALL_GATHER)
        return weft_all_gather_list(self->group, self->src, blocks, size, work);
    if (self->kind == CASE_GATHER)
        return weft_gather_list(self->group, self->src, blocks, size, self->root, work);
    if (self->kind == CASE_SCATTER)
        return weft_scatter_list(self->group, blocks, size, self->dst, self->root, work);
    return weft_reduce_scatter_list(self->group, blocks, size, self->dst, self->op, work);
}

static weft_status start_with_two_lists(const test_case *self, weft_work **work)
{
    const size_t width = weft_dtype_size(self->dtype);
    weft_buffer src[TEST_MAX_RANKS], dst[TEST_MAX_RANKS];

    for (int peer = 0; peer < self->size; peer++) {
        src[peer] = self->src;
        src[peer].data = (char *)self->src.data + src_start(self, self->rank, peer) * width;
        src[peer].count = (size_t)self->matrix[self->rank][peer];
        dst[peer] = self->dst;
        dst[peer].data = (char *)self->dst.data + dst_start(self, peer) * width;
        dst[peer].count = (size_t)self->matrix[peer][self->rank];
    }
    return weft_all_to_all_list(self->group, src, dst, (size_t)self->size, work);
}

weft_status case_start(test_case *self, weft_work **work)
{
    const bool lists = weft_hash(self->seed, (uint64_t)self->rank) % 3 == 0;
    const weft_buffer src = only_at_root(self, FROM_ROOT, self->src),
                      dst = only_at_root(self, TO_ROOT, self->dst);

    if (lists &&
        is_one_of(self, KIND(ALL_GATHER) | KIND(GATHER) | KIND(SCATTER) | KIND(REDUCE_SCATTER)))
        return start_listed(self, work);
    if (lists && self->kind == CASE_ALL_TO_ALL_V)
        return start_with_two_lists(self, work);
    switch (self->kind) {
    case CASE_BROADCAST:
        return weft_broadcast(self->group, self->dst, self->root, work);
    case CASE_ALL_REDUCE:
        return weft_all_reduce(self->group, src, dst, self->op, work);
    case CASE_REDUCE:
        return weft_reduce(self->group, src, dst, self->op, self->root, work);
    case CASE_ALL_GATHER:
        return weft_all_gather(self->group, src, dst, work);
    case CASE_GATHER:
        return weft_gather(self->group, src, dst, self->root, work);
    case CASE_SCATTER:
        return weft_scatter(self->group, src, dst, self->root, work);
    case CASE_REDUCE_SCATTER:
        return weft_reduce_scatter(self->group, src, dst, self->op, work);
    case CASE_ALL_TO_ALL:
        return weft_all_to_all(self->group, src, dst, work);
    default:
        return start_uneven(self, src, dst, work);
    }
}

static void expect_reduction(const test_case *self, char *dst)
{
    const size_t start = src_start(self, 0, self->rank);
    uint64_t inputs[TEST_MAX_RANKS];

    for (size_t i = 0; i < (size_t)self->matrix[0][self->rank]; i++) {
        for (int from = 0; from < self->size; from++)
            inputs[from] = input(self, from, start + i);
        reference_store(self->dtype, dst, i,
                        reference_reduce_by_host(self->dtype, self->op, inputs, self->hosts,
                                                 (size_t)self->size));
    }
}

static void expect_blocks(const test_case *self, char *dst)
{
    for (int from = 0; from < self->size; from++) {
        const size_t there = src_start(self, from, self->rank), here = dst_start(self, from);
        for (size_t i = 0; i < (size_t)self->matrix[from][self->rank]; i++)
            reference_store(self->dtype, dst, here + i, input(self, from, there + i));
    }
}

void case_verify(test_case *self)
{
    char *dst = self->before + ((char *)self->dst.data - self->memory);

    if (is_one_of(self, REDUCES))
        expect_reduction(self, dst);
    else
        expect_blocks(self, dst);
    if (memcmp(self->memory, self->before, self->bytes) != 0)
        test_fail(__FILE__, __LINE__, "wrong bytes: kind %d, %zu of %s, %s, in place %d, arena %d",
                  (int)self->kind, self->count, weft_dtype_name(self->dtype),
                  weft_op_name(self->op), self->in_place, self->arena != NULL);
    case_free(self);
}

void case_free(test_case *self)
{
    if (!self->arena)
        free(self->memory);
    free(self->before);
}

static void check_counters(const test_case *self, weft_counters expected)
{
    const size_t width = weft_dtype_size(self->dtype);
    weft_counters now = {.size = sizeof now};

    for (int peer = 0; peer < self->size; peer++) {
        if (peer == self->rank)
            continue;
        expected.bytes_sent += (size_t)self->matrix[self->rank][peer] * width;
        expected.bytes_received += (size_t)self->matrix[peer][self->rank] * width;
    }
    CHECK_OK(weft_group_counters(self->group, &now));
    CHECK_EQ(now.collectives, expected.collectives + 1);
    CHECK_EQ(now.bytes_sent, expected.bytes_sent);
    CHECK_EQ(now.bytes_received, expected.bytes_received);
}

void case_run(test_case self, bool asynchronous)
{
    weft_counters before = {.size = sizeof before};
    weft_work *work = NULL;

    case_prepare(&self);
    CHECK_OK(weft_group_counters(self.group, &before));
    CHECK_OK(case_start(&self, asynchronous ? &work : NULL));
    if (asynchronous)
        test_complete(work);
    check_counters(&self, before);
    case_verify(&self);
}
