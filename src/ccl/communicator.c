#include "ccl/communicator.h"

#include "base/process.h"
#include "base/scratch.h"
#include "base/wait.h"

#include <stdlib.h>
#include <string.h>

enum {
    /* The library's thread launches in tens of microseconds, unless it has to connect. */
    EAGER_MS = 2,
    /* For a healthy communicator to hand its last data to the network. */
    FLUSH_MS = 1000,
    /* For a thread to leave a blocking communicator before the communicator is revoked. */
    REVOKE_MS = 500,
    /* For the hosts to name a lost peer. They first wait a second, in case it exited normally. */
    DIAGNOSIS_MS = 2000,
};

struct weft_communicator {
    weft_communicator_setup setup;
    pthread_mutex_t lock;
    /* `is_open` publishes these two. The handle is NULL again once the abort has begun. */
    weft_ccl_comm comm;
    weft_error open_failure;
    atomic_bool is_open;

    weft_error failure;            /* the first that the library reported; under the lock */
    _Atomic uint64_t lost_peer_at; /* when that failure was first seen to blame a peer */
    bool flushes;                  /* published by `is_leaving` */
    atomic_bool is_leaving, has_ended;
    atomic_int references; /* its thread's and the group's */
    weft_eventcount eventcount;
    char id[];
};

/* Busy while another thread is in the library. That thread asks when it comes out. */
static weft_status ask(weft_communicator *self, bool *is_busy)
{
    if ((*is_busy = pthread_mutex_trylock(&self->lock) != 0))
        return WEFT_OK;
    if (self->comm.handle && self->failure.status == WEFT_OK)
        weft_error_keep(&self->failure, self->setup.ccl->query(self->comm.handle, is_busy));
    const weft_status status = weft_error_raise(&self->failure);
    pthread_mutex_unlock(&self->lock);
    return status;
}

static weft_poll poll_state(void *self)
{
    bool is_busy;
    return ask(self, &is_busy) == WEFT_OK && is_busy ? WEFT_POLL_IDLE : WEFT_POLL_DONE;
}

/* ---- On the group's threads */

/* Over a network the library notices a rank's death at once, but cannot say which rank died. */
static bool awaits_diagnosis(weft_communicator *self, weft_status status)
{
    uint64_t since = 0;

    return status == WEFT_ERR_PEER_LOST &&
           (atomic_compare_exchange_strong(&self->lost_peer_at, &since, weft_now()) ||
            weft_now() < weft_after(since, DIAGNOSIS_MS));
}

static weft_status break_group(const weft_communicator_setup *setup, weft_status status)
{
    weft_describe("on rank %d, %s", setup->host_rank, weft_last_error());
    if (status == WEFT_ERR_TIMEOUT) /* the hosts know which ranks are late */
        setup->host->explain(setup->host_state, status);
    return setup->host->abort(setup->host_state,
                              status == WEFT_ERR_PEER_LOST ? WEFT_ERR_SYSTEM : status);
}

weft_status weft_communicator_query(weft_communicator *self, bool *is_ready)
{
    weft_status status = WEFT_OK;
    bool is_busy = true;

    if (atomic_load(&self->is_open) && (status = weft_error_raise(&self->open_failure)) == WEFT_OK)
        status = ask(self, &is_busy);
    *is_ready = status == WEFT_OK && !is_busy;
    if (status != WEFT_OK && !awaits_diagnosis(self, status))
        return break_group(&self->setup, status);
    /* An abort can look like success, so the group is checked last. */
    return self->setup.host->check(self->setup.host_state);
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

weft_status weft_communicator_describe_wait(const weft_ccl_ops *ccl, weft_status status)
{
    if (status == WEFT_ERR_TIMEOUT)
        weft_describe("%s is still connecting to a peer: %s", ccl->name, weft_last_error());
    return status;
}

weft_status weft_communicator_await(weft_communicator *self, uint64_t timeout_ms)
{
    ready_wait wait = {self};
    const weft_waiter waiter = {.poll = poll_ready, .context = &wait, .timeout_ms = timeout_ms};

    WEFT_TRY(weft_communicator_describe_wait(self->setup.ccl, weft_wait(&waiter)));
    return wait.status;
}

bool weft_communicator_launches_overlap(const weft_communicator *self)
{
    return self->comm.launches_overlap;
}

static weft_poll poll_state_eagerly(void *self)
{
    return poll_state(self) == WEFT_POLL_DONE ? WEFT_POLL_DONE : WEFT_POLL_PROGRESS;
}

/* Unlocks after a launch that gave `status`, and briefly polls for the launch to end. */
static weft_status end_launch(weft_communicator *self, weft_status status)
{
    bool is_busy;

    pthread_mutex_unlock(&self->lock);
    if (status == WEFT_OK) {
        weft_wait(&(weft_waiter){.poll = poll_state_eagerly,
                                 .context = self,
                                 .eventcount = &self->eventcount,
                                 .timeout_ms = EAGER_MS,
                                 .uninterruptible = true});
        return WEFT_OK;
    }
    /* The communicator never becomes ready again, so the caller's wait reports the failure. */
    const weft_error error = weft_error_capture(status);
    return awaits_diagnosis(self, ask(self, &is_busy)) ? WEFT_OK : weft_error_raise(&error);
}

static weft_status start_batch(weft_communicator *self, const weft_ccl_batch *batch)
{
    pthread_mutex_lock(&self->lock);
    return end_launch(self, self->comm.handle ? self->setup.ccl->launch_batch(&self->comm, batch)
                                              : WEFT_OK);
}

weft_status weft_communicator_start_batch(weft_communicator *self, const weft_ccl_batch *batch)
{
    return WEFT_ENTERED(batch->stream, start_batch(self, batch));
}

static weft_status launch_and_await(weft_communicator *self, const weft_ccl_collective *c,
                                    uint64_t timeout_ms)
{
    pthread_mutex_lock(&self->lock);
    WEFT_TRY(end_launch(self, self->comm.handle ? self->setup.ccl->launch(c) : WEFT_OK));
    return weft_communicator_await(self, timeout_ms);
}

/* Copies a list's blocks to or from `packed`. */
static weft_status copy_blocks(const weft_ccl_collective *c, char *packed, size_t bytes, bool packs)
{
    for (int i = 0; i < c->comm->size; i++, packed += bytes) {
        char *block = c->call->blocks[i].data;
        WEFT_TRY(c->stream.ops->copy_async(c->stream, packs ? packed : block,
                                           packs ? block : packed, bytes));
    }
    return WEFT_OK;
}

/* A peer may have one buffer where this rank has a list, and all ranks must make the same call. */
static weft_status launch_packed(weft_communicator *self, weft_ccl_collective *c,
                                 uint64_t timeout_ms)
{
    const size_t bytes = c->call->count * weft_dtype_size(c->call->dtype);
    const bool scatters = weft_shape_of(c->call)->scatters;
    void *packed;

    WEFT_TRY(c->stream.ops->alloc_async(c->stream, bytes * (size_t)c->comm->size, &packed));
    if (scatters)
        c->src = packed;
    else
        c->dst = packed;
    for (int i = 0; i < c->comm->size; i++)
        (scatters ? c->sent : c->received)[i].start = (size_t)i * bytes;

    weft_status status = scatters ? copy_blocks(c, packed, bytes, true) : WEFT_OK;
    if (status == WEFT_OK)
        status = launch_and_await(self, c, timeout_ms);
    if (status == WEFT_OK && !scatters)
        status = copy_blocks(c, packed, bytes, false);
    c->stream.ops->free_async(c->stream, packed);
    return status;
}

weft_status weft_communicator_launch(weft_communicator *self, const weft_call *call,
                                     weft_device_stream stream, uint64_t timeout_ms)
{
    const bool packs =
        call->blocks && call->count > 0 &&
        (call->kind == WEFT_CALL_ALL_GATHER || call->kind == WEFT_CALL_REDUCE_SCATTER);
    const int size = self->comm.size;
    weft_scratch scratch;
    weft_span *spans = weft_scratch_take(&scratch, 2 * (size_t)size * sizeof *spans, "a call");

    if (!spans)
        return WEFT_ERR_RESOURCE;
    weft_ccl_collective c = {call, &self->comm, stream, call->src, call->dst, spans, spans + size};
    weft_call_spans(call, self->comm.rank, size, c.sent, c.received);
    return weft_scratch_free(&scratch,
                             WEFT_ENTERED(stream, packs ? launch_packed(self, &c, timeout_ms)
                                                        : launch_and_await(self, &c, timeout_ms)));
}

/* ---- On the communicator's thread, which may outlive the group */

/* A kernel ends before its data has left the host, and an abort would drop that data. */
static void flush(weft_communicator *self)
{
    pthread_mutex_lock(&self->lock);
    const weft_status status = self->setup.ccl->finalize(self->comm.handle);
    pthread_mutex_unlock(&self->lock);

    if (status == WEFT_OK)
        weft_wait(&(weft_waiter){.poll = poll_state, .context = self, .timeout_ms = FLUSH_MS});
}

static weft_poll poll_lock(void *lock)
{
    return pthread_mutex_trylock(lock) == 0 ? WEFT_POLL_DONE : WEFT_POLL_IDLE;
}

/* A call on a blocking communicator may be waiting for a peer. Revoking ends that call. */
static void lock_or_revoke(weft_communicator *self)
{
    if (self->comm.needs_revoke) {
        if (weft_wait(&(weft_waiter){
                .poll = poll_lock, .context = &self->lock, .timeout_ms = REVOKE_MS}) == WEFT_OK)
            return;
        self->setup.ccl->revoke(self->comm.handle);
    }
    pthread_mutex_lock(&self->lock);
}

/* The abort frees the communicator, so no other thread may be in the library with it. */
static void shut_down(weft_communicator *self)
{
    if (self->flushes && self->setup.ccl->finalize)
        flush(self);
    lock_or_revoke(self);
    void *handle = self->comm.handle;
    self->comm.handle = NULL;
    pthread_mutex_unlock(&self->lock);
    self->setup.ccl->abort(handle);
}

static void *run(void *context)
{
    weft_communicator *self = context;
    const weft_ccl_ops *ccl = self->setup.ccl;
    weft_device_saved saved;

    weft_wait_set_background();
    const weft_status entered = ccl->device->enter(self->comm.device, &saved);
    weft_error_keep(&self->open_failure,
                    entered == WEFT_OK ? ccl->init(&self->comm, self->id) : entered);
    weft_process_renew_exit(); /* pending calls must end before the vendor's exit handlers run */
    atomic_store(&self->is_open, true);

    weft_wait(&(weft_waiter){
        .poll = weft_poll_flag, .context = &self->is_leaving, .eventcount = &self->eventcount});
    if (self->comm.handle)
        shut_down(self);
    if (entered == WEFT_OK)
        ccl->device->leave(saved, WEFT_OK);
    atomic_store(&self->has_ended, true);
    weft_communicator_close(self);
    return NULL;
}

weft_status weft_communicator_open(const weft_communicator_setup *setup, const void *id,
                                   weft_communicator **made)
{
    weft_communicator *self = weft_calloc(sizeof *self + setup->ccl->id_bytes, "a communicator");

    if (!self)
        return WEFT_ERR_RESOURCE;
    *self = (weft_communicator){
        .setup = *setup, .lock = PTHREAD_MUTEX_INITIALIZER, .comm = setup->comm, .references = 2};
    memcpy(self->id, id, setup->ccl->id_bytes);
    const weft_status status = weft_thread_start_detached("weft-ccl", run, self);
    if (status != WEFT_OK) {
        free(self);
        return status;
    }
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
