#include "api/internal.h"
#include "base/inlining.h"
#include "group/check.h"
#include "group/submit.h"
#include "offload/offload.h"

/* copy_out is refused: a transfer ends under the back end's lock, where user code cannot run. */
WEFT_SLOW_PATH static weft_status begin_staging(weft_group *group, weft_staging *staging,
                                                const weft_stream_deps *deps)
{
    weft_stream *stream;

    if (staging->copy_out)
        return weft_fail(WEFT_ERR_INVALID, "the call has a copy_out, but only collectives may");
    WEFT_TRY(weft_group_stream(group, WEFT_FOR_P2P, &stream));
    return weft_staging_begin(staging, stream, deps, true);
}

WEFT_FAST_PATH static weft_status submit(weft_group *group, weft_call_kind kind,
                                         const weft_p2p_op *ops, size_t count, weft_work **work)
{
    const char *name = weft_call_shapes[kind].name;
    weft_staging staging = {NULL};
    const bool is_staged = weft_staging_may_be_set() && weft_staging_take(&staging);
    weft_stream_deps deps;

    if (work)
        *work = NULL;
    WEFT_TRY(weft_group_check(group, name));
    WEFT_TRY(weft_in(name, weft_check_ops(group, ops, count, &deps)));
    if (is_staged)
        WEFT_TRY(weft_in(name, begin_staging(group, &staging, &deps)));
    if (weft_stream_deps_gpu(&deps))
        return weft_gpu_batch(group, weft_vendor(), kind, ops, count, &deps, work);
    return weft_group_submit_batch(group, kind, ops, count, &deps, &staging, work);
}

weft_status weft_send(weft_group *group, weft_buffer data, int peer, int tag, weft_work **work)
{
    return submit(group, WEFT_CALL_SEND, &(weft_p2p_op){WEFT_SEND, data, peer, tag}, 1, work);
}

weft_status weft_recv(weft_group *group, weft_buffer data, int peer, int tag, weft_work **work)
{
    return submit(group, WEFT_CALL_RECV, &(weft_p2p_op){WEFT_RECV, data, peer, tag}, 1, work);
}

weft_status weft_batch_send_recv(weft_group *group, const weft_p2p_op *ops, size_t count,
                                 weft_work **work)
{
    return submit(group, WEFT_CALL_BATCH, ops, count, work);
}
