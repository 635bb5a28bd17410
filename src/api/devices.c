/* Public calls that name a device by its number. */
#include "api/internal.h"
#include "offload/connect.h"

#include <weft/gpu.h>

static weft_status query_stream(weft_group *group, const char *operation, weft_stream_role role,
                                int device, weft_stream **stream)
{
    WEFT_TRY(weft_group_check(group, operation));
    WEFT_TRY(weft_in(operation, weft_stream_check_request(device, stream)));
    return weft_in(operation, weft_group_stream_on(group, role, device, stream));
}

weft_status weft_group_collective_stream(weft_group *group, int device, weft_stream **stream)
{
    return query_stream(group, "group_collective_stream", WEFT_FOR_COLLECTIVES, device, stream);
}

weft_status weft_group_p2p_stream(weft_group *group, int device, weft_stream **stream)
{
    return query_stream(group, "group_p2p_stream", WEFT_FOR_P2P, device, stream);
}

static weft_status prepare(weft_group *group, int device, weft_gpu **gpu)
{
    int version;

    if (device < 0)
        return weft_fail(WEFT_ERR_INVALID, "device is %d, but must be a GPU's", device);
    WEFT_TRY(weft_cuda.open(device));
    WEFT_TRY(weft_nccl.load(&version));
    return weft_gpu_bind(group, device, gpu);
}

weft_status weft_group_connect_gpu(weft_group *group, int device)
{
    weft_gpu *gpu;

    WEFT_TRY(weft_group_check(group, "group_connect_gpu"));
    WEFT_TRY(weft_in("group_connect_gpu", prepare(group, device, &gpu)));
    return weft_gpu_connect(gpu, false);
}

weft_status weft_group_synchronize_gpu(weft_group *group)
{
    weft_error waited = {WEFT_OK};

    WEFT_TRY(weft_group_check(group, "group_synchronize_gpu"));
    if (group->backend->check(group->state) == WEFT_OK)
        weft_error_keep(&waited, weft_gpu_finish(group, WEFT_NEVER));
    WEFT_TRY(weft_gpu_check_calls(group));
    return weft_error_raise(&waited);
}
