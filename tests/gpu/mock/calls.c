/* NCCL's collectives, sends and receives. */
#include "communicator.h"

enum { EVERYONE = -1 };

/* Any collective: who sends, who receives, and which side has a block for each rank. */
typedef struct pattern {
    int giver, taker;
    bool scatters, gathers, reduces;
    ncclRedOp_t op;
} pattern;

static size_t width_of(ncclDataType_t type)
{
    return number_type_of(type).width;
}

static bool includes(int participants, int rank)
{
    return participants == EVERYONE || participants == rank;
}

static ncclResult_t collective(pattern how, const void *input, void *output, size_t count,
                               ncclDataType_t type, ncclComm_t comm, cudaStream_t stream)
{
    const size_t bytes = count * width_of(type);
    kernel *job = begin_call(comm, stream);
    const int rank = comm->rank;

    if (width_of(type) == 0 || how.op >= ncclNumOps || how.giver >= comm->size ||
        how.taker >= comm->size)
        return end_call(warn(ncclInvalidArgument, "a bad type, reduction or root"));
    if (count == 0)
        return end_call(ncclSuccess);

    char *src = includes(how.giver, rank) ? host_address(input, comm->device) : NULL;
    char *dst = includes(how.taker, rank) ? host_address(output, comm->device) : NULL;
    if (dst && how.reduces) {
        char *inputs = zeroed(bytes * (size_t)comm->size);
        kernel_add_reduction(job, (reduction){dst, inputs, count, comm->size, number_type_of(type),
                                              (reduction_op)how.op});
        dst = inputs;
    }
    for (int peer = 0; peer < comm->size; peer++) {
        const size_t block = (size_t)peer * bytes;
        if (src && includes(how.taker, peer))
            kernel_add_transfer(job, (transfer){&comm->fabric->pipes[rank][peer], .sends = true,
                                                .data = src + (how.scatters ? block : 0), bytes});
        if (dst && includes(how.giver, peer))
            kernel_add_transfer(
                job, (transfer){&comm->fabric->pipes[peer][rank],
                                .data = dst + (how.gathers || how.reduces ? block : 0), bytes});
    }
    return end_call(ncclSuccess);
}

ncclResult_t ncclBroadcast(const void *src, void *dst, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream)
{
    return collective((pattern){root, EVERYONE}, src, dst, count, type, comm, stream);
}

ncclResult_t ncclReduce(const void *src, void *dst, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream)
{
    const pattern how = {EVERYONE, root, .reduces = true, op};
    return collective(how, src, dst, count, type, comm, stream);
}

ncclResult_t ncclAllReduce(const void *src, void *dst, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream)
{
    return ncclReduce(src, dst, count, type, op, EVERYONE, comm, stream);
}

ncclResult_t ncclReduceScatter(const void *src, void *dst, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream)
{
    const pattern how = {EVERYONE, EVERYONE, .scatters = true, .reduces = true, op};
    return collective(how, src, dst, count, type, comm, stream);
}

ncclResult_t ncclAllGather(const void *src, void *dst, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream)
{
    const pattern how = {EVERYONE, EVERYONE, .gathers = true};
    return collective(how, src, dst, count, type, comm, stream);
}

#if MOCK_VERSION >= NCCL_VERSION(2, 28, 3)
ncclResult_t ncclAlltoAll(const void *src, void *dst, size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream)
{
    const pattern how = {EVERYONE, EVERYONE, .scatters = true, .gathers = true};

    mock.native_all_to_alls++;
    return collective(how, src, dst, count, type, comm, stream);
}
#endif

static ncclResult_t point_to_point(bool sends, const void *data, size_t bytes, int peer,
                                   ncclComm_t comm, cudaStream_t stream)
{
    kernel *job = begin_call(comm, stream);

    if (peer < 0 || peer >= comm->size)
        return end_call(warn(ncclInvalidArgument, "a bad peer"));
    if (is_due(&mock.failing_transfer))
        return end_call(warn(ncclSystemError, "a transfer was told to fail"));
    byte_pipe *pipe = &comm->fabric->pipes[sends ? comm->rank : peer][sends ? peer : comm->rank];
    kernel_add_transfer(job,
                        (transfer){pipe, sends, true, host_address(data, comm->device), bytes});
    return end_call(ncclSuccess);
}

ncclResult_t ncclSend(const void *src, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream)
{
    return point_to_point(true, src, count * width_of(type), peer, comm, stream);
}

ncclResult_t ncclRecv(void *dst, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream)
{
    return point_to_point(false, dst, count * width_of(type), peer, comm, stream);
}
