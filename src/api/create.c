/* Forming a group. */
#include "api/internal.h"
#include "base/amx.h"
#include "base/process.h"
#include "base/recorder.h"
#include "base/scratch.h"
#include "base/settings.h"
#include "bootstrap/store/launch.h"

#include <stdlib.h>
#include <string.h>

static weft_status read_settings(weft_group_config *config, const weft_group_options *options)
{
    const weft_status timeout = weft_setting_timeout(options->timeout_ms, &config->timeout_ms);
    bool high_priority;

    WEFT_TRY(weft_backend_choose(options->backend, &config->backend));
    WEFT_TRY(timeout);
    WEFT_TRY(weft_kernels_select(&config->kernels));
    WEFT_TRY(weft_setting_flag("WEFT_HIGH_PRIORITY", &high_priority));
    WEFT_TRY(weft_setting_switch("WEFT_ONE_COPY", &config->one_copy));
    WEFT_TRY(weft_amx_check_setting());
    WEFT_TRY(weft_trace_check_setting());
    return weft_error_raise(&config->failure);
}

/* For a rank without the memory for a group, which only tells its peers so. */
static weft_status report_no_memory(weft_group_config *config, const weft_group_options *options)
{
    static const _Atomic uint64_t no_owner;
    static weft_group_report no_report;
    weft_backend_instance instance;

    weft_error_keep(&config->failure, WEFT_ERR_RESOURCE);
    read_settings(config, options);
    config->owner = &no_owner;
    config->report = &no_report;
    return weft_start_up(config, &instance);
}

/* Opens the group that `config` describes, and fills in `config`'s settings from `options`. With a
 * bad setting, or with `config->failure` set, the rank only reports that failure to its peers. */
static weft_status open_group(weft_group_config *config, const weft_group_options *options,
                              uint64_t owner, weft_group **group)
{
    weft_group *self = weft_calloc(sizeof *self + (size_t)config->size * sizeof(int), "a group");
    weft_backend_instance instance;

    for (int rank = 0; rank < config->size; rank++)
        config->order = weft_hash(config->order, (uint64_t)config->job_ranks[rank]);
    if (self)
        config->report = weft_group_report_create(config->rank, config->size, config->job_ranks);
    if (!self || !config->report) {
        free(self);
        return report_no_memory(config, options);
    }
    weft_error_keep(&config->failure, read_settings(config, options));
    *self = (weft_group){.rank = config->rank,
                         .size = config->size,
                         .generation = weft_process_generation(),
                         .kernels = config->kernels,
                         .owner = owner,
                         .report = config->report,
                         .high_priority = options->high_priority != 0,
                         .timeout_ms = config->timeout_ms};
    config->job_ranks =
        memcpy(self->job_ranks, config->job_ranks, (size_t)config->size * sizeof(int));
    config->owner = &self->owner;

    const weft_status status = weft_start_up(config, &instance);
    if (status != WEFT_OK) {
        weft_report_free(&config->report->head);
        free(self);
        return status;
    }
    self->backend = instance.backend;
    self->state = instance.state;
    self->prefers_pytorch = instance.prefers_pytorch;
    if (!config->parent)
        self->owner = weft_owner_find(config, options->job_ranks != NULL, &instance, &self->root);
    self->key = (weft_key){weft_hash(config->key.address, instance.id), instance.secret};
    weft_group_report_open(self->report, self->key.address, self->owner,
                           self->backend->host_of != NULL);
    weft_trace_identify(self->key.address, self->job_ranks[self->rank]);
    weft_group_register(self);
    *group = self;
    return WEFT_OK;
}

typedef struct members {
    const weft_group *parent;
    const int *ranks;
} members;

static bool is_gone_from_parent(const void *context, int rank)
{
    const members *self = context;
    return weft_group_is_gone(self->parent, self->ranks[rank]);
}

weft_status weft_subgroup_open(const weft_group *parent, const int *ranks, weft_group_config config,
                               weft_group_options options, weft_group **group)
{
    config.parent = parent->state;
    config.parent_ranks = ranks;
    config.is_gone = is_gone_from_parent;
    config.gone_context = &(members){parent, ranks};
    options.backend = parent->backend->name;
    return open_group(&config, &options, parent->owner, group);
}

/* A member of a group, in a table that is sorted by job rank. */
typedef struct numbered {
    int job_rank, rank;
} numbered;

static int by_job_rank(const void *a, const void *b)
{
    return ((const numbered *)a)->job_rank - ((const numbered *)b)->job_rank;
}

/* The arrays by rank that a new group needs until it is open. */
typedef struct numbering {
    int *job_ranks;
    int *in_job; /* the members' ranks in the group `options->job` */
    numbered *sorted;
} numbering;

/* Whether the group becomes a subgroup of `options->job`, which it cannot if WEFT_BACKEND names
 * another back end. If so, it fills in `ranks->in_job`. */
static bool find_in_job(const weft_group_options *options, const weft_group_config *config,
                        const numbering *ranks)
{
    const weft_group *job = options->job;
    const char *backend = getenv("WEFT_BACKEND");
    int found = 0;

    if (!job || !options->as_subgroup || config->failure.status != WEFT_OK ||
        (backend && strcmp(backend, job->backend->name) != 0))
        return false;
    for (int rank = 0; rank < job->size; rank++) {
        const numbered *member = bsearch(&(numbered){job->job_ranks[rank]}, ranks->sorted,
                                         (size_t)config->size, sizeof *member, by_job_rank);
        if (member)
            ranks->in_job[member->rank] = rank;
        found += member != NULL;
    }
    return found == config->size && ranks->in_job[config->rank] == job->rank;
}

static weft_status check_job_ranks(const int *ranks, size_t count, int size, numbered *sorted)
{
    if (!ranks)
        return weft_fail(WEFT_ERR_INVALID, "job_ranks is NULL, but its count is %zu", count);
    if (count != (size_t)size)
        return weft_fail(WEFT_ERR_INVALID, "job_ranks has %zu entries, but the group has %d ranks",
                         count, size);
    for (int i = 0; i < size; i++) {
        if (ranks[i] < 0)
            return weft_fail(WEFT_ERR_INVALID, "job_ranks[%d] is %d, but must not be negative", i,
                             ranks[i]);
        sorted[i].job_rank = ranks[i];
    }
    qsort(sorted, count, sizeof *sorted, by_job_rank);
    for (int i = 1; i < size; i++)
        if (sorted[i].job_rank == sorted[i - 1].job_rank)
            return weft_fail(WEFT_ERR_INVALID, "job_ranks lists rank %d twice", sorted[i].job_rank);
    return WEFT_OK;
}

/* After a bad list each rank keeps its own number, so that it can still report the error. */
static weft_status read_job_ranks(const weft_group_options *options, int size,
                                  const numbering *ranks)
{
    for (int rank = 0; rank < size; rank++) {
        ranks->job_ranks[rank] = rank;
        ranks->sorted[rank] = (numbered){rank, rank};
    }
    if (options->as_subgroup && (!options->job || options->backend || options->host_label))
        return weft_fail(WEFT_ERR_INVALID, "as_subgroup needs a job, and no backend or host_label");
    if (!options->job_ranks && options->job_rank_count == 0)
        return WEFT_OK;
    WEFT_TRY(check_job_ranks(options->job_ranks, options->job_rank_count, size, ranks->sorted));
    memcpy(ranks->job_ranks, options->job_ranks, (size_t)size * sizeof(int));
    return WEFT_OK;
}

static weft_status open_launched(const weft_group_options *options, const weft_launch *launch,
                                 weft_group **group)
{
    const size_t size = (size_t)launch->size;
    weft_scratch scratch;
    int *room = weft_scratch_take(&scratch, size * (2 * sizeof(int) + sizeof(numbered)), "a group");

    if (!room)
        return WEFT_ERR_RESOURCE;
    const numbering ranks = {room, room + size, (numbered *)(room + 2 * size)};
    weft_group_config config = {
        .rank = launch->rank,
        .size = launch->size,
        .key = launch->key,
        .job_ranks = ranks.job_ranks,
        .store = launch->store.agree ? &launch->store : NULL,
        .route_host = launch->route_host[0] != '\0' ? launch->route_host : NULL,
        .label = options->host_label ? options->host_label : weft_setting("WEFT_HOST_LABEL"),
        .secret_error = &launch->secret_error};
    weft_error_keep(&config.failure, read_job_ranks(options, launch->size, &ranks));
    const weft_status status =
        find_in_job(options, &config, &ranks)
            ? weft_subgroup_open(options->job, ranks.in_job, config, *options, group)
            : open_group(&config, options, weft_owner_guess(&config, options->job_ranks != NULL),
                         group);
    return weft_scratch_free(&scratch, status);
}

static weft_status create(const weft_group_options *given, weft_group **group)
{
    weft_group_options options;
    weft_launch launch;

    if (!group)
        return weft_fail(WEFT_ERR_INVALID, "group is NULL");
    *group = NULL;
    WEFT_TRY(weft_read_options(given, &options, sizeof options, "options"));
    if (options.job)
        WEFT_TRY(weft_group_check(options.job, "job"));

    weft_status status =
        weft_launch_open(&options, options.job ? &options.job->key.secret : NULL, &launch);
    if (status == WEFT_OK)
        status = open_launched(&options, &launch, group);
    weft_launch_close(&launch, status);
    return status;
}

weft_status weft_group_create(const weft_group_options *options, weft_group **group)
{
    return weft_in("group_create", create(options, group));
}
