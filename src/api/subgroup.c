#include "api/internal.h"
#include "base/scratch.h"
#include "base/settings.h"
#include "group/submit.h"

#include <stdlib.h>

static weft_status check_members(const weft_group *parent, const int *ranks, size_t count)
{
    weft_rank_set listed = {{0}};

    if (!ranks && count > 0)
        return weft_fail(WEFT_ERR_INVALID, "ranks is NULL");
    for (size_t i = 0; i < count; i++) {
        if (ranks[i] < 0 || ranks[i] >= parent->size)
            return weft_fail(WEFT_ERR_INVALID, "ranks[%zu] is %d, but must be from 0 to %d", i,
                             ranks[i], parent->size - 1);
        if (weft_ranks_have(&listed, ranks[i]))
            return weft_fail(WEFT_ERR_INVALID, "rank %d is listed twice", ranks[i]);
        weft_ranks_add(listed.words, ranks[i]);
    }
    if (!weft_ranks_have(&listed, parent->rank))
        return weft_fail(WEFT_ERR_INVALID, "rank %d is not in the list, and only members call",
                         parent->rank);
    return WEFT_OK;
}

/* The address ignores the members' order, so ranks that disagree on it still find each other. */
static weft_status subset(weft_group *parent, const int *ranks, size_t count,
                          const weft_group_options *given, weft_group **group)
{
    weft_group_options options;
    weft_scratch scratch;
    uint64_t set = 0;

    if (!group)
        return weft_fail(WEFT_ERR_INVALID, "group is NULL");
    WEFT_TRY(check_members(parent, ranks, count));
    int *job_ranks = weft_scratch_take(&scratch, count * sizeof *job_ranks, "a group");
    if (!job_ranks)
        return WEFT_ERR_RESOURCE;

    weft_group_config config = {.size = (int)count, .job_ranks = job_ranks};
    for (size_t i = 0; i < count; i++) {
        if (ranks[i] == parent->rank)
            config.rank = (int)i;
        job_ranks[i] = parent->job_ranks[ranks[i]];
        set += weft_hash(0, (uint64_t)ranks[i]);
    }
    config.key = weft_key_derive(parent->key, set);

    weft_error_keep(&config.failure, weft_read_options(given, &options, sizeof options, "options"));
    options.high_priority |= parent->high_priority;
    if (options.timeout_ms == 0)
        options.timeout_ms = atomic_load(&parent->timeout_ms);
    return weft_scratch_free(&scratch, weft_subgroup_open(parent, ranks, config, options, group));
}

weft_status weft_group_subset(weft_group *parent, const int *ranks, size_t count,
                              const weft_group_options *options, weft_group **group)
{
    if (group)
        *group = NULL;
    WEFT_TRY(weft_group_check(parent, "group_subset"));
    return weft_in("group_subset", subset(parent, ranks, count, options, group));
}

typedef struct choice {
    int32_t color, key, rank;
} choice;

static int by_key_then_rank(const void *a, const void *b)
{
    const choice *left = a, *right = b;
    return left->key != right->key ? (left->key > right->key) - (left->key < right->key)
                                   : left->rank - right->rank;
}

/* `choices` has room for a choice and a rank for each of the parent's ranks. */
static weft_status split(weft_group *parent, choice mine, choice *choices,
                         const weft_group_options *options, weft_group **group)
{
    int *ranks = (int *)(choices + parent->size);
    size_t count = 0;
    weft_call call = {.kind = WEFT_CALL_SPLIT,
                      .dtype = WEFT_BYTES,
                      .count = sizeof mine,
                      .src = (const char *)&mine,
                      .dst = (char *)choices};

    WEFT_TRY(weft_group_submit(parent, &call, NULL, NULL));
    if (mine.color == WEFT_NO_COLOR)
        return WEFT_OK;
    for (int i = 0; i < parent->size; i++)
        if (choices[i].color == mine.color)
            choices[count++] = choices[i];
    qsort(choices, count, sizeof *choices, by_key_then_rank);
    for (size_t i = 0; i < count; i++)
        ranks[i] = choices[i].rank;
    return weft_in(weft_shape_of(&call)->name, subset(parent, ranks, count, options, group));
}

weft_status weft_group_split(weft_group *parent, int color, int key,
                             const weft_group_options *options, weft_group **group)
{
    const char *name = weft_call_shapes[WEFT_CALL_SPLIT].name;
    weft_scratch scratch;

    if (group)
        *group = NULL;
    WEFT_TRY(weft_group_check(parent, name));
    if (!group)
        return weft_group_refuse(parent, name, weft_fail(WEFT_ERR_INVALID, "group is NULL"));
    if (color < WEFT_NO_COLOR)
        return weft_group_refuse(parent, name,
                                 weft_fail(WEFT_ERR_INVALID,
                                           "color is %d, but must be WEFT_NO_COLOR or at least 0",
                                           color));

    choice *choices = weft_scratch_take(
        &scratch, (size_t)parent->size * (sizeof(choice) + sizeof(int)), "a split");
    if (!choices)
        return weft_group_refuse(parent, name, WEFT_ERR_RESOURCE);
    return weft_scratch_free(
        &scratch, split(parent, (choice){color, key, parent->rank}, choices, options, group));
}
