#include "api/internal.h"
#include "base/dtype.h"
#include "base/inlining.h"
#include "base/scratch.h"
#include "group/check.h"
#include "group/submit.h"
#include "offload/offload.h"

#include <weft/collectives.h>
#include <weft/memory.h>

static weft_status begin(const weft_group *group, const weft_call *call, weft_work **work)
{
    if (work)
        *work = NULL;
    return weft_group_check(group, weft_shape_of(call)->name);
}

static weft_status submit(weft_group *group, weft_call *call, weft_status checked,
                          const weft_stream_deps *deps, weft_work **work)
{
    weft_staging staging;
    const bool is_staged = weft_staging_may_be_set() && weft_staging_take(&staging);

    if (checked != WEFT_OK)
        return weft_group_refuse(group, weft_shape_of(call)->name, checked);
    call->type_name = weft_dtype_name_bits(call->dtype);
    call->dtype = weft_dtype_base(call->dtype);
    if (is_staged)
        return weft_group_submit_staged(group, call, deps, &staging, work);
    return weft_stream_deps_gpu(deps) ? weft_gpu_collective(group, weft_vendor(), call, deps, work)
                                      : weft_group_submit(group, call, deps, work);
}

static weft_status collective(weft_group *group, weft_call *call, weft_buffer src, weft_buffer dst,
                              weft_work **work)
{
    weft_stream_deps deps;

    WEFT_TRY(begin(group, call, work));
    return submit(group, call, weft_check_call(group, call, src, dst, &deps), &deps, work);
}

static weft_status list_collective(weft_group *group, weft_call *call, weft_buffer single,
                                   const weft_buffer *blocks, size_t count, weft_work **work)
{
    weft_stream_deps deps;

    WEFT_TRY(begin(group, call, work));
    return submit(group, call, weft_check_list_call(group, call, single, blocks, count, &deps),
                  &deps, work);
}

WEFT_FAST_PATH weft_status weft_barrier(weft_group *group, weft_work **work)
{
    weft_call call = {.kind = WEFT_CALL_BARRIER};
    return collective(group, &call, (weft_buffer){0}, (weft_buffer){0}, work);
}

WEFT_FAST_PATH weft_status weft_broadcast(weft_group *group, weft_buffer data, int root,
                                          weft_work **work)
{
    weft_call call = {.kind = WEFT_CALL_BROADCAST, .root = root};
    return collective(group, &call, data, data, work);
}

WEFT_FAST_PATH weft_status weft_all_reduce(weft_group *group, weft_buffer src, weft_buffer dst,
                                           weft_op op, weft_work **work)
{
    weft_call call = {.kind = WEFT_CALL_ALL_REDUCE, .op = op};
    return collective(group, &call, src, dst, work);
}

weft_status weft_reduce(weft_group *group, weft_buffer src, weft_buffer dst, weft_op op, int root,
                        weft_work **work)
{
    weft_call call = {.kind = WEFT_CALL_REDUCE, .op = op, .root = root};
    return collective(group, &call, src, dst, work);
}

WEFT_FAST_PATH weft_status weft_all_gather(weft_group *group, weft_buffer src, weft_buffer dst,
                                           weft_work **work)
{
    weft_call call = {.kind = WEFT_CALL_ALL_GATHER};
    return collective(group, &call, src, dst, work);
}

weft_status weft_gather(weft_group *group, weft_buffer src, weft_buffer dst, int root,
                        weft_work **work)
{
    weft_call call = {.kind = WEFT_CALL_GATHER, .root = root};
    return collective(group, &call, src, dst, work);
}

weft_status weft_scatter(weft_group *group, weft_buffer src, weft_buffer dst, int root,
                         weft_work **work)
{
    weft_call call = {.kind = WEFT_CALL_SCATTER, .root = root};
    return collective(group, &call, src, dst, work);
}

WEFT_FAST_PATH weft_status weft_reduce_scatter(weft_group *group, weft_buffer src, weft_buffer dst,
                                               weft_op op, weft_work **work)
{
    weft_call call = {.kind = WEFT_CALL_REDUCE_SCATTER, .op = op};
    return collective(group, &call, src, dst, work);
}

WEFT_FAST_PATH weft_status weft_all_to_all(weft_group *group, weft_buffer src, weft_buffer dst,
                                           weft_work **work)
{
    weft_call call = {.kind = WEFT_CALL_ALL_TO_ALL};
    return collective(group, &call, src, dst, work);
}

weft_status weft_all_gather_list(weft_group *group, weft_buffer src, const weft_buffer *dst,
                                 size_t count, weft_work **work)
{
    weft_call call = {.kind = WEFT_CALL_ALL_GATHER};
    return list_collective(group, &call, src, dst, count, work);
}

weft_status weft_gather_list(weft_group *group, weft_buffer src, const weft_buffer *dst,
                             size_t count, int root, weft_work **work)
{
    weft_call call = {.kind = WEFT_CALL_GATHER, .root = root};
    return list_collective(group, &call, src, dst, count, work);
}

weft_status weft_scatter_list(weft_group *group, const weft_buffer *src, size_t count,
                              weft_buffer dst, int root, weft_work **work)
{
    weft_call call = {.kind = WEFT_CALL_SCATTER, .root = root};
    return list_collective(group, &call, dst, src, count, work);
}

weft_status weft_reduce_scatter_list(weft_group *group, const weft_buffer *src, size_t count,
                                     weft_buffer dst, weft_op op, weft_work **work)
{
    weft_call call = {.kind = WEFT_CALL_REDUCE_SCATTER, .op = op};
    return list_collective(group, &call, dst, src, count, work);
}

weft_status weft_all_gather_v(weft_group *group, weft_buffer src, weft_buffer dst,
                              const int64_t *counts, size_t count, weft_work **work)
{
    weft_call call = {.kind = WEFT_CALL_ALL_GATHER_V, .table = counts, .table_count = count};
    return collective(group, &call, src, dst, work);
}

weft_status weft_gather_v(weft_group *group, weft_buffer src, weft_buffer dst,
                          const int64_t *counts, size_t count, int root, weft_work **work)
{
    weft_call call = {
        .kind = WEFT_CALL_GATHER_V, .root = root, .table = counts, .table_count = count};
    return collective(group, &call, src, dst, work);
}

weft_status weft_scatter_v(weft_group *group, weft_buffer src, weft_buffer dst,
                           const int64_t *counts, size_t count, int root, weft_work **work)
{
    weft_call call = {
        .kind = WEFT_CALL_SCATTER_V, .root = root, .table = counts, .table_count = count};
    return collective(group, &call, src, dst, work);
}

weft_status weft_reduce_scatter_v(weft_group *group, weft_buffer src, weft_buffer dst,
                                  const int64_t *counts, size_t count, weft_op op, weft_work **work)
{
    weft_call call = {
        .kind = WEFT_CALL_REDUCE_SCATTER_V, .op = op, .table = counts, .table_count = count};
    return collective(group, &call, src, dst, work);
}

weft_status weft_all_to_all_v(weft_group *group, weft_buffer src, weft_buffer dst,
                              const int64_t *send_counts, const int64_t *recv_counts, size_t count,
                              weft_work **work)
{
    weft_call call = {.kind = WEFT_CALL_ALL_TO_ALL_V,
                      .table = send_counts,
                      .table_count = count,
                      .recv_counts = recv_counts};
    return collective(group, &call, src, dst, work);
}

weft_status weft_all_to_all_list(weft_group *group, const weft_buffer *src, const weft_buffer *dst,
                                 size_t count, weft_work **work)
{
    weft_call call = {.kind = WEFT_CALL_ALL_TO_ALL_V};
    weft_stream_deps deps;
    weft_scratch scratch;

    WEFT_TRY(begin(group, &call, work));
    int64_t *counts =
        weft_scratch_take(&scratch, 2 * (size_t)group->size * sizeof *counts, "the counts");
    const weft_status checked =
        counts ? weft_check_lists_call(group, &call, src, dst, count, counts, &deps)
               : WEFT_ERR_RESOURCE;
    return weft_scratch_free(&scratch, submit(group, &call, checked, &deps, work));
}

weft_status weft_all_to_all_vc(weft_group *group, weft_buffer src, weft_buffer dst,
                               const int64_t *matrix, size_t matrix_count, weft_work **work)
{
    weft_call call = {
        .kind = WEFT_CALL_ALL_TO_ALL_VC, .table = matrix, .table_count = matrix_count};
    return collective(group, &call, src, dst, work);
}

weft_status weft_alloc(weft_group *group, size_t bytes, void **memory)
{
    weft_call call = {.kind = WEFT_CALL_ALLOC, .alloc_bytes = bytes, .allocated = memory};

    WEFT_TRY(weft_group_check(group, "alloc"));
    if (!memory)
        return weft_group_refuse(group, "alloc", weft_fail(WEFT_ERR_INVALID, "memory is NULL"));
    *memory = NULL;
    return weft_group_submit(group, &call, NULL, NULL);
}

weft_status weft_refuse(weft_group *group, const char *operation, const char *reason)
{
    operation = operation ? operation : "a call";
    WEFT_TRY(weft_group_check(group, operation));
    return weft_group_refuse(group, operation, weft_set_error(WEFT_ERR_INVALID, reason));
}
