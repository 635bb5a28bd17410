/* Public calls that name a device by its number. */
#include "api/internal.h"
#include "offload/offload.h"

#include <weft/gpu.h>

/* `*ops` is NULL for the host, and for a number that the stream's own check refuses. */
static weft_status find_ops(int device, const weft_device_ops **ops)
{
    if (device >= 0)
        WEFT_TRY(weft_vendor_open(device));
    *ops = device >= 0 ? weft_vendor()->device : NULL;
    return WEFT_OK;
}

weft_status weft_stream_acquire(int device, weft_priority priority, weft_stream **stream)
{
    const weft_device_ops *ops = NULL;

    WEFT_TRY(weft_in("stream_acquire", find_ops(device, &ops)));
    return weft_stream_acquire_on(ops, device, priority, stream);
}

static weft_status find_stream(weft_group *group, weft_stream_role role, int device,
                               weft_stream **stream)
{
    const weft_device_ops *ops;
    weft_gpu *gpu;

    WEFT_TRY(weft_stream_check_request(device, stream));
    WEFT_TRY(find_ops(device, &ops));
    if (ops)
        WEFT_TRY(weft_gpu_bind(group, weft_vendor(), device, &gpu));
    return weft_group_stream_on(group, ops, device, role, stream);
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

static weft_status set_streams(weft_group *group, const weft_stream *collectives,
                               const weft_stream *p2p)
{
    weft_gpu *gpu;

    WEFT_TRY(weft_stream_check(collectives));
    WEFT_TRY(weft_stream_check(p2p));
    const weft_device_stream natives[] = {[WEFT_FOR_COLLECTIVES] = collectives->native,
                                          [WEFT_FOR_P2P] = p2p->native};
    if (!weft_stream_is_gpu(collectives) || collectives->native.device != p2p->native.device)
        return weft_fail(WEFT_ERR_INVALID,
                         "the streams are on devices %d and %d, but must be on one accelerator",
                         collectives->native.device, p2p->native.device);
    if (collectives->native.handle == p2p->native.handle)
        return weft_fail(WEFT_ERR_INVALID, "both are one stream, but must differ, so that a "
                                           "receive holds up no collective");
    WEFT_TRY(weft_gpu_bind(group, weft_vendor(), p2p->native.device, &gpu));
    return weft_group_adopt_streams(group, natives);
}

weft_status weft_group_set_streams(weft_group *group, const weft_stream *collectives,
                                   const weft_stream *p2p)
{
    WEFT_TRY(weft_group_check(group, "group_set_streams"));
    return weft_in("group_set_streams", set_streams(group, collectives, p2p));
}

static weft_status prepare(weft_group *group, int device, weft_gpu **gpu)
{
    int version;

    WEFT_TRY(weft_device_check_number(device));
    WEFT_TRY(weft_vendor_open(device));
    WEFT_TRY(weft_vendor()->load(&version));
    return weft_gpu_bind(group, weft_vendor(), device, gpu);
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
