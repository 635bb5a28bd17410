/* Every layout cuts the sequence into equal parts, and gives each rank equally many. */
#include "attention/layout.h"

#include "base/error.h"

#include <stdlib.h>
#include <string.h>

enum {
    MAX_PARTS_PER_RANK = 64,
    MIN_PART_TOKENS = 64, /* fewer queries in a tile would slow the kernel */
};

/* The accepted ratio of the busiest rank's work to the mean. Finer parts make more keys travel. */
#define EVEN_ENOUGH 1.02

typedef struct part {
    weft_span tokens;
    double pairs;
    size_t rank;
} part;

typedef struct rank_load {
    double pairs;
    size_t room[2]; /* for parts of the usual length, and for those with one token more */
} rank_load;

static int heaviest_first(const void *left, const void *right)
{
    const part *a = left, *b = right;

    if (a->pairs != b->pairs)
        return a->pairs > b->pairs ? -1 : 1;
    return (a->tokens.start > b->tokens.start) - (a->tokens.start < b->tokens.start);
}

static int by_rank_and_position(const void *left, const void *right)
{
    const part *a = left, *b = right;

    if (a->rank != b->rank)
        return a->rank < b->rank ? -1 : 1;
    return (a->tokens.start > b->tokens.start) - (a->tokens.start < b->tokens.start);
}

/* Assigns parts in zigzag order: contiguous for one part per rank, head-tail for two. */
static void cut(part *parts, size_t length, size_t ranks, size_t each)
{
    for (size_t i = 0; i < ranks * each; i++)
        parts[i] = (part){.tokens = weft_span_part((weft_span){0, length}, i, ranks * each),
                          .rank = i / ranks % 2 == 0 ? i % ranks : ranks - 1 - i % ranks};
}

/* Gives each part, heaviest first, to the rank with the least work that has room for its length. */
static void assign_by_work(part *parts, rank_load *loads, size_t length, size_t ranks, size_t each)
{
    const size_t count = ranks * each;

    for (size_t rank = 0; rank < ranks; rank++) {
        const size_t longer = weft_span_part((weft_span){0, length % count}, rank, ranks).count;
        loads[rank] = (rank_load){.room = {each - longer, longer}};
    }
    qsort(parts, count, sizeof *parts, heaviest_first);
    for (part *next = parts; next < parts + count; next++) {
        const size_t kind = next->tokens.count > length / count;
        next->rank = 0;
        for (size_t rank = 1; rank < ranks; rank++)
            if (loads[next->rank].room[kind] == 0 ||
                (loads[rank].room[kind] > 0 && loads[rank].pairs < loads[next->rank].pairs))
                next->rank = rank;
        loads[next->rank].room[kind]--;
        loads[next->rank].pairs += next->pairs;
    }
}

/* Returns the busiest rank's work over the mean. */
static double assign(part *parts, rank_load *loads, const weft_mask *mask, size_t ranks,
                     size_t each)
{
    double most = 0, total = 0;

    memset(loads, 0, ranks * sizeof *loads);
    cut(parts, mask->length, ranks, each);
    for (size_t i = 0; i < ranks * each; i++) {
        parts[i].pairs = weft_mask_key_range(mask, parts[i].tokens).pairs;
        loads[parts[i].rank].pairs += parts[i].pairs;
    }
    if (each > 1)
        assign_by_work(parts, loads, mask->length, ranks, each);
    for (size_t rank = 0; rank < ranks; rank++) {
        most = loads[rank].pairs > most ? loads[rank].pairs : most;
        total += loads[rank].pairs;
    }
    return total > 0 ? most * (double)ranks / total : 1;
}

/* Doubles the parts until the work is even, and returns the number of parts per rank. */
static size_t balance(part *parts, rank_load *loads, const weft_mask *mask, size_t ranks)
{
    const size_t most =
        weft_min(MAX_PARTS_PER_RANK, weft_max(2, mask->length / ranks / MIN_PART_TOKENS));
    size_t best = 1;
    double least = assign(parts, loads, mask, ranks, 1);

    for (size_t each = 2; each <= most && least > EVEN_ENOUGH; each *= 2) {
        const double excess = assign(parts, loads, mask, ranks, each);
        best = excess < least ? each : best;
        least = excess < least ? excess : least;
    }
    assign(parts, loads, mask, ranks, best);
    return best;
}

static void join_parts(weft_shards *shards, part *parts, size_t each)
{
    size_t runs = 0, tokens = 0;

    qsort(parts, shards->ranks * each, sizeof *parts, by_rank_and_position);
    for (size_t rank = 0; rank < shards->ranks; rank++) {
        for (const part *next = parts + rank * each; next < parts + (rank + 1) * each; next++) {
            weft_span *last = runs > shards->first_run[rank] ? &shards->runs[runs - 1] : NULL;
            if (last && last->start + last->count == next->tokens.start)
                last->count += next->tokens.count;
            else if (next->tokens.count > 0)
                shards->runs[runs++] = next->tokens;
            tokens += next->tokens.count;
        }
        shards->first_run[rank + 1] = runs;
        shards->first_token[rank + 1] = tokens;
    }
}

weft_layout weft_layout_for(const weft_mask *mask)
{
    if (mask->window > 0 || mask->document_rows > 0 || mask->interval_rows > 0)
        return WEFT_LAYOUT_BALANCED;
    return mask->causal ? WEFT_LAYOUT_HEAD_TAIL : WEFT_LAYOUT_CONTIGUOUS;
}

static weft_status allocate(weft_shards *shards, size_t ranks, size_t runs)
{
    *shards = (weft_shards){
        ranks,
        weft_calloc(runs * sizeof(weft_span) + 2 * (ranks + 1) * sizeof(size_t), "the layout")};
    if (!shards->runs)
        return WEFT_ERR_RESOURCE;
    shards->first_run = (size_t *)(shards->runs + runs);
    shards->first_token = shards->first_run + ranks + 1;
    return WEFT_OK;
}

weft_status weft_shards_open(weft_shards *shards, weft_layout layout, const weft_mask *mask,
                             size_t ranks)
{
    const size_t most_parts = ranks * MAX_PARTS_PER_RANK;
    part *parts = weft_calloc(most_parts * sizeof *parts + ranks * sizeof(rank_load), "the layout");
    size_t each = layout == WEFT_LAYOUT_HEAD_TAIL ? 2 : 1;

    *shards = (weft_shards){.ranks = ranks};
    if (!parts)
        return WEFT_ERR_RESOURCE;
    if (layout == WEFT_LAYOUT_BALANCED)
        each = balance(parts, (rank_load *)(parts + most_parts), mask, ranks);
    else
        cut(parts, mask->length, ranks, each);

    const weft_status status = allocate(shards, ranks, ranks * each);
    if (status == WEFT_OK)
        join_parts(shards, parts, each);
    free(parts);
    return status;
}

weft_status weft_shards_copy(weft_shards *shards, const weft_shards *other)
{
    const size_t runs = other->first_run[other->ranks];

    WEFT_TRY(allocate(shards, other->ranks, runs));
    memcpy(shards->runs, other->runs, runs * sizeof *other->runs);
    memcpy(shards->first_run, other->first_run, 2 * (other->ranks + 1) * sizeof *other->first_run);
    return WEFT_OK;
}

void weft_shards_close(weft_shards *shards)
{
    free(shards->runs);
}

uint64_t weft_shards_digest(const weft_shards *shards)
{
    uint64_t digest = 0;

    for (size_t run = 0; run < shards->first_run[shards->ranks]; run++)
        digest = weft_hash(weft_hash(digest, shards->runs[run].start), shards->runs[run].count);
    return digest;
}
