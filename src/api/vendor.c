/* The choice of the accelerator, and the public calls that name a vendor. */
#include "api/internal.h"
#include "ccl/nccl/library.h"
#include "device/cuda/driver.h"

#include <weft/gpu.h>

const weft_ccl_ops *weft_vendor_choose(void)
{
    return &weft_nccl_ops;
}

weft_status weft_stream_wrap_cuda(int device, void *cuda_stream, weft_stream **stream)
{
    const weft_device_stream native = {&weft_cuda_ops, device, cuda_stream};
    return weft_in("stream_wrap_cuda", weft_stream_wrap(native, stream));
}

void *weft_stream_cuda(const weft_stream *stream)
{
    return stream ? stream->native.handle : NULL;
}

weft_status weft_nccl_version(int *version)
{
    if (!version)
        return weft_fail(WEFT_ERR_INVALID, "nccl_version: version is NULL");
    return weft_in("nccl_version", weft_nccl_load(version));
}
