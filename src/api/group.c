/* Public queries and settings of an open group. */
#include "group/group.h"
#include "base/amx.h"
#include "base/recorder.h"
#include "base/settings.h"

#include <weft/system.h>

int weft_group_rank(const weft_group *group)
{
    return group ? group->rank : -1;
}

int weft_group_size(const weft_group *group)
{
    return group ? group->size : -1;
}

weft_status weft_bfloat16_kernels(const weft_group *group, const char **name)
{
    if (!name)
        return weft_fail(WEFT_ERR_INVALID, "bfloat16_kernels: name is NULL");
    WEFT_TRY(group ? WEFT_OK : weft_amx_check_setting());
    const bool prefers_pytorch = group ? group->prefers_pytorch : weft_amx_prefers_pytorch();
    *name = prefers_pytorch ? "pytorch" : "weft";
    return WEFT_OK;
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

bool weft_group_is_gone(const weft_group *group, int rank)
{
    return weft_group_check(group, "group_is_gone") == WEFT_OK && rank >= 0 && rank < group->size &&
           group->backend->exit_reason(group->state, rank);
}

weft_status weft_group_set_timeout(weft_group *group, uint64_t timeout_ms)
{
    WEFT_TRY(weft_group_check(group, "group_set_timeout"));
    WEFT_TRY(weft_setting_timeout(timeout_ms, &timeout_ms));
    atomic_store(&group->timeout_ms, timeout_ms);
    return WEFT_OK;
}

void weft_group_abort(weft_group *group, const char *reason)
{
    if (weft_group_check(group, "group_abort") != WEFT_OK)
        return;
    weft_describe("%s aborted the group%s%s", weft_group_name(group, group->rank).chars,
                  reason ? ": " : "", reason ? reason : "");
    group->backend->explain(group->state, WEFT_ERR_ABORTED);
    group->backend->abort(group->state, WEFT_ERR_ABORTED);
    weft_trace_failure();
}
