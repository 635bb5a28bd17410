/* The library table for NCCL. Data that is moved but not reduced travels as bytes. */
#include "ccl/nccl/library.h"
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

static weft_status lacks(const char *what)
{
    return weft_fail(WEFT_ERR_INVALID, "NCCL has no %s", what);
}

static weft_status check_op(weft_op op, weft_dtype dtype, int size)
{
    if (type_of(dtype) == NO_TYPE)
        return lacks("reductions of that type");
    if (op_of(op, dtype, size) == NO_OP)
        return lacks("bitwise reductions");
    if (op_of(op, dtype, size) == ncclAvg && type_of(dtype) <= ncclUint64)
        return lacks(
            "exact average of integers, since its sum wraps: add in a wider type, and divide");
    return WEFT_OK;
}

static weft_status transfer(weft_p2p_kind kind, void *data, size_t bytes, int peer, ncclComm_t comm,
                            cudaStream_t stream)
{
    if (bytes == 0)
        return WEFT_OK;
    return kind == WEFT_SEND ? WEFT_NCCL(ncclSend, data, bytes, ncclUint8, peer, comm, stream)
                             : WEFT_NCCL(ncclRecv, data, bytes, ncclUint8, peer, comm, stream);
}

static weft_status exchange_blocks(ncclComm_t comm, const weft_ccl_collective *c)
{
    for (int peer = 0; peer < c->comm->size; peer++) {
        const weft_span out = c->sent[peer], in = c->received[peer];
        WEFT_TRY(transfer(WEFT_SEND, weft_ccl_block(c->src, out), out.count, peer, comm,
                          c->stream.handle));
        WEFT_TRY(transfer(WEFT_RECV, weft_ccl_block(c->dst, in), in.count, peer, comm,
                          c->stream.handle));
    }
    return WEFT_OK;
}

static weft_status broadcast_each_block(ncclComm_t comm, const weft_ccl_collective *c)
{
    for (int root = 0; root < c->comm->size; root++) {
        const weft_span block = c->received[root];
        char *dst = weft_ccl_block(c->dst, block);
        if (block.count > 0)
            WEFT_TRY(WEFT_NCCL(ncclBroadcast, root == c->comm->rank ? c->src : dst, dst,
                               block.count, ncclUint8, root, comm, c->stream.handle));
    }
    return WEFT_OK;
}

static weft_status reduce_each_block(ncclComm_t comm, const weft_ccl_collective *c)
{
    const weft_call *call = c->call;

    for (int root = 0; root < c->comm->size; root++)
        if (call->table[root] > 0)
            WEFT_TRY(WEFT_NCCL(ncclReduce, weft_ccl_block(c->src, c->sent[root]),
                               root == c->comm->rank ? c->dst : NULL, (size_t)call->table[root],
                               type_of(call->dtype), op_of(call->op, call->dtype, c->comm->size),
                               root, comm, c->stream.handle));
    return WEFT_OK;
}

static weft_status issue_collective(ncclComm_t comm, const weft_ccl_collective *c)
{
    cudaStream_t stream = c->stream.handle;
    const weft_call *call = c->call;
    const size_t count = call->count, bytes = count * weft_dtype_size(call->dtype);
    const ncclDataType_t type = type_of(call->dtype);
    const ncclRedOp_t op = op_of(call->op, call->dtype, c->comm->size);

    switch (call->kind) {
    case WEFT_CALL_BROADCAST:
        return WEFT_NCCL(ncclBroadcast, c->dst, c->dst, bytes, ncclUint8, call->root, comm, stream);
    case WEFT_CALL_ALL_REDUCE:
        return WEFT_NCCL(ncclAllReduce, c->src, c->dst, count, type, op, comm, stream);
    case WEFT_CALL_REDUCE:
        return WEFT_NCCL(ncclReduce, c->src, c->dst, count, type, op, call->root, comm, stream);
    case WEFT_CALL_REDUCE_SCATTER:
        return WEFT_NCCL(ncclReduceScatter, c->src, c->dst, count, type, op, comm, stream);
    case WEFT_CALL_ALL_GATHER:
        return WEFT_NCCL(ncclAllGather, c->src, c->dst, bytes, ncclUint8, comm, stream);
    case WEFT_CALL_ALL_GATHER_V:
        return broadcast_each_block(comm, c);
    case WEFT_CALL_REDUCE_SCATTER_V:
        return reduce_each_block(comm, c);
    default:
        if (call->kind == WEFT_CALL_ALL_TO_ALL && weft_nccl_library.ncclAlltoAll)
            return WEFT_NCCL(ncclAlltoAll, c->src, c->dst, bytes, ncclUint8, comm, stream);
        return exchange_blocks(comm, c);
    }
}

static weft_status start_group(void)
{
    return weft_nccl_check("ncclGroupStart", weft_nccl_library.ncclGroupStart());
}

/* Also follows a failure: an open group would swallow this thread's later calls, even PyTorch's. */
static weft_status end_group(weft_status status)
{
    const ncclResult_t ended = weft_nccl_library.ncclGroupEnd();
    return status != WEFT_OK ? status : weft_nccl_check("ncclGroupEnd", ended);
}

static weft_status launch(const weft_ccl_collective *c)
{
    if (weft_ccl_moves_nothing(c)) /* NCCL leaks memory for an empty group */
        return WEFT_OK;
    WEFT_TRY(start_group());
    return end_group(issue_collective(c->comm->handle, c));
}

static weft_status launch_batch(const weft_ccl_comm *comm, const weft_ccl_batch *batch)
{
    const weft_p2p_op *const end = batch->ops + batch->count;
    weft_status status = WEFT_OK;

    WEFT_TRY(start_group());
    for (const weft_p2p_op *op = batch->ops; op < end && status == WEFT_OK; op++)
        if (weft_ccl_batch_has(batch, op))
            status = transfer(op->kind, op->buffer.data, weft_buffer_bytes(op->buffer),
                              1 - comm->rank, comm->handle, batch->stream.handle);
    return end_group(status);
}

static weft_status get_unique_id(int device, void *id, uint64_t timeout_ms)
{
    (void)device, (void)timeout_ms;
    return WEFT_NCCL(ncclGetUniqueId, id);
}

static weft_status init(weft_ccl_comm *comm, const void *id)
{
    ncclConfig_t config = WEFT_NCCL_CONFIG(false);
    int version;

    WEFT_TRY(weft_nccl_load(&version));
    const ncclResult_t result = weft_nccl_library.ncclCommInitRankConfig(
        (ncclComm_t *)&comm->handle, comm->size, *(const ncclUniqueId *)id, comm->rank, &config);
    const bool is_blocking = result == ncclSuccess; /* NCCL_COMM_BLOCKING overrides the config */
    /* Before 2.27 a thread has room for one unfinished group. */
    comm->launches_overlap = !is_blocking && version >= NCCL_VERSION(2, 27, 0);
    comm->needs_revoke = is_blocking && weft_nccl_library.ncclCommRevoke;
    return weft_nccl_check("ncclCommInitRankConfig", result);
}

static weft_status query(void *handle, bool *is_busy)
{
    ncclResult_t state = ncclSuccess;
    const ncclResult_t asked = weft_nccl_library.ncclCommGetAsyncError(handle, &state);
    const weft_status status =
        weft_nccl_check("the communicator", asked != ncclSuccess ? asked : state);

    *is_busy = state == ncclInProgress;
    return state == ncclRemoteError ? WEFT_ERR_PEER_LOST : status;
}

static weft_status finalize(void *handle)
{
    return WEFT_NCCL(ncclCommFinalize, handle);
}

static void revoke_comm(void *handle)
{
    weft_nccl_library.ncclCommRevoke(handle, 0);
}

/* This also ends a healthy communicator, because ncclCommDestroy may wait for the peers. */
static void abort_comm(void *handle)
{
    weft_nccl_library.ncclCommAbort(handle);
}

const weft_ccl_ops weft_nccl_ops = {
    .name = "NCCL",
    .device = &weft_cuda_ops,
    .id_bytes = sizeof(ncclUniqueId),
    .load = weft_nccl_load,
    .version_text = weft_nccl_version_text,
    .check_op = check_op,
    .get_unique_id = get_unique_id,
    .init = init,
    .launch = launch,
    .launch_batch = launch_batch,
    .query = query,
    .finalize = finalize,
    .revoke = revoke_comm,
    .abort = abort_comm,
};
