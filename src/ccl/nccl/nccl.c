/* weft's calls as NCCL's. Whatever is only moved travels as bytes. */
#include "base/dtype.h"
#include "ccl/nccl/communicator.h"
#include "device/cuda/driver.h"

#define NO_TYPE ((ncclDataType_t) - 1)
#define NO_OP ncclNumOps

static ncclDataType_t type_of(weft_dtype dtype)
{
    static const struct {
        weft_dtype dtype;
        ncclDataType_t type;
    } types[] = {
        {WEFT_BOOL, ncclUint8},        {WEFT_INT8, ncclInt8},       {WEFT_UINT8, ncclUint8},
        {WEFT_INT32, ncclInt32},       {WEFT_UINT32, ncclUint32},   {WEFT_INT64, ncclInt64},
        {WEFT_UINT64, ncclUint64},     {WEFT_FLOAT16, ncclFloat16}, {WEFT_FLOAT32, ncclFloat32},
        {WEFT_BFLOAT16, ncclBfloat16}, {WEFT_FLOAT64, ncclFloat64}};

    for (size_t i = 0; i < WEFT_COUNT_OF(types); i++)
        if (types[i].dtype == dtype)
            return types[i].type;
    return NO_TYPE;
}

static ncclRedOp_t op_of(weft_op op, weft_dtype dtype, int size)
{
    /* For numbers, and for bool, where "any" is the maximum and "all" the minimum. */
    static const ncclRedOp_t ops[WEFT_OP_END][2] = {
        [WEFT_SUM] = {ncclSum, ncclMax},  [WEFT_PRODUCT] = {ncclProd, ncclMin},
        [WEFT_MIN] = {ncclMin, ncclMin},  [WEFT_MAX] = {ncclMax, ncclMax},
        [WEFT_AVG] = {ncclAvg, NO_OP},    [WEFT_BIT_AND] = {NO_OP, ncclMin},
        [WEFT_BIT_OR] = {NO_OP, ncclMax}, [WEFT_BIT_XOR] = {NO_OP, NO_OP}};

    /* On one rank, ncclAvg leaves the last elements unwritten before NCCL 2.29.7. */
    return ops[op == WEFT_AVG && size == 1 ? WEFT_SUM : op][dtype == WEFT_BOOL];
}

static weft_status check_op(weft_op op, weft_dtype dtype, int size)
{
    const ncclDataType_t type = type_of(dtype);
    const char *lack = NULL;

    if (type == NO_TYPE)
        lack = "reductions of that type";
    else if (op_of(op, dtype, size) == NO_OP)
        lack = "bitwise reductions";
    else if (op_of(op, dtype, size) == ncclAvg && type <= ncclUint64)
        lack = "exact average of integers, since its sum wraps: add in a wider type, and divide";
    return lack ? weft_fail(WEFT_ERR_INVALID, "op is %s for %s on a GPU, but NCCL has no %s",
                            weft_op_name(op), weft_dtype_name(dtype), lack)
                : WEFT_OK;
}

typedef struct collective {
    const weft_call *call;
    int rank, size;
    cudaStream_t stream;
    const char *src; /* the call's, unless scratch memory stands in for a list */
    char *dst;
    weft_span sent[WEFT_MAX_RANKS], received[WEFT_MAX_RANKS];
} collective;

static weft_status send_bytes(const void *data, size_t bytes, int peer, ncclComm_t comm,
                              cudaStream_t stream)
{
    return bytes > 0 ? WEFT_NCCL(ncclSend, data, bytes, ncclUint8, peer, comm, stream) : WEFT_OK;
}

static weft_status receive_bytes(void *data, size_t bytes, int peer, ncclComm_t comm,
                                 cudaStream_t stream)
{
    return bytes > 0 ? WEFT_NCCL(ncclRecv, data, bytes, ncclUint8, peer, comm, stream) : WEFT_OK;
}

/* Computed as numbers, since the base may be NULL where a block is empty. */
static char *at(const char *base, weft_span span)
{
    return (char *)((uintptr_t)base + span.start);
}

static weft_status exchange_blocks(ncclComm_t comm, const collective *c)
{
    for (int peer = 0; peer < c->size; peer++) {
        const weft_span out = c->sent[peer], in = c->received[peer];
        WEFT_TRY(send_bytes(at(c->src, out), out.count, peer, comm, c->stream));
        WEFT_TRY(receive_bytes(at(c->dst, in), in.count, peer, comm, c->stream));
    }
    return WEFT_OK;
}

static weft_status broadcast_each_block(ncclComm_t comm, const collective *c)
{
    for (int root = 0; root < c->size; root++) {
        const weft_span block = c->received[root];
        char *dst = at(c->dst, block);
        if (block.count > 0)
            WEFT_TRY(WEFT_NCCL(ncclBroadcast, root == c->rank ? c->src : dst, dst, block.count,
                               ncclUint8, root, comm, c->stream));
    }
    return WEFT_OK;
}

static weft_status reduce_each_block(ncclComm_t comm, const collective *c)
{
    const weft_call *call = c->call;

    for (int root = 0; root < c->size; root++)
        if (call->table[root] > 0)
            WEFT_TRY(WEFT_NCCL(ncclReduce, at(c->src, c->sent[root]),
                               root == c->rank ? c->dst : NULL, (size_t)call->table[root],
                               type_of(call->dtype), op_of(call->op, call->dtype, c->size), root,
                               comm, c->stream));
    return WEFT_OK;
}

static weft_status issue_collective(ncclComm_t comm, const void *context)
{
    const collective *c = context;
    const weft_call *call = c->call;
    const size_t count = call->count, bytes = count * weft_dtype_size(call->dtype);
    const ncclDataType_t type = type_of(call->dtype);
    const ncclRedOp_t op = op_of(call->op, call->dtype, c->size);

    switch (call->kind) {
    case WEFT_CALL_BROADCAST:
        return WEFT_NCCL(ncclBroadcast, c->dst, c->dst, bytes, ncclUint8, call->root, comm,
                         c->stream);
    case WEFT_CALL_ALL_REDUCE:
        return WEFT_NCCL(ncclAllReduce, c->src, c->dst, count, type, op, comm, c->stream);
    case WEFT_CALL_REDUCE:
        return WEFT_NCCL(ncclReduce, c->src, c->dst, count, type, op, call->root, comm, c->stream);
    case WEFT_CALL_REDUCE_SCATTER:
        return WEFT_NCCL(ncclReduceScatter, c->src, c->dst, count, type, op, comm, c->stream);
    case WEFT_CALL_ALL_GATHER:
        return WEFT_NCCL(ncclAllGather, c->src, c->dst, bytes, ncclUint8, comm, c->stream);
    case WEFT_CALL_ALL_GATHER_V:
        return broadcast_each_block(comm, c);
    case WEFT_CALL_REDUCE_SCATTER_V:
        return reduce_each_block(comm, c);
    default:
        if (call->kind == WEFT_CALL_ALL_TO_ALL && weft_nccl_library.ncclAlltoAll)
            return WEFT_NCCL(ncclAlltoAll, c->src, c->dst, bytes, ncclUint8, comm, c->stream);
        return exchange_blocks(comm, c);
    }
}

static weft_status launch_and_await(weft_communicator *self, const collective *c)
{
    WEFT_TRY(weft_communicator_launch(self, issue_collective, c));
    return weft_communicator_await(self, c->call->timeout_ms);
}

/* Copies a list's blocks to or from `packed`. */
static weft_status copy_blocks(const collective *c, CUdeviceptr packed, size_t bytes, bool packs)
{
    for (int i = 0; i < c->size; i++, packed += bytes) {
        const CUdeviceptr block = (uintptr_t)c->call->blocks[i].data;
        WEFT_TRY(WEFT_CUDA(cuMemcpyDtoDAsync, packs ? packed : block, packs ? block : packed, bytes,
                           c->stream));
    }
    return WEFT_OK;
}

/* Others may have one buffer where this rank has a list, and NCCL needs one call of all. */
static weft_status launch_packed(weft_communicator *self, collective *c)
{
    const size_t bytes = c->call->count * weft_dtype_size(c->call->dtype);
    const bool scatters = weft_shape_of(c->call)->scatters;
    CUdeviceptr packed;

    WEFT_TRY(WEFT_CUDA(cuMemAllocAsync, &packed, bytes * (size_t)c->size, c->stream));
    if (scatters)
        c->src = (const char *)(uintptr_t)packed;
    else
        c->dst = (char *)(uintptr_t)packed;

    weft_status status = scatters ? copy_blocks(c, packed, bytes, true) : WEFT_OK;
    if (status == WEFT_OK)
        status = launch_and_await(self, c);
    if (status == WEFT_OK && !scatters)
        status = copy_blocks(c, packed, bytes, false);
    weft_driver.cuMemFreeAsync(packed, c->stream);
    return status;
}

/* Such a call is not passed on, because NCCL 2.28 leaks memory for a group without calls. */
static bool moves_nothing(const collective *c)
{
    for (int peer = 0; peer < c->size; peer++)
        if (c->sent[peer].count > 0 || c->received[peer].count > 0)
            return false;
    return true;
}

static weft_status launch(weft_communicator *self, const weft_call *call, weft_device_stream stream)
{
    const bool packs = call->blocks && (call->kind == WEFT_CALL_ALL_GATHER ||
                                        call->kind == WEFT_CALL_REDUCE_SCATTER);
    CUstreamCaptureMode outer;
    collective c; /* not zeroed, for its size */

    c.call = call;
    c.rank = self->setup.rank;
    c.size = self->setup.size;
    c.stream = stream.handle;
    c.src = call->src;
    c.dst = call->dst;
    weft_call_spans(call, c.rank, c.size, c.sent, c.received);
    if (moves_nothing(&c))
        return WEFT_OK;

    WEFT_TRY(weft_driver_enter(stream.device, &outer));
    return weft_driver_leave(outer, packs ? launch_packed(self, &c) : launch_and_await(self, &c));
}

typedef struct transfers {
    const weft_p2p_op *ops;
    size_t count;
    int peer, other; /* in the group, and in the communicator */
    cudaStream_t stream;
} transfers;

static weft_status issue_transfers(ncclComm_t comm, const void *context)
{
    const transfers *batch = context;

    for (const weft_p2p_op *op = batch->ops; op < batch->ops + batch->count; op++) {
        const size_t bytes = op->peer == batch->peer ? weft_buffer_bytes(op->buffer) : 0;
        WEFT_TRY(op->kind == WEFT_SEND
                     ? send_bytes(op->buffer.data, bytes, batch->other, comm, batch->stream)
                     : receive_bytes(op->buffer.data, bytes, batch->other, comm, batch->stream));
    }
    return WEFT_OK;
}

static weft_status start_transfers(weft_communicator *self, const weft_p2p_op *ops, size_t count,
                                   int peer, weft_device_stream stream)
{
    const transfers batch = {ops, count, peer, 1 - self->setup.rank, stream.handle};
    CUstreamCaptureMode outer;

    WEFT_TRY(weft_driver_enter(stream.device, &outer));
    return weft_driver_leave(outer, weft_communicator_launch(self, issue_transfers, &batch));
}

const weft_ccl_ops weft_nccl = {
    .load = weft_nccl_load,
    .check_op = check_op,
    .make_id = weft_communicator_make_id,
    .open = weft_communicator_open,
    .query = weft_communicator_query,
    .await = weft_communicator_await,
    .launch = launch,
    .start_transfers = start_transfers,
    .launches_overlap = weft_communicator_launches_overlap,
    .leave = weft_communicator_leave,
    .is_ending = weft_communicator_is_ending,
    .close = weft_communicator_close,
};
