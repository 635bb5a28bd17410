/* The part of HCCL that weft uses, so that building needs no CANN. tests/npu/headers_test.py
 * compares it with the real headers. */
#ifndef WEFT_CCL_HCCL_API_H
#define WEFT_CCL_HCCL_API_H

#include "device/acl/api.h"

#define HCCL_ROOT_INFO_BYTES 4108
#define HCCL_COMM_CONFIG_MAGIC_WORD 0xf0f0f0f0U
#define HCCL_COMM_BUFFSIZE_CONFIG_NOT_SET 0xffffffffU
#define HCCL_COMM_DETERMINISTIC_CONFIG_NOT_SET 0xffffffffU

typedef void *HcclComm;

typedef struct {
    char internal[HCCL_ROOT_INFO_BYTES];
} HcclRootInfo;

/* Version 1. HCCL reads only the fields of the stated version. */
typedef struct {
    size_t size;
    uint32_t magic;
    uint32_t version;
    uint64_t reserved;
    uint32_t hcclBufferSize; /* in MB */
    uint32_t hcclDeterministic;
} HcclCommConfig;

typedef enum {
    HCCL_SUCCESS = 0,
    HCCL_E_MEMORY = 3,
    HCCL_E_TIMEOUT = 9,
    HCCL_E_TCP_CONNECT = 11,
    HCCL_E_ROCE_TRANSFER = 14,
    HCCL_E_RUNTIME = 15,
    HCCL_E_AGAIN = 20,
    HCCL_E_REMOTE = 21,
    HCCL_E_OOM = 24,
} HcclResult;

typedef enum {
    HCCL_REDUCE_SUM = 0,
    HCCL_REDUCE_PROD = 1,
    HCCL_REDUCE_MAX = 2,
    HCCL_REDUCE_MIN = 3,
} HcclReduceOp;

typedef enum {
    HCCL_DATA_TYPE_INT8 = 0,
    HCCL_DATA_TYPE_INT16 = 1,
    HCCL_DATA_TYPE_INT32 = 2,
    HCCL_DATA_TYPE_FP16 = 3,
    HCCL_DATA_TYPE_FP32 = 4,
    HCCL_DATA_TYPE_INT64 = 5,
    HCCL_DATA_TYPE_UINT64 = 6,
    HCCL_DATA_TYPE_FP64 = 10,
    HCCL_DATA_TYPE_BFP16 = 11,
} HcclDataType;

typedef enum {
    HCCL_SEND = 0,
    HCCL_RECV = 1,
} HcclSendRecvType;

typedef struct {
    HcclSendRecvType sendRecvType;
    void *buf;
    uint64_t count;
    HcclDataType dataType;
    uint32_t remoteRank;
} HcclSendRecvItem;

const char *HcclGetErrorString(HcclResult result);
uint32_t HcclGetCommConfigCapability(void);
HcclResult HcclGetRootInfo(HcclRootInfo *info);
HcclResult HcclCommInitRootInfoConfig(uint32_t size, const HcclRootInfo *info, uint32_t rank,
                                      const HcclCommConfig *config, HcclComm *comm);
HcclResult HcclGetCommAsyncError(HcclComm comm, HcclResult *error);
HcclResult HcclCommDestroy(HcclComm comm);

HcclResult HcclBroadcast(void *data, uint64_t count, HcclDataType type, uint32_t root,
                         HcclComm comm, aclrtStream stream);
HcclResult HcclReduce(void *src, void *dst, uint64_t count, HcclDataType type, HcclReduceOp op,
                      uint32_t root, HcclComm comm, aclrtStream stream);
HcclResult HcclAllReduce(void *src, void *dst, uint64_t count, HcclDataType type, HcclReduceOp op,
                         HcclComm comm, aclrtStream stream);
HcclResult HcclReduceScatter(void *src, void *dst, uint64_t count, HcclDataType type,
                             HcclReduceOp op, HcclComm comm, aclrtStream stream);
HcclResult HcclAllGather(void *src, void *dst, uint64_t count, HcclDataType type, HcclComm comm,
                         aclrtStream stream);
HcclResult HcclAlltoAll(const void *src, uint64_t src_count, HcclDataType src_type, const void *dst,
                        uint64_t dst_count, HcclDataType dst_type, HcclComm comm,
                        aclrtStream stream);
HcclResult HcclAlltoAllV(const void *src, const void *src_counts, const void *src_offsets,
                         HcclDataType src_type, const void *dst, const void *dst_counts,
                         const void *dst_offsets, HcclDataType dst_type, HcclComm comm,
                         aclrtStream stream);
/* CANN 8.1 lacks this one. */
HcclResult HcclAlltoAllVC(const void *src, const void *matrix, HcclDataType src_type,
                          const void *dst, HcclDataType dst_type, HcclComm comm,
                          aclrtStream stream);
HcclResult HcclSend(void *data, uint64_t count, HcclDataType type, uint32_t peer, HcclComm comm,
                    aclrtStream stream);
HcclResult HcclRecv(void *data, uint64_t count, HcclDataType type, uint32_t peer, HcclComm comm,
                    aclrtStream stream);
HcclResult HcclBatchSendRecv(HcclSendRecvItem *items, uint32_t count, HcclComm comm,
                             aclrtStream stream);

#endif
