/* Enough of graphs to put streams into capture. A device has one capture at a time. */
#ifndef WEFT_NPU_MOCK_CAPTURE_H
#define WEFT_NPU_MOCK_CAPTURE_H

#include "device.h"

/* For copies that the host waits for. A refusal spoils the current device's capture. */
aclError check_capture_mode(void);

bool is_capturing(const npu *device);

#endif
