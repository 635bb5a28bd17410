/* Forming a group. */
#include "group/group.h"

#include "base/process.h"
#include "base/settings.h"
#include "base/trace.h"
#include "store/launch.h"

#include <stdlib.h>

static weft_status read_settings(weft_roster *roster, const weft_group_options *options)
{
    const weft_status timeout = weft_setting_timeout(options->timeout_ms, &roster->timeout_ms);
    bool high_priority;

    WEFT_TRY(weft_backend_choose(options->backend, &roster->backend));
    WEFT_TRY(timeout);
    WEFT_TRY(weft_kernels_select(&roster->kernels));
    WEFT_TRY(weft_setting_flag("WEFT_HIGH_PRIORITY", &high_priority));
    WEFT_TRY(weft_trace_check_setting());
    return weft_error_raise(&roster->failure);
}

weft_status weft_group_open(weft_roster *roster, const weft_group_options *options,
                            weft_group **group)
{
    weft_group *self = weft_calloc(sizeof *self + (size_t)roster->size * sizeof(int), "a group");
    weft_membership membership;

    if (!self)
        weft_error_keep(&roster->failure, WEFT_ERR_RESOURCE);
    weft_error_keep(&roster->failure, read_settings(roster, options));
    if (!self)
        return weft_backend_open(roster, &membership);
    *self = (weft_group){.rank = roster->rank,
                         .size = roster->size,
                         .generation = weft_process_generation(),
                         .kernels = roster->kernels,
                         .high_priority = options->high_priority != 0,
                         .timeout_ms = roster->timeout_ms};
    for (int rank = 0; rank < roster->size; rank++)
        self->job_ranks[rank] = roster->job_ranks ? roster->job_ranks[rank] : rank;
    roster->job_ranks = self->job_ranks;

    const weft_status status = weft_backend_open(roster, &membership);
    if (status != WEFT_OK) {
        free(self);
        return status;
    }
    self->backend = membership.backend;
    self->state = membership.state;
    self->key = weft_key_derive(roster->key, membership.id);
    weft_trace_identify(self->key.address[0], self->rank);
    *group = self;
    return WEFT_OK;
}

static weft_status create(const weft_group_options *given, weft_group **group)
{
    weft_group_options options;
    weft_launch launch;

    if (!group)
        return weft_fail(WEFT_ERR_INVALID, "group is NULL");
    *group = NULL;
    WEFT_TRY(weft_read_options(given, &options, sizeof options, "options"));

    weft_status status = weft_launch_open(&options, &launch);
    weft_roster roster = {.rank = launch.rank,
                          .size = launch.size,
                          .key = launch.key,
                          .store = launch.store.agree ? &launch.store : NULL,
                          .toward = launch.toward[0] != '\0' ? launch.toward : NULL,
                          .label = options.host_label ? options.host_label
                                                      : weft_setting("WEFT_HOST_LABEL")};
    if (status == WEFT_OK)
        status = weft_group_open(&roster, &options, group);
    weft_launch_close(&launch);
    return status;
}

weft_status weft_group_create(const weft_group_options *options, weft_group **group)
{
    return weft_in("group_create", create(options, group));
}

const char *weft_group_backend(const weft_group *group)
{
    return group ? group->backend->name : NULL;
}

int weft_group_host(const weft_group *group, int rank)
{
    if (!group || rank < 0 || rank >= group->size)
        return -1;
    return group->backend->host_of ? group->backend->host_of(group->state, rank) : 0;
}
