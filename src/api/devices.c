/* Public calls that name a device by its number. */
#include "api/internal.h"
#include "offload/offload.h"

#include <weft/gpu.h>

static const weft_device_ops *ops_of(int device)
{
    return device >= 0 ? weft_vendor_choose()->device : NULL;
}

weft_status weft_stream_acquire(int device, weft_priority priority, weft_stream **stream)
{
    return weft_stream_acquire_on(ops_of(device), device, priority, stream);
}

static weft_status find_stream(weft_group *group, weft_stream_role role, int device,
                               weft_stream **stream)
{
    weft_gpu *gpu;

    WEFT_TRY(weft_stream_check_request(ops_of(device), device, stream));
    if (device != WEFT_HOST)
        WEFT_TRY(weft_gpu_bind(group, weft_vendor_choose(), device, &gpu));
    return weft_group_stream_on(group, ops_of(device), device, role, stream);
}

weft_status weft_group_collective_stream(weft_group *group, int device, weft_stream **stream)
{
    WEFT_TRY(weft_group_check(group, "group_collective_stream"));
    return weft_in("group_collective_stream",
                   find_stream(group, WEFT_FOR_COLLECTIVES, device, stream));
}

weft_status weft_group_p2p_stream(weft_group *group, int device, weft_stream **stream)
{
    WEFT_TRY(weft_group_check(group, "group_p2p_stream"));
    return weft_in("group_p2p_stream", find_stream(group, WEFT_FOR_P2P, device, stream));
}

static weft_status prepare(weft_group *group, int device, weft_gpu **gpu)
{
    const weft_ccl_ops *ccl = weft_vendor_choose();
    int version;

    if (device < 0)
        return weft_fail(WEFT_ERR_INVALID, "device is %d, but must be a GPU's", device);
    WEFT_TRY(ccl->device->open(device));
    WEFT_TRY(ccl->load(&version));
    return weft_gpu_bind(group, ccl, device, gpu);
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
