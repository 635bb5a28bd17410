/* Makes a stream wait for a word of host memory, in a CANN that lacks aclrtValueWait. */
#ifndef WEFT_DEVICE_ACL_CALLBACKS_H
#define WEFT_DEVICE_ACL_CALLBACKS_H

#include "device/device.h"

#include <stdatomic.h>

/* The stream waits until `*word` is at least `value`. This needs the device entered. */
weft_status weft_acl_callback_wait(weft_device_stream stream, const _Atomic uint64_t *word,
                                   uint64_t value);

/* Briefly waits for idle threads to leave ACL, because torch_npu resets the devices at exit. */
void weft_acl_callbacks_finish(void);

#endif
