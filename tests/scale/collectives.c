#include "scale/collectives.h"

#include "support/harness.h"

#include <stdlib.h>

enum { ALL = -1, POISON = -7 };

/* Whether a block's size and values depend on its sender, and on its receiver. */
typedef struct flow {
    bool gathers, scatters, reduces, is_uneven;
    int sender, receiver; /* or ALL */
} flow;

typedef struct exchange {
    weft_group *group;
    int rank, size;
    flow flow;
    size_t count;
    weft_buffer src, dst;
    int64_t *sent, *received; /* counts, by peer */
} exchange;

static int64_t count_of(const exchange *self, int from, int to)
{
    const int mixed = (self->flow.gathers ? 3 * from : 0) + (self->flow.scatters ? to : 0);
    return (int64_t)(self->flow.is_uneven ? self->count * (size_t)(mixed % 5) / 4 : self->count);
}

/* Linear in `from`, so that a sum over thousands of ranks has a closed form. */
static int64_t value_of(const exchange *self, int64_t from, int to, int64_t index)
{
    return from * (1000003 + index) + (self->flow.scatters ? 7919 * to : 0) + index * index;
}

static int64_t sum_of(const exchange *self, int64_t index)
{
    const int64_t n = self->size;
    return n * (value_of(self, 0, self->rank, index) + value_of(self, n - 1, self->rank, index)) /
           2;
}

static weft_buffer allocate(size_t count)
{
    int64_t *data = test_alloc(count * sizeof *data);

    for (size_t i = 0; i < count; i++)
        data[i] = POISON;
    return (weft_buffer){data, count, WEFT_INT64, NULL};
}

static exchange prepare(weft_group *group, flow shape, size_t count)
{
    exchange self = {group, weft_group_rank(group), weft_group_size(group), shape, count};
    size_t src_count = 0, dst_count = 0;

    self.sent = test_alloc(2 * (size_t)self.size * sizeof *self.sent);
    self.received = self.sent + self.size;
    for (int peer = 0; peer < self.size; peer++) {
        self.sent[peer] = count_of(&self, self.rank, peer);
        self.received[peer] = count_of(&self, peer, self.rank);
        src_count += shape.scatters || peer == 0 ? (size_t)self.sent[peer] : 0;
        dst_count += shape.gathers || peer == 0 ? (size_t)self.received[peer] : 0;
    }
    self.src = allocate(src_count);
    self.dst = allocate(dst_count);
    int64_t *next = self.src.data;
    for (int to = 0; to < (shape.scatters ? self.size : 1); to++)
        for (int64_t i = 0; i < self.sent[to]; i++)
            *next++ = value_of(&self, self.rank, to, i);
    return self;
}

static void verify(exchange *self, weft_status status)
{
    const flow *shape = &self->flow;
    const bool receives = shape->receiver == ALL || shape->receiver == self->rank;
    const int64_t *next = self->dst.data;

    CHECK_OK(status);
    for (int block = 0; block < (shape->gathers ? self->size : 1); block++) {
        const int from = shape->gathers ? block : shape->sender;
        for (int64_t i = 0; i < self->received[block]; i++) {
            const int64_t wanted =
                shape->reduces ? sum_of(self, i) : value_of(self, from, self->rank, i);
            CHECK_EQ(*next++, receives ? wanted : POISON);
        }
    }
    free(self->src.data);
    free(self->dst.data);
    free(self->sent);
}

void check_all_reduce(weft_group *group, size_t count)
{
    exchange e = prepare(group, (flow){.reduces = true, .sender = ALL, .receiver = ALL}, count);
    verify(&e, weft_all_reduce(group, e.src, e.dst, WEFT_SUM, NULL));
}

void check_broadcast(weft_group *group, size_t count)
{
    const int root = weft_group_size(group) - 3;
    exchange e = prepare(group, (flow){.sender = root, .receiver = ALL}, count);

    if (e.rank == root)
        memcpy(e.dst.data, e.src.data, count * sizeof(int64_t));
    verify(&e, weft_broadcast(group, e.dst, root, NULL));
}

static void check_even(weft_group *group, size_t count, int root)
{
    exchange e = prepare(group, (flow){.reduces = true, .sender = ALL, .receiver = root}, count);
    verify(&e, weft_reduce(group, e.src, e.dst, WEFT_SUM, root, NULL));
    e = prepare(group, (flow){.gathers = true, .sender = ALL, .receiver = ALL}, count);
    verify(&e, weft_all_gather(group, e.src, e.dst, NULL));
    e = prepare(group, (flow){.gathers = true, .sender = ALL, .receiver = root}, count);
    verify(&e, weft_gather(group, e.src, e.dst, root, NULL));
    e = prepare(group, (flow){.scatters = true, .sender = root, .receiver = ALL}, count);
    verify(&e, weft_scatter(group, e.src, e.dst, root, NULL));
    e = prepare(group, (flow){false, true, true, false, ALL, ALL}, count);
    verify(&e, weft_reduce_scatter(group, e.src, e.dst, WEFT_SUM, NULL));
    e = prepare(group, (flow){true, true, false, false, ALL, ALL}, count);
    verify(&e, weft_all_to_all(group, e.src, e.dst, NULL));
}

static void check_uneven(weft_group *group, size_t count, int root)
{
    const size_t n = (size_t)weft_group_size(group);
    int64_t *matrix = test_alloc(n * n * sizeof *matrix);

    exchange e = prepare(group, (flow){true, false, false, true, ALL, ALL}, count);
    verify(&e, weft_all_gather_v(group, e.src, e.dst, e.received, n, NULL));
    e = prepare(group, (flow){true, false, false, true, ALL, root}, count);
    verify(&e, weft_gather_v(group, e.src, e.dst, e.received, n, root, NULL));
    e = prepare(group, (flow){false, true, false, true, root, ALL}, count);
    verify(&e, weft_scatter_v(group, e.src, e.dst, e.sent, n, root, NULL));
    e = prepare(group, (flow){false, true, true, true, ALL, ALL}, count);
    verify(&e, weft_reduce_scatter_v(group, e.src, e.dst, e.sent, n, WEFT_SUM, NULL));
    e = prepare(group, (flow){true, true, false, true, ALL, ALL}, count);
    verify(&e, weft_all_to_all_v(group, e.src, e.dst, e.sent, e.received, n, NULL));
    e = prepare(group, (flow){true, true, false, true, ALL, ALL}, count);
    for (size_t i = 0; i < n * n; i++)
        matrix[i] = count_of(&e, (int)(i / n), (int)(i % n));
    verify(&e, weft_all_to_all_vc(group, e.src, e.dst, matrix, n * n, NULL));
    free(matrix);
}

static weft_buffer *split(weft_buffer whole, const int64_t *counts, int size)
{
    weft_buffer *blocks = test_alloc((size_t)size * sizeof *blocks);
    int64_t *next = whole.data;

    for (int i = 0; i < size; next += counts[i++])
        blocks[i] = (weft_buffer){next, (size_t)counts[i], WEFT_INT64, NULL};
    return blocks;
}

static void check_lists(weft_group *group, size_t count)
{
    exchange e = prepare(group, (flow){true, true, false, true, ALL, ALL}, count);
    weft_buffer *src = split(e.src, e.sent, e.size), *dst = split(e.dst, e.received, e.size);

    verify(&e, weft_all_to_all_list(group, src, dst, (size_t)e.size, NULL));
    free(src);
    free(dst);
    e = prepare(group, (flow){.gathers = true, .sender = ALL, .receiver = ALL}, count);
    dst = split(e.dst, e.received, e.size);
    verify(&e, weft_all_gather_list(group, e.src, dst, (size_t)e.size, NULL));
    free(dst);
}

void check_every_collective(weft_group *group, size_t count)
{
    const int root = weft_group_size(group) * 2 / 3;

    CHECK_OK(weft_barrier(group, NULL));
    check_all_reduce(group, count);
    check_broadcast(group, count);
    check_even(group, count, root);
    check_uneven(group, count, root);
    check_lists(group, count);
}
