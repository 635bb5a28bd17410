#include "kernel.h"

#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

/* Later than a copy that was queued at the same time, and did not wait. */
enum { LATE_US = 500, POLL_US = 100 };

number_type number_type_of(ncclDataType_t type)
{
    static const number_type types[] = {
        [ncclInt8] = {AS_SIGNED, 1},   [ncclUint8] = {AS_UNSIGNED, 1},
        [ncclInt32] = {AS_SIGNED, 4},  [ncclUint32] = {AS_UNSIGNED, 4},
        [ncclInt64] = {AS_SIGNED, 8},  [ncclUint64] = {AS_UNSIGNED, 8},
        [ncclFloat16] = {AS_FLOAT, 2}, [ncclFloat32] = {AS_FLOAT, 4},
        [ncclFloat64] = {AS_FLOAT, 8}, [ncclBfloat16] = {AS_BFLOAT, 2}};
    return type <= ncclBfloat16 ? types[type] : (number_type){0};
}

/* Before 2.29.7, a float average on one rank rounds each thread block's share down. */
static size_t written_count(const reduction *job)
{
    const size_t width = job->type.width, bytes = job->count * width;
    if (bytes == 0)
        return 0;
    const size_t blocks = bytes < 32 << 14 ? 1 + (bytes - 1) / (16 << 10) : 32;
    const size_t covered = blocks * ((job->count / blocks * width + 15) / 16 * 16) / width;
    const bool has_fault = MOCK_VERSION < NCCL_VERSION(2, 29, 7) && job->ranks == 1 &&
                           job->op == AVERAGE && job->type.format >= AS_FLOAT;

    return has_fault && covered < job->count ? covered : job->count;
}

static bool advance(transfer *job, bool is_stale)
{
    const size_t bytes =
        ring_move(&job->pipe->ring, job->sends, is_stale ? NULL : job->data + job->moved,
                  job->bytes - job->moved);

    job->moved += bytes;
    return bytes > 0;
}

static bool is_next_in_pipe(const kernel *self, const transfer *job)
{
    for (const transfer *other = self->transfers; other < job; other++)
        if (other->pipe == job->pipe && other->sends == job->sends && other->moved < other->bytes)
            return false;
    return !mock.kernels_hang && !mock.network_is_down;
}

/* Between hosts a receive fails once its sender has died, and the kernel hangs all the same. */
static bool has_lost_sender(const transfer *job)
{
    const byte_pipe *pipe = job->pipe;
    return !job->sends && job->moved < job->bytes && pipe->remote_sender &&
           kill(pipe->remote_sender, 0) != 0 && ring_is_empty(&pipe->ring);
}

static void move_and_reduce(kernel *self)
{
    transfer *const end = self->transfers + self->transfer_count;

    for (transfer *job = self->transfers; job < end; job++)
        job->moved = 0;
    for (bool unfinished = true; unfinished;) {
        bool moved = unfinished = false;
        if (self->activity->aborted) {
            for (transfer *job = self->transfers; job < end; job++)
                while (job->sends && advance(job, true))
                    continue;
            return;
        }
        for (transfer *job = self->transfers; job < end; job++) {
            moved |= is_next_in_pipe(self, job) && advance(job, false);
            unfinished |= job->moved < job->bytes;
            if (has_lost_sender(job))
                self->activity->has_lost_peer = true;
        }
        if (unfinished && !moved)
            usleep(POLL_US);
    }
    for (size_t i = 0; i < self->reduction_count; i++)
        run_reduction(&self->reductions[i], written_count(&self->reductions[i]));
}

static void run_kernel(step *base)
{
    kernel *self = (kernel *)base;

    usleep(LATE_US);
    move_and_reduce(self);
}

static void destroy_kernel(step *base)
{
    kernel *self = (kernel *)base;

    for (size_t i = 0; i < self->reduction_count; i++)
        free(self->reductions[i].inputs);
    free(self->reductions);
    free(self->transfers);
    self->activity->kernels--;
}

kernel *kernel_create(activity *owner)
{
    kernel *self = zeroed(sizeof *self);

    *self = (kernel){{.run = run_kernel, .destroy = destroy_kernel}, owner, zeroed(0), zeroed(0)};
    owner->kernels++;
    return self;
}

void kernel_add_transfer(kernel *self, transfer entry)
{
    self->transfers = extended(self->transfers, self->transfer_count++, &entry, sizeof entry);
}

void kernel_add_reduction(kernel *self, reduction entry)
{
    self->reductions = extended(self->reductions, self->reduction_count++, &entry, sizeof entry);
}

void kernel_free(kernel *self)
{
    destroy_kernel(&self->step);
    free(self);
}
