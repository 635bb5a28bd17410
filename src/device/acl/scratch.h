/* Device memory that is allocated and freed in stream order, which ACL lacks: aclrtFree frees at
 * once, even under a running kernel. All calls need the device entered. */
#ifndef WEFT_DEVICE_ACL_SCRATCH_H
#define WEFT_DEVICE_ACL_SCRATCH_H

#include "device/device.h"

weft_status weft_acl_scratch_alloc(weft_device_stream stream, size_t bytes, void **memory);
void weft_acl_scratch_free(weft_device_stream stream, void *memory);

/* Returns to ACL the blocks that no stream needs any more. */
void weft_acl_scratch_trim(int device);

#endif
