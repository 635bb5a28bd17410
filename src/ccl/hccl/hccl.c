/* The library table for HCCL.
 *
 * HCCL has no abort. Only aborting a stream ends a kernel that waits for a dead peer, and that also
 * drops the stream's later work, events included. So each communicator runs its kernels on a
 * private stream, and the caller's stream waits for them at a fence, which the host can release. */
#include "base/wait.h"
#include "ccl/hccl/calls.h"
#include "ccl/hccl/reductions.h"
#include "ccl/hccl/thread.h"
#include "device/acl/callbacks.h"
#include "device/acl/runtime.h"
#include "device/acl/scratch.h"

#include <stdlib.h>
#include <string.h>

enum {
    /* A communicator takes twice its buffer, so a pair's two take as much as torch_npu's one. */
    PAIR_BUFFER_MB = 10,
    /* For a call to get inside HCCL, or out of it, before its communicator is destroyed. */
    GRACE_MS = 500,
    /* Between two attempts to end a call that is inside HCCL. */
    RETRY_MS = 10,
    /* The one state of a launch's fence. */
    ENDED = 1,
};

typedef struct launch {
    weft_link link;
    weft_hccl_call *call;
    weft_device_stream caller;
    weft_device_fence *fence;
    weft_device_event *passed; /* follows the fence on the caller's stream */
} launch;

typedef struct communicator {
    weft_ccl_comm setup;
    HcclRootInfo root;
    weft_device_stream stream;
    _Atomic(HcclComm) handle;
    weft_hccl_task task; /* connects, and then issues `latest` */
    launch *latest;
    weft_list launches; /* whose kernels may not have ended */
    atomic_bool is_aborted;
} communicator;

/* ---- On the device's thread */

static weft_status get_root_info(void *root)
{
    return WEFT_HCCL(HcclGetRootInfo, root);
}

static weft_status connect_ranks(void *context)
{
    communicator *self = context;
    const HcclCommConfig config = {
        .size = sizeof config,
        .magic = HCCL_COMM_CONFIG_MAGIC_WORD,
        .version = 1,
        .hcclBufferSize = self->setup.is_pair ? PAIR_BUFFER_MB : HCCL_COMM_BUFFSIZE_CONFIG_NOT_SET,
        .hcclDeterministic = HCCL_COMM_DETERMINISTIC_CONFIG_NOT_SET};
    HcclComm handle;

    WEFT_TRY(WEFT_HCCL(HcclCommInitRootInfoConfig, (uint32_t)self->setup.size, &self->root,
                       (uint32_t)self->setup.rank, &config, &handle));
    atomic_store(&self->handle, handle);
    return WEFT_OK;
}

static weft_status join(const communicator *self, const launch *job)
{
    const weft_fence_op end = {WEFT_WRITE_AWAITED_STATE, ENDED},
                        wait = {WEFT_AWAIT_STATE_OR_RELEASE, ENDED};

    WEFT_TRY(weft_acl_ops.queue_fence_ops(self->stream, job->fence, &end, 1));
    WEFT_TRY(weft_acl_ops.queue_fence_ops(job->caller, job->fence, &wait, 1));
    return weft_acl_ops.record(job->caller, job->passed);
}

/* A call that fails may have queued some kernels, so the streams are joined all the same. */
static weft_status issue_and_join(const communicator *self, const launch *job, char *scratch)
{
    const weft_hccl_target target = {self->handle, self->stream, scratch, &self->is_aborted};

    WEFT_TRY(weft_device_order(job->caller, self->stream));
    const weft_status status = weft_hccl_issue(job->call, &target);
    if (status == WEFT_OK)
        return join(self, job);
    const weft_error error = weft_error_capture(status);
    join(self, job);
    return weft_error_raise(&error);
}

static weft_status issue_latest(void *context)
{
    const communicator *self = context;
    const launch *job = self->latest;
    const size_t bytes = weft_hccl_scratch_bytes(job->call);
    void *scratch = NULL;

    if (bytes > 0)
        WEFT_TRY(weft_acl_scratch_alloc(job->caller, bytes, &scratch));
    const weft_status status = issue_and_join(self, job, scratch);
    if (scratch)
        weft_acl_scratch_free(job->caller, scratch);
    return status;
}

/* ---- Connecting */

static weft_status get_unique_id(int device, void *id, uint64_t timeout_ms)
{
    weft_hccl_task task = {get_root_info, id};

    WEFT_TRY(weft_hccl_thread_retain(device));
    weft_hccl_submit(device, &task);
    const weft_error waited = weft_error_capture(weft_hccl_await(&task, timeout_ms));
    weft_hccl_withdraw(device, &task);
    weft_hccl_await(&task, 0); /* once it has begun, it waits for no peer */
    weft_hccl_thread_release(device);
    WEFT_TRY(weft_in("HCCL is still in an earlier call", weft_error_raise(&waited)));
    return weft_error_raise(&task.outcome);
}

static weft_status init(weft_ccl_comm *comm, const void *id)
{
    communicator *self = weft_calloc(sizeof *self, "a communicator");
    const weft_status status = self ? weft_hccl_thread_retain(comm->device) : WEFT_ERR_RESOURCE;

    if (status != WEFT_OK) {
        free(self);
        return status;
    }
    comm->handle = self;
    comm->launches_overlap = true;
    *self = (communicator){*comm, .stream = {&weft_acl_ops, comm->device},
                           .task = {connect_ranks, self}};
    memcpy(&self->root, id, sizeof self->root);
    WEFT_TRY(weft_acl_ops.create_stream(self->stream, WEFT_PRIORITY_NORMAL, &self->stream.handle));
    /* By default a stream goes on after a failed kernel, whose output would pass for a result. */
    WEFT_TRY(WEFT_ACL(aclrtSetStreamFailureMode, self->stream.handle, ACL_STOP_ON_FAILURE));
    weft_hccl_submit(comm->device, &self->task);
    return WEFT_OK;
}

/* ---- Launching */

static bool has_passed(const launch *job)
{
    bool reached;
    return weft_event_query(job->passed, &reached) == WEFT_OK && reached;
}

/* A fence that a stream may still reach is not used again. */
static void discard(launch *job, bool reuses_fence)
{
    if (job->fence && reuses_fence)
        weft_device_fence_release(job->fence);
    weft_event_release(job->passed);
    free(job->call);
    free(job);
}

static void retire_launches(communicator *self)
{
    WEFT_FOR_EACH (launch, job, &self->launches) {
        if (!has_passed(job))
            return;
        weft_list_remove(&self->launches, &job->link);
        discard(job, true);
    }
}

/* Takes over `call`. */
static weft_status submit(communicator *self, weft_hccl_call *call, weft_device_stream stream)
{
    launch *job = weft_calloc(sizeof *job, "a launch");

    if (!job) {
        free(call);
        return WEFT_ERR_RESOURCE;
    }
    retire_launches(self);
    *job = (launch){.call = call, .caller = stream};
    weft_status status = weft_device_fence_acquire(stream, &job->fence);
    if (status == WEFT_OK)
        status = weft_event_acquire(stream, &job->passed);
    if (status != WEFT_OK) {
        discard(job, true);
        return status;
    }
    weft_list_append(&self->launches, &job->link);
    self->latest = job;
    self->task.run = issue_latest;
    weft_hccl_submit(stream.device, &self->task);
    return WEFT_OK;
}

static weft_status launch_collective(const weft_ccl_collective *c)
{
    /* Every rank must take part in an uneven all-to-all, even one that has nothing to move. */
    const bool needs_all =
        c->call->kind == WEFT_CALL_ALL_TO_ALL_V || c->call->kind == WEFT_CALL_ALL_TO_ALL_VC;
    weft_hccl_call *call;

    if (!needs_all && weft_ccl_moves_nothing(c))
        return WEFT_OK;
    WEFT_TRY(weft_hccl_copy_collective(c, &call));
    return submit(c->comm->handle, call, c->stream);
}

static weft_status launch_batch(const weft_ccl_comm *comm, const weft_ccl_batch *batch)
{
    weft_hccl_call *call;

    WEFT_TRY(weft_hccl_copy_batch(comm, batch, &call));
    return submit(comm->handle, call, batch->stream);
}

static weft_status check_kernels(const communicator *self)
{
    HcclResult state = HCCL_SUCCESS; /* a 950 leaves it unwritten */
    aclrtStreamStatus progress;

    WEFT_TRY(WEFT_HCCL(HcclGetCommAsyncError, self->handle, &state));
    WEFT_TRY(weft_hccl_check("the communicator", state));
    return weft_in("a task on the NPU has failed",
                   WEFT_ACL(aclrtStreamQuery, self->stream.handle, &progress));
}

static weft_status query(void *handle, bool *is_busy)
{
    const communicator *self = handle;

    if ((*is_busy = atomic_load(&self->task.is_pending)))
        return WEFT_OK;
    WEFT_TRY(weft_error_raise(&self->task.outcome));
    return WEFT_ENTERED(self->stream, check_kernels(self));
}

/* ---- Aborting */

static void end_kernels(const communicator *self)
{
    aclrtStreamStatus progress;

    if (weft_acl.aclrtStreamQuery(self->stream.handle, &progress) != ACL_SUCCESS ||
        progress != ACL_STREAM_STATUS_COMPLETE)
        weft_acl.aclrtStreamAbort(self->stream.handle);
    WEFT_FOR_EACH (launch, job, &self->launches)
        weft_acl_ops.write_fence(job->fence, WEFT_FENCE_RELEASED, true);
}

/* Destroying ends a call that is connecting. During any other call it has to be tried again. */
static weft_poll poll_destroyed(void *context)
{
    communicator *self = context;
    HcclComm handle = atomic_load(&self->handle);

    if (handle && weft_hccl.HcclCommDestroy(handle) == HCCL_E_AGAIN)
        return WEFT_POLL_IDLE;
    if (handle)
        atomic_store(&self->handle, NULL);
    return WEFT_POLL_DONE;
}

/* The call may queue more kernels until it returns. Nothing ends an initialisation early. */
static void end_call(communicator *self)
{
    for (uint64_t wait_ms = GRACE_MS; weft_hccl_await(&self->task, wait_ms) != WEFT_OK;
         wait_ms = RETRY_MS) {
        end_kernels(self);
        if (self->latest)
            poll_destroyed(self);
    }
}

static void abort_comm(void *handle)
{
    communicator *self = handle;
    const int device = self->setup.device;

    atomic_store(&self->is_aborted, true);
    weft_hccl_withdraw(device, &self->task);
    if (self->stream.handle) {
        end_kernels(self);
        end_call(self);
        end_kernels(self);
        weft_wait(&(weft_waiter){.poll = poll_destroyed, .context = self, .timeout_ms = GRACE_MS});
        weft_acl.aclrtDestroyStreamForce(self->stream.handle);
    }
    WEFT_FOR_EACH (launch, job, &self->launches)
        discard(job, has_passed(job));
    free(self);
    weft_hccl_thread_release(device);
    weft_acl_scratch_trim(device);
    weft_acl_callbacks_finish();
}

static weft_status check_op(weft_op op, weft_dtype dtype, int size)
{
    return weft_hccl_find_reduction(op, dtype, size, &(weft_hccl_reduction){0});
}

const weft_ccl_ops weft_hccl_ops = {
    .name = "HCCL",
    .device = &weft_acl_ops,
    .id_bytes = sizeof(HcclRootInfo),
    .blocks_to_connect = true,
    .is_one_way = true,
    .load = weft_hccl_load,
    .version_text = weft_hccl_features_text,
    .check_op = check_op,
    .get_unique_id = get_unique_id,
    .init = init,
    .launch = launch_collective,
    .launch_batch = launch_batch,
    .query = query,
    .abort = abort_comm,
};
