/* The choice of the accelerator, and the public calls that name a vendor. */
#include "api/internal.h"
#include "base/settings.h"
#include "ccl/hccl/library.h"
#include "ccl/nccl/library.h"

#include <weft/gpu.h>

#include <strings.h>

static _Atomic(const weft_ccl_ops *) chosen;

const weft_ccl_ops *weft_vendor(void)
{
    return atomic_load(&chosen);
}

weft_status weft_vendor_read_setting(const weft_ccl_ops **named)
{
    const char *name = weft_setting("WEFT_ACCELERATOR");

    if (!name)
        *named = NULL;
    else if (strcasecmp(name, "cuda") == 0 || strcasecmp(name, "gpu") == 0)
        *named = &weft_nccl_ops;
    else if (strcasecmp(name, "ascend") == 0 || strcasecmp(name, "npu") == 0)
        *named = &weft_hccl_ops;
    else
        return weft_fail(WEFT_ERR_INVALID, "WEFT_ACCELERATOR is \"%s\", but must be cuda or ascend",
                         name);
    return WEFT_OK;
}

/* Opens the vendor's device, and makes that vendor the process's. */
static weft_status use(const weft_ccl_ops *vendor, int device)
{
    const weft_ccl_ops *other = weft_vendor();

    if (!other)
        WEFT_TRY(weft_vendor_read_setting(&other));
    if (!other || other == vendor) {
        WEFT_TRY(weft_device_open(vendor->device, device));
        other = NULL;
        if (atomic_compare_exchange_strong(&chosen, &other, vendor) || other == vendor)
            return WEFT_OK;
    }
    return weft_fail(
        WEFT_ERR_INVALID, "the device is %s, but %s %ss, and a process has one kind of accelerator",
        vendor->device->a_noun, weft_vendor() ? "this process uses" : "WEFT_ACCELERATOR chooses",
        other->device->noun);
}

static weft_status find_devices(int device, const weft_ccl_ops **vendor)
{
    int count;

    *vendor = &weft_nccl_ops;
    const weft_error no_gpu = weft_error_capture((*vendor)->device->start(&count));
    if (no_gpu.status == WEFT_OK || no_gpu.status == WEFT_ERR_FORKED)
        return WEFT_OK;
    *vendor = &weft_hccl_ops;
    if ((*vendor)->device->start(&count) == WEFT_OK)
        return WEFT_OK;
    return weft_fail(WEFT_ERR_INVALID, "device is %d, but there is no GPU: %s; and no NPU: %s",
                     device, no_gpu.message, weft_last_error());
}

weft_status weft_vendor_open(int device)
{
    const weft_ccl_ops *vendor = weft_vendor();

    if (!vendor)
        WEFT_TRY(weft_vendor_read_setting(&vendor));
    if (!vendor)
        WEFT_TRY(find_devices(device, &vendor));
    return use(vendor, device);
}

static weft_status wrap(const weft_ccl_ops *vendor, int device, void *handle, weft_stream **stream)
{
    WEFT_TRY(use(vendor, device));
    return weft_stream_wrap((weft_device_stream){vendor->device, device, handle},
                            (weft_stream_owner){0}, stream);
}

static void *handle_of(const weft_ccl_ops *vendor, const weft_stream *stream)
{
    return stream && stream->native.ops == vendor->device ? stream->native.handle : NULL;
}

weft_status weft_stream_wrap_cuda(int device, void *cuda_stream, weft_stream **stream)
{
    return weft_in("stream_wrap_cuda", wrap(&weft_nccl_ops, device, cuda_stream, stream));
}

weft_status weft_stream_wrap_acl(int device, void *acl_stream, weft_stream **stream)
{
    return weft_in("stream_wrap_acl", wrap(&weft_hccl_ops, device, acl_stream, stream));
}

void *weft_stream_cuda(const weft_stream *stream)
{
    return handle_of(&weft_nccl_ops, stream);
}

void *weft_stream_acl(const weft_stream *stream)
{
    return handle_of(&weft_hccl_ops, stream);
}

weft_status weft_nccl_version(int *version)
{
    if (!version)
        return weft_fail(WEFT_ERR_INVALID, "nccl_version: version is NULL");
    return weft_in("nccl_version", weft_nccl_load(version));
}

weft_status weft_hccl_version(int *version)
{
    int features;

    if (!version)
        return weft_fail(WEFT_ERR_INVALID, "hccl_version: version is NULL");
    WEFT_TRY(weft_in("hccl_version", weft_hccl_load(&features)));
    *version = (int)weft_hccl.HcclGetCommConfigCapability();
    return WEFT_OK;
}
