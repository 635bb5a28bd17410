#include "kernel.h"

#include "memory.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Later than a copy that was queued at the same time, and did not wait. */
enum { KERNEL_LATE_US = 500, POLL_US = 100, LONGEST_POLL_US = 2000 };

static byte_ring *ring_of(const kernel *self, direction way, int peer)
{
    const int rank = self->comm->rank;
    return &self->comm->fabric
                ->rings[self->channel][way == OUT ? rank : peer][way == OUT ? peer : rank];
}

/* Only a collective's sends are buffered. */
static bool is_complete(const kernel *self, const transfer *job, direction way, int peer)
{
    return job->moved == job->bytes && (way == IN || self->channel == COLLECTIVES || !job->exists ||
                                        ring_is_empty(ring_of(self, OUT, peer)));
}

static bool may_advance(const kernel *self)
{
    return !mock.kernels_hang && !mock.network_is_down && !self->comm->is_stalled;
}

/* Runs without the lock. Returns false if the kernel was cancelled. */
static bool exchange(const kernel *self, transfer transfers[DIRECTIONS][DEVICES])
{
    for (unsigned pause = POLL_US; !self->task.is_cancelled;) {
        const bool advances = may_advance(self);
        bool is_done = advances, has_moved = false;
        for (int peer = 0; advances && peer < self->comm->size; peer++)
            for (direction way = OUT; way < DIRECTIONS; way++) {
                transfer *job = &transfers[way][peer];
                const size_t before = job->moved;
                if (job->moved < job->bytes)
                    job->moved += ring_move(ring_of(self, way, peer), way == OUT,
                                            job->data + job->moved, job->bytes - job->moved);
                has_moved |= job->moved > before;
                is_done &= is_complete(self, job, way, peer);
            }
        if (is_done)
            return true;
        if (has_moved)
            pause = POLL_US;
        else
            usleep(pause < LONGEST_POLL_US ? pause += pause / 8 : pause);
    }
    return false;
}

/* Two ranks' batches meet only if each receives exactly what the other sends. */
static bool match_batches(kernel *self)
{
    size_t sizes[DIRECTIONS][DEVICES][DIRECTIONS] = {0};
    transfer headers[DIRECTIONS][DEVICES] = {0};
    const unsigned peers = kernel_peers(self);

    for (int peer = 0; peer < self->comm->size; peer++)
        for (direction way = OUT; peers >> peer & 1 && way < DIRECTIONS; way++) {
            const transfer *job = &self->transfers[way][peer];
            sizes[OUT][peer][way] = job->exists ? job->bytes : SIZE_MAX;
            headers[way][peer] = (transfer){true, (char *)sizes[way][peer], sizeof **sizes};
        }
    if (!exchange(self, headers))
        return false;
    for (int peer = 0; peer < self->comm->size; peer++)
        if (sizes[OUT][peer][OUT] != sizes[IN][peer][IN] ||
            sizes[OUT][peer][IN] != sizes[IN][peer][OUT])
            self->comm->is_stalled = true;
    return true;
}

static bool move_and_reduce(kernel *self)
{
    usleep(KERNEL_LATE_US);
    if ((self->channel == BATCHES && !match_batches(self)) || !exchange(self, self->transfers))
        return false;
    if (self->reduction.inputs)
        run_reduction(&self->reduction, self->reduction.count);
    if (self->scratch.exists)
        memset(self->scratch.data, GARBAGE, self->scratch.bytes);
    return true;
}

static void check_lists(const kernel *self)
{
    for (const borrowed_list *each = self->lists; each < self->lists + self->list_count; each++)
        if (memcmp(each->original, each->copy, each->bytes) != 0)
            misuse("a list of counts or items changed before its call had ended");
}

static void run_kernel(task *base)
{
    kernel *self = (kernel *)base;

    if (self->comm->is_running)
        misuse("a communicator runs two calls at once");
    check_lists(self);
    if (is_due(&mock.failing_kernel)) {
        self->has_ended = true;
        task_fail(base, ACL_ERROR_RT_AICPU_EXCEPTION);
        return;
    }
    self->comm->is_running = true;
    release_lock();
    const bool has_ended = move_and_reduce(self);
    take_lock();
    self->comm->is_running = false;
    self->has_ended = has_ended;
    if (has_ended)
        check_lists(self);
}

static void destroy_kernel(task *base)
{
    kernel *self = (kernel *)base;

    if (self->is_launched && !self->has_ended)
        self->comm->is_stalled = true;
    for (size_t i = 0; i < self->list_count; i++)
        free(self->lists[i].copy);
    free(self->reduction.inputs);
}

kernel *kernel_create(communicator *comm, task_queue *queue, channel which)
{
    kernel *self = task_create(sizeof *self, queue, run_kernel);

    self->task.destroy = destroy_kernel;
    self->comm = comm;
    self->channel = which;
    return self;
}

void kernel_add(kernel *self, direction way, int peer, const void *address, size_t bytes)
{
    if (self->transfers[way][peer].exists)
        misuse("a batch has a second buffer for one peer and direction");
    self->transfers[way][peer] =
        (transfer){true, bytes > 0 ? use_memory(&self->task, address, bytes) : NULL, bytes};
}

void kernel_add_reduction(kernel *self, const void *address, reduction job)
{
    const size_t bytes = job.count * job.type.width;

    job.ranks = self->comm->size;
    job.dst = use_memory(&self->task, address, bytes);
    job.inputs = zeroed(bytes * (size_t)job.ranks);
    for (int peer = 0; peer < job.ranks; peer++)
        self->transfers[IN][peer] = (transfer){true, job.inputs + (size_t)peer * bytes, bytes};
    self->reduction = job;
}

void kernel_borrow(kernel *self, const void *list, size_t bytes)
{
    self->lists[self->list_count++] =
        (borrowed_list){list, memcpy(zeroed(bytes), list, bytes), bytes};
}

static bool is_sent(const kernel *self, const char *data, size_t bytes)
{
    for (const transfer *each = self->transfers[OUT]; each < self->transfers[OUT] + DEVICES; each++)
        if (bytes > 0 && each->bytes > 0 && (uintptr_t)data < (uintptr_t)each->data + each->bytes &&
            (uintptr_t)each->data < (uintptr_t)data + bytes)
            return true;
    return false;
}

bool kernel_overlaps(const kernel *self)
{
    const reduction *job = &self->reduction;
    bool overlaps = is_sent(self, job->dst, job->count * job->type.width);

    for (int peer = 0; peer < DEVICES; peer++)
        overlaps |= is_sent(self, self->transfers[IN][peer].data, self->transfers[IN][peer].bytes);
    return overlaps;
}

unsigned kernel_peers(const kernel *self)
{
    unsigned peers = 0;

    for (int peer = 0; peer < DEVICES; peer++)
        if (self->transfers[OUT][peer].exists || self->transfers[IN][peer].exists)
            peers |= 1U << peer;
    return peers;
}
