/* What the tests and the mock use of ACL and HCCL, beyond the library's part of them.
 * tests/npu/headers_test.py compares it with the real headers. */
#ifndef WEFT_NPU_MOCK_API_H
#define WEFT_NPU_MOCK_API_H

#include "ccl/hccl/api.h"

typedef void (*aclrtHostFunc)(void *data);

typedef enum {
    ACL_HBM_MEM = 1,
} aclrtMemAttr;

#define ACL_ERROR_UNINITIALIZE 100001
#define ACL_ERROR_RT_PARAM_INVALID 107000
#define ACL_ERROR_RT_INVALID_DEVICEID 107001
#define ACL_ERROR_RT_CONTEXT_NULL 107002
#define ACL_ERROR_RT_STREAM_SUBSCRIBE 107011
#define ACL_ERROR_RT_THREAD_SUBSCRIBE 107012
#define ACL_ERROR_RT_STREAM_NO_CB_REG 107015
#define ACL_ERROR_RT_STREAM_ABORT 107023
#define ACL_ERROR_RT_CAPTURE_DEPENDENCY 107024
#define ACL_ERROR_RT_STREAM_CAPTURED 107027
#define ACL_ERROR_RT_EVENT_CAPTURED 107028
#define ACL_ERROR_RT_STREAM_NOT_CAPTURED 107029
#define ACL_ERROR_RT_CAPTURE_MODE_NOT_SUPPORT 107030
#define ACL_ERROR_RT_NO_DEVICE 207004
#define ACL_ERROR_RT_AICPU_EXCEPTION 507018
#define ACL_ERROR_RT_STREAM_SYNC_TIMEOUT 507046

#define ACL_EVENT_CAPTURE_STREAM_PROGRESS 2U
#define ACL_EVENT_TIME_LINE 8U
#define ACL_STREAM_WAIT_VALUE_EQ 1U
#define ACL_MEM_LOCATION_TYPE_UNREGISTERED ((aclrtMemLocationType)2)
#define ACL_MODEL_RI_CAPTURE_STATUS_INVALIDATED ((aclmdlRICaptureStatus)2)

#define HCCL_COMM_DEFAULT_BUFFSIZE 200U
#define HCCL_E_PARA ((HcclResult)1)
#define HCCL_E_PTR ((HcclResult)2)
#define HCCL_E_INTERNAL ((HcclResult)4)
#define HCCL_E_NOT_SUPPORT ((HcclResult)5)
#define HCCL_DATA_TYPE_UINT8 ((HcclDataType)7)
#define HCCL_DATA_TYPE_UINT16 ((HcclDataType)8)
#define HCCL_DATA_TYPE_UINT32 ((HcclDataType)9)
#define HCCL_DATA_TYPE_HIF8 ((HcclDataType)14)
#define HCCL_DATA_TYPE_FP8E8M0 ((HcclDataType)17)

aclError aclFinalize(void);
aclError aclrtGetDevice(int32_t *device);
aclError aclrtResetDevice(int32_t device);
aclError aclrtSynchronizeDevice(void);
aclError aclrtGetMemInfo(aclrtMemAttr kind, size_t *available, size_t *total);
aclError aclrtFreeHost(void *memory);

aclError aclrtSynchronizeStream(aclrtStream stream);
aclError aclrtSynchronizeStreamWithTimeout(aclrtStream stream, int32_t timeout_ms);
aclError aclrtDestroyStream(aclrtStream stream);
aclError aclrtSynchronizeEvent(aclrtEvent event);
aclError aclrtDestroyEvent(aclrtEvent event);
aclError aclmdlRICaptureBegin(aclrtStream stream, aclmdlRICaptureMode mode);
aclError aclmdlRICaptureEnd(aclrtStream stream, aclmdlRI *model);

/* CANN 8.1 lacks this one. */
aclError aclrtLaunchHostFunc(aclrtStream stream, aclrtHostFunc function, void *data);

HcclResult HcclScatter(void *src, void *dst, uint64_t count, HcclDataType type, uint32_t root,
                       HcclComm comm, aclrtStream stream);
HcclResult HcclAllGatherV(void *src, uint64_t count, void *dst, const void *counts,
                          const void *offsets, HcclDataType type, HcclComm comm,
                          aclrtStream stream);
HcclResult HcclReduceScatterV(void *src, const void *counts, const void *offsets, void *dst,
                              uint64_t count, HcclDataType type, HcclReduceOp op, HcclComm comm,
                              aclrtStream stream);

/* ---- The mock's own, in every version */

/* Where the host finds these bytes of device memory. */
void *mock_host_address(const void *address, size_t bytes);

/* `function` stands for a user's kernel on that stream. */
aclError mock_launch_kernel(aclrtStream stream, aclrtHostFunc function, void *data);

#endif
