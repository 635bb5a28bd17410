/* What PyTorch's NCCL back end calls and weft does not, so that a benchmark can set the two side by
 * side on the mock. */
#include "../mock/communicator.h"

#include <unistd.h>

enum { POLL_US = 100 };

ncclResult_t ncclCommCount(ncclComm_t comm, int *count)
{
    *count = comm->size;
    return ncclSuccess;
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int *rank)
{
    *rank = comm->rank;
    return ncclSuccess;
}

/* Unlike the abort, it lets the kernels end. */
ncclResult_t ncclCommDestroy(ncclComm_t comm)
{
    while (comm->activity.jobs > 0 || comm->activity.kernels > 0)
        usleep(POLL_US);
    return ncclCommAbort(comm);
}
