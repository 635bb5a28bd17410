/* Communicators and groups. */
#include "communicator.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { LATE_US = 100 };

static _Atomic(ncclComm_t) communicators;
static _Atomic(const char *) last_error = "";

static _Thread_local struct {
    int depth;
    ncclResult_t result;
    ncclComm_t comm;
    CUstream stream;
    kernel *kernel;
    ncclComm_t last; /* of this thread's last group */
} group;

ncclResult_t warn(ncclResult_t result, const char *reason)
{
    last_error = reason;
    return result;
}

ncclResult_t ncclGetVersion(int *version)
{
    *version = MOCK_VERSION;
    return ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t result)
{
    return result == ncclRemoteError ? "remote error" : "an error of the mock's";
}

const char *ncclGetLastError(ncclComm_t comm)
{
    (void)comm;
    return last_error;
}

static void take(ncclComm_t comm)
{
    if (comm->freed)
        misuse("a communicator was used after its abort");
    if (atomic_exchange(&comm->busy, true))
        misuse("two threads are using one communicator");
}

/* Runs `job` on this thread, or else on a new one. */
static ncclResult_t progress(ncclComm_t comm, void *(*job)(void *), bool blocks)
{
    comm->state = ncclInProgress;
    comm->activity.jobs++;
    if (blocks) {
        job(comm);
        return comm->state;
    }
    mock.nccl_threads++;
    run_detached(job, comm);
    return ncclInProgress;
}

static void *finish_job(ncclComm_t comm, ncclResult_t result)
{
    comm->state = result;
    comm->activity.jobs--;
    return NULL;
}

/* The id is the /proc path of an open memfd, so no file needs a name. */
ncclResult_t ncclGetUniqueId(ncclUniqueId *id)
{
    const int fd = memfd_create("mock", MFD_CLOEXEC);

    if (fd < 0 || ftruncate(fd, sizeof(fabric)) != 0)
        return ncclSystemError;
    snprintf(id->internal, sizeof id->internal, "/proc/%d/fd/%d", getpid(), fd);
    return ncclSuccess;
}

/* NCCL tells hosts apart by NCCL_HOSTID, if that is set. */
static void *connect_ranks(void *context)
{
    ncclComm_t comm = context;
    __typeof__(*comm->fabric->locations) *locations = comm->fabric->locations;
    const char *host = getenv("NCCL_HOSTID");

    snprintf(locations[comm->rank].host, sizeof locations->host, "%s", host ? host : "");
    locations[comm->rank].device = comm->device;
    comm->fabric->arrived++;
    while (comm->fabric->arrived < comm->size)
        if (usleep(LATE_US), comm->activity.aborted)
            return finish_job(comm, ncclRemoteError);
    for (int rank = 0; rank < comm->size; rank++)
        for (int other = 0; other < rank; other++)
            if (memcmp(&locations[rank], &locations[other], sizeof *locations) == 0)
                return finish_job(comm, warn(ncclInvalidUsage, "Duplicate GPU detected"));
    for (int rank = 0; rank < comm->size; rank++)
        if (strcmp(locations[rank].host, locations[comm->rank].host) != 0)
            comm->fabric->pipes[comm->rank][rank].remote_sender = getpid();
    return finish_job(comm, ncclSuccess);
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t *config)
{
    if (config->magic != 0xcafebeef || size > DEVICES || rank < 0 || rank >= size)
        return warn(ncclInvalidArgument, "a bad configuration or rank");
    if (is_any_capturing())
        return warn(ncclUnhandledCudaError, "operation not permitted when stream is capturing");
    const char *setting = getenv("NCCL_COMM_BLOCKING");
    const bool blocking = setting ? *setting == '1' : config->blocking != 0;
    const int fd = open(id.internal, O_RDWR | O_CLOEXEC);
    void *shared = mmap(NULL, sizeof(fabric), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (fd < 0 || close(fd) != 0 || shared == MAP_FAILED)
        return warn(ncclRemoteError, "the id's maker is gone");

    *comm = zeroed(sizeof **comm);
    **comm = (struct ncclComm){rank, size, current_device(), blocking, shared};
    (*comm)->next = atomic_exchange(&communicators, *comm);
    mock.communicators++;
    return progress(*comm, connect_ranks, blocking);
}

static ncclResult_t state_of(ncclComm_t comm)
{
    if (comm->state == ncclSuccess && comm->activity.has_lost_peer)
        return warn(ncclRemoteError, "a peer closed its connection");
    return comm->state;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state)
{
    take(comm);
    *state = mock.network_is_down ? warn(ncclRemoteError, "the network is down") : state_of(comm);
    comm->busy = false;
    return ncclSuccess;
}

static void *rest(void *comm)
{
    usleep(LATE_US);
    return finish_job(comm, ncclSuccess);
}

ncclResult_t ncclCommFinalize(ncclComm_t comm)
{
    take(comm);
    const ncclResult_t result = progress(comm, rest, comm->blocking);
    comm->busy = false;
    return result;
}

#if MOCK_VERSION >= NCCL_VERSION(2, 28, 7)
/* Revoking frees nothing, so another thread may be inside NCCL. */
ncclResult_t ncclCommRevoke(ncclComm_t comm, int flags)
{
    if (flags != 0 || atomic_exchange(&comm->revoked, true))
        return ncclInvalidArgument;
    mock.revocations++;
    comm->activity.aborted = true;
    return ncclSuccess;
}
#endif

ncclResult_t ncclCommAbort(ncclComm_t comm)
{
    take(comm);
    comm->freed = true;
    comm->activity.aborted = true;
    while (comm->activity.jobs > 0 || comm->activity.kernels > 0)
        usleep(10 * LATE_US);
    drain_exclusively(comm->device);
    mock.communicators--;
    return ncclSuccess;
}

/* ---- Groups */

static bool is_connected(const kernel *job)
{
    bool connected = true;

    for (const transfer *each = job->transfers; each < job->transfers + job->transfer_count; each++)
        if (each->connects) {
            *(each->sends ? &each->pipe->has_sender : &each->pipe->has_receiver) = true;
            connected &= each->pipe->has_sender && each->pipe->has_receiver;
        }
    return connected;
}

/* The first transfer from one rank to another waits on the host until both have made it. */
static void *launch(void *context)
{
    ncclComm_t comm = context;

    do
        usleep(LATE_US);
    while ((!is_connected(comm->launching) || mock.launches_block) && !comm->activity.aborted);
    if (comm->activity.aborted) {
        kernel_free(comm->launching);
        return finish_job(comm, warn(ncclRemoteError, "the launch was aborted"));
    }
    cuCtxPushCurrent(context_of(comm->device));
    enqueue(comm->stream, &comm->launching->step);
    cuCtxPopCurrent(&(CUcontext){NULL});
    mock.launches++;
    return finish_job(comm, ncclSuccess);
}

static bool own_transfers_pair_up(ncclComm_t comm, const kernel *job)
{
    size_t balance = 0;

    for (const transfer *each = job->transfers; each < job->transfers + job->transfer_count; each++)
        if (each->pipe == &comm->fabric->pipes[comm->rank][comm->rank])
            balance += each->sends ? each->bytes : -each->bytes;
    return balance == 0;
}

static ncclResult_t launch_group(ncclComm_t comm, kernel *job, ncclResult_t result)
{
    if (result == ncclSuccess && comm->state != ncclSuccess)
        result = warn(ncclInvalidArgument, "the communicator's last call has not succeeded");
    if (result == ncclSuccess)
        result = state_of(comm);
    if (result == ncclSuccess && !own_transfers_pair_up(comm, job))
        result = warn(ncclInvalidUsage, "a send to oneself lacks its receive");
    if (result == ncclSuccess && comm->revoked)
        result = warn(ncclInvalidUsage, "the communicator was revoked");
    if (MOCK_VERSION < NCCL_VERSION(2, 27, 0) && group.last && group.last != comm &&
        group.last->state == ncclInProgress && !group.last->activity.aborted)
        misuse("before 2.27, a thread has room for one unfinished group");
    group.last = comm;
    if (result != ncclSuccess) {
        kernel_free(job);
        return result;
    }
    comm->launching = job;
    comm->stream = group.stream;
    return progress(comm, launch, comm->blocking || comm->size == 1);
}

ncclResult_t ncclGroupStart(void)
{
    group.depth++;
    mock.open_groups++;
    return ncclSuccess;
}

ncclResult_t ncclGroupEnd(void)
{
    if (group.depth == 0)
        return warn(ncclInvalidUsage, "not in a group");
    mock.open_groups--;
    if (--group.depth > 0)
        return ncclSuccess;
    if (!group.comm)
        misuse("a group has no calls, for which NCCL 2.28 leaks memory");
    const ncclResult_t result = launch_group(group.comm, group.kernel, group.result);
    group.comm->busy = false;
    group.comm = NULL;
    return result;
}

kernel *begin_call(ncclComm_t comm, CUstream stream)
{
    ncclGroupStart();
    if (!group.comm) {
        take(comm);
        group.comm = comm;
        group.stream = stream;
        group.kernel = kernel_create(&comm->activity);
        group.result = ncclSuccess;
    }
    if (comm != group.comm || stream != group.stream || device_of(stream) != comm->device)
        misuse("a group has two communicators or streams, or a stream of another device");
    return group.kernel;
}

ncclResult_t end_call(ncclResult_t result)
{
    if (result != ncclSuccess)
        group.result = result;
    const ncclResult_t ended = ncclGroupEnd();
    return result != ncclSuccess ? result : ended;
}
