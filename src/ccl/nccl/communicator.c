#include "ccl/nccl/communicator.h"

#include "base/process.h"
#include "device/cuda/driver.h"

#include <stdlib.h>
#include <string.h>

enum {
    /* A launch takes NCCL's thread tens of microseconds, unless it has to connect. */
    EAGER_MS = 2,
    /* For a healthy communicator to hand its last data to the network. */
    FLUSH_MS = 1000,
    /* For a thread to come out of a blocking communicator before that is revoked. */
    REVOKE_MS = 500,
    /* For the hosts to name a peer that NCCL has lost. They give it a second to be merely done. */
    DIAGNOSIS_MS = 2000,
};

_Static_assert(sizeof(weft_communicator_id) == sizeof(ncclUniqueId), "an id is NCCL's");

/* In progress while another thread is inside NCCL, which asks for itself when it comes out. */
static ncclResult_t state_of(weft_communicator *self)
{
    ncclResult_t state = ncclSuccess, asked = ncclSuccess;

    if (pthread_mutex_trylock(&self->lock) != 0)
        return ncclInProgress;
    if (self->comm)
        asked = weft_nccl_library.ncclCommGetAsyncError(self->comm, &state);
    pthread_mutex_unlock(&self->lock);
    return asked != ncclSuccess ? asked : state;
}

static weft_poll poll_state(void *self)
{
    return state_of(self) == ncclInProgress ? WEFT_POLL_IDLE : WEFT_POLL_DONE;
}

/* ---- On the group's threads */

/* Over a network NCCL hears of a rank's death at once, but does not say whose. */
static bool awaits_diagnosis(weft_communicator *self, ncclResult_t state)
{
    uint64_t since = 0;

    return state == ncclRemoteError &&
           (atomic_compare_exchange_strong(&self->lost_peer_at, &since, weft_now()) ||
            weft_now() < weft_after(since, DIAGNOSIS_MS));
}

weft_status weft_communicator_query(weft_communicator *self, bool *is_ready)
{
    const weft_communicator_setup *setup = &self->setup;
    weft_status status = WEFT_OK;

    *is_ready = false;
    if (atomic_load(&self->is_open) &&
        (status = weft_error_raise(&self->open_failure)) == WEFT_OK) {
        const ncclResult_t state = self->lost_peer_at ? ncclRemoteError : state_of(self);
        *is_ready = state == ncclSuccess;
        status =
            awaits_diagnosis(self, state) ? WEFT_OK : weft_nccl_check("the communicator", state);
    }
    /* Only a broken group is aborted, so the group is asked last. */
    if (status == WEFT_OK)
        return setup->host->check(setup->host_state);
    weft_describe("on rank %d, %s", setup->host_rank, weft_last_error());
    return setup->host->abort(setup->host_state, status);
}

typedef struct ready_wait {
    weft_communicator *self;
    weft_status status;
} ready_wait;

static weft_poll poll_ready(void *context)
{
    ready_wait *wait = context;
    bool is_ready;

    wait->status = weft_communicator_query(wait->self, &is_ready);
    return is_ready || wait->status != WEFT_OK ? WEFT_POLL_DONE : WEFT_POLL_IDLE;
}

weft_status weft_communicator_await(weft_communicator *self, uint64_t timeout_ms)
{
    ready_wait wait = {self};
    const weft_status status =
        weft_wait(&(weft_waiter){.poll = poll_ready, .context = &wait, .timeout_ms = timeout_ms});

    if (status == WEFT_ERR_TIMEOUT)
        return weft_in("NCCL is still connecting to a peer", status);
    return status != WEFT_OK ? status : wait.status;
}

/* Before 2.27 a thread has room for one unfinished group. */
bool weft_communicator_launches_overlap(const weft_communicator *self)
{
    int version;
    return !self->is_blocking && weft_nccl_load(&version) == WEFT_OK &&
           version >= NCCL_VERSION(2, 27, 0);
}

static weft_status issue_group(ncclComm_t comm,
                               weft_status (*issue)(ncclComm_t comm, const void *context),
                               const void *context)
{
    WEFT_TRY(weft_nccl_check("ncclGroupStart", weft_nccl_library.ncclGroupStart()));
    const weft_status status = issue(comm, context);
    /* Left open, it would swallow this thread's later calls, whoever makes them. */
    const ncclResult_t ended = weft_nccl_library.ncclGroupEnd();
    return status != WEFT_OK ? status : weft_nccl_check("ncclGroupEnd", ended);
}

static weft_poll poll_state_eagerly(void *self)
{
    return poll_state(self) == WEFT_POLL_DONE ? WEFT_POLL_DONE : WEFT_POLL_PROGRESS;
}

weft_status weft_communicator_launch(weft_communicator *self,
                                     weft_status (*issue)(ncclComm_t comm, const void *context),
                                     const void *context)
{
    pthread_mutex_lock(&self->lock);
    const weft_status status = self->comm ? issue_group(self->comm, issue, context) : WEFT_OK;
    pthread_mutex_unlock(&self->lock);

    if (status == WEFT_OK)
        weft_wait(&(weft_waiter){.poll = poll_state_eagerly,
                                 .context = self,
                                 .eventcount = &self->eventcount,
                                 .timeout_ms = EAGER_MS,
                                 .uninterruptible = true});
    /* The communicator never becomes ready again, so the caller's wait for that fails. */
    return status != WEFT_OK && awaits_diagnosis(self, state_of(self)) ? WEFT_OK : status;
}

/* ---- On the communicator's thread, which may outlive the group */

/* It may set `comm` and still fail. */
static weft_status initialize(weft_communicator *self)
{
    ncclConfig_t config = WEFT_NCCL_CONFIG(false);
    ncclUniqueId id;

    memcpy(&id, &self->setup.id, sizeof id);
    const ncclResult_t result = weft_nccl_library.ncclCommInitRankConfig(
        &self->comm, self->setup.size, id, self->setup.rank, &config);
    self->is_blocking = result == ncclSuccess;
    return weft_nccl_check("ncclCommInitRankConfig", result);
}

/* A kernel ends before its data has left the host, and aborting would drop that. */
static void flush(weft_communicator *self)
{
    pthread_mutex_lock(&self->lock);
    const weft_status status = WEFT_NCCL(ncclCommFinalize, self->comm);
    pthread_mutex_unlock(&self->lock);

    if (status == WEFT_OK)
        weft_wait(&(weft_waiter){.poll = poll_state, .context = self, .timeout_ms = FLUSH_MS});
}

static weft_poll poll_lock(void *lock)
{
    return pthread_mutex_trylock(lock) == 0 ? WEFT_POLL_DONE : WEFT_POLL_IDLE;
}

/* A call on a blocking communicator may wait for a peer. Revoking ends it, and frees nothing. */
static void lock_or_revoke(weft_communicator *self)
{
    if (self->is_blocking && weft_nccl_library.ncclCommRevoke) {
        if (weft_wait(&(weft_waiter){
                .poll = poll_lock, .context = &self->lock, .timeout_ms = REVOKE_MS}) == WEFT_OK)
            return;
        weft_nccl_library.ncclCommRevoke(self->comm, 0);
    }
    pthread_mutex_lock(&self->lock);
}

/* Even a healthy communicator is aborted, because ncclCommDestroy may wait for the peers. The abort
 * frees it, so no other thread may be inside NCCL with it. */
static void shut_down(weft_communicator *self)
{
    if (self->flushes)
        flush(self);
    lock_or_revoke(self);
    ncclComm_t comm = self->comm;
    self->comm = NULL;
    pthread_mutex_unlock(&self->lock);
    weft_nccl_library.ncclCommAbort(comm);
}

static weft_poll poll_leaving(void *self)
{
    return atomic_load(&((weft_communicator *)self)->is_leaving) ? WEFT_POLL_DONE : WEFT_POLL_IDLE;
}

static void *run(void *context)
{
    weft_communicator *self = context;
    CUstreamCaptureMode outer;

    weft_wait_set_background();
    const weft_status entered = weft_driver_enter(self->setup.device, &outer);
    weft_error_keep(&self->open_failure, entered == WEFT_OK ? initialize(self) : entered);
    weft_process_renew_exit(); /* pending calls end before CUDA's and NCCL's exit handlers run */
    atomic_store(&self->is_open, true);

    weft_wait(
        &(weft_waiter){.poll = poll_leaving, .context = self, .eventcount = &self->eventcount});
    if (self->comm)
        shut_down(self);
    if (entered == WEFT_OK)
        weft_driver_leave(outer, WEFT_OK);
    atomic_store(&self->has_ended, true);
    weft_communicator_close(self);
    return NULL;
}

/* ---- Opening and closing */

weft_status weft_communicator_make_id(int device, weft_communicator_id *id)
{
    CUstreamCaptureMode outer;
    ncclUniqueId made = {{0}};

    WEFT_TRY(weft_driver_enter(device, &outer));
    WEFT_TRY(weft_driver_leave(outer, WEFT_NCCL(ncclGetUniqueId, &made)));
    memcpy(id, &made, sizeof made);
    return WEFT_OK;
}

weft_status weft_communicator_open(const weft_communicator_setup *setup, weft_communicator **made)
{
    weft_communicator *self = weft_calloc(sizeof *self, "a communicator");
    pthread_t thread;

    if (!self)
        return WEFT_ERR_RESOURCE;
    *self =
        (weft_communicator){.setup = *setup, .lock = PTHREAD_MUTEX_INITIALIZER, .references = 2};
    const weft_status status = weft_thread_start(&thread, "weft-nccl", run, self);
    if (status != WEFT_OK) {
        free(self);
        return status;
    }
    pthread_detach(thread);
    *made = self;
    return WEFT_OK;
}

void weft_communicator_leave(weft_communicator *self, bool flushes)
{
    if (atomic_load(&self->is_leaving))
        return;
    self->flushes = flushes;
    atomic_store(&self->is_leaving, true);
    weft_eventcount_notify(&self->eventcount);
}

bool weft_communicator_is_ending(const weft_communicator *self)
{
    return atomic_load(&self->is_leaving) && !atomic_load(&self->has_ended);
}

void weft_communicator_close(weft_communicator *self)
{
    if (atomic_fetch_sub(&self->references, 1) == 1)
        free(self);
}
