#include "kernel.h"

#include <math.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Later than a copy that was queued at the same time, and did not wait. */
enum { LATE_US = 500, POLL_US = 100 };

size_t width_of(ncclDataType_t type)
{
    static const size_t widths[] = {[ncclInt8] = 1,    [ncclUint8] = 1,   [ncclInt32] = 4,
                                    [ncclUint32] = 4,  [ncclInt64] = 8,   [ncclUint64] = 8,
                                    [ncclFloat16] = 2, [ncclFloat32] = 4, [ncclFloat64] = 8,
                                    [ncclBfloat16] = 2};
    return type <= ncclBfloat16 ? widths[type] : 0;
}

/* ---- Arithmetic on elements as bits, without 16-bit infinities or NaNs */

static int fraction_bits(ncclDataType_t type)
{
    return type == ncclFloat16 ? 10 : 7;
}

static double decode(ncclDataType_t type, uint64_t bits)
{
    union {
        uint64_t bits;
        float single;
        double wide;
    } number = {bits};

    if (width_of(type) > 2)
        return type == ncclFloat32 ? number.single : number.wide;
    const int fraction = fraction_bits(type), bias = (1 << (14 - fraction)) - 1;
    const int exponent = (int)(bits & 0x7fff) >> fraction;
    const uint64_t digits = (bits & ((1U << fraction) - 1)) | (exponent > 0 ? 1U << fraction : 0);
    return ldexp(bits >> 15 ? -(double)digits : (double)digits,
                 (exponent > 0 ? exponent : 1) - bias - fraction);
}

static uint64_t encode(ncclDataType_t type, double value)
{
    union {
        uint64_t bits;
        float single;
        double wide;
    } number = {0};

    if (type == ncclFloat32)
        number.single = (float)value;
    else
        number.wide = value;
    if (width_of(type) > 2)
        return number.bits;
    const int fraction = fraction_bits(type), least = 2 - (1 << (14 - fraction));
    const int exponent = value != 0 && ilogb(value) > least ? ilogb(value) : least;
    return (signbit(value) ? 0x8000 : 0) + ((uint64_t)(exponent - least) << fraction) +
           (uint64_t)rint(ldexp(fabs(value), fraction - exponent));
}

static uint64_t combine_floats(const reduction *job, uint64_t left, uint64_t right)
{
    const double a = decode(job->type, left), b = decode(job->type, right);

    if (job->op == ncclMin || job->op == ncclMax)
        return encode(job->type, job->op == ncclMin ? fmin(a, b) : fmax(a, b));
    return encode(job->type, job->op == ncclProd ? a * b : a + b);
}

static bool is_signed(ncclDataType_t type)
{
    return type == ncclInt8 || type == ncclInt32 || type == ncclInt64;
}

static int64_t widen(ncclDataType_t type, uint64_t bits)
{
    return type == ncclInt8 ? (int8_t)bits : type == ncclInt32 ? (int32_t)bits : (int64_t)bits;
}

static uint64_t combine_integers(const reduction *job, uint64_t a, uint64_t b)
{
    const bool less = is_signed(job->type) ? widen(job->type, a) < widen(job->type, b) : a < b;

    if (job->op == ncclMin || job->op == ncclMax)
        return less == (job->op == ncclMin) ? a : b;
    return (job->op == ncclProd ? a * b : a + b) & UINT64_MAX >> (64 - 8 * width_of(job->type));
}

static uint64_t divide(const reduction *job, uint64_t sum)
{
    if (job->type >= ncclFloat16)
        return encode(job->type, decode(job->type, sum) / job->ranks);
    return is_signed(job->type) ? (uint64_t)(widen(job->type, sum) / job->ranks)
                                : sum / (uint64_t)job->ranks;
}

/* Before 2.29.7, a float average on one rank rounds each thread block's share down. */
static size_t written_count(const reduction *job)
{
    const size_t width = width_of(job->type), bytes = job->count * width;
    if (bytes == 0)
        return 0;
    const size_t blocks = bytes < 32 << 14 ? 1 + (bytes - 1) / (16 << 10) : 32;
    const size_t covered = blocks * ((job->count / blocks * width + 15) / 16 * 16) / width;
    const bool has_fault = MOCK_VERSION < NCCL_VERSION(2, 29, 7) && job->ranks == 1 &&
                           job->op == ncclAvg && job->type >= ncclFloat16;

    return has_fault && covered < job->count ? covered : job->count;
}

/* From the last rank to the first, rounding each time: NCCL promises no order. */
static void reduce(const reduction *job)
{
    const size_t width = width_of(job->type);

    for (size_t i = 0, count = written_count(job); i < count; i++) {
        uint64_t result = 0;
        for (int rank = job->ranks - 1; rank >= 0; rank--) {
            uint64_t input = 0;
            memcpy(&input, job->inputs + ((size_t)rank * job->count + i) * width, width);
            result = rank == job->ranks - 1     ? input
                     : job->type >= ncclFloat16 ? combine_floats(job, result, input)
                                                : combine_integers(job, result, input);
        }
        result = job->op == ncclAvg ? divide(job, result) : result;
        memcpy(job->dst + i * width, &result, width);
    }
}

/* ---- Moving */

static bool advance(transfer *job, bool is_stale)
{
    byte_pipe *pipe = job->pipe;
    const uint64_t written = pipe->written, read = pipe->read;
    const size_t start = (job->sends ? written : read) % PIPE_BYTES;
    size_t bytes = job->sends ? PIPE_BYTES - (written - read) : written - read;

    bytes = bytes < PIPE_BYTES - start ? bytes : PIPE_BYTES - start;
    bytes = bytes < job->bytes - job->moved ? bytes : job->bytes - job->moved;
    if (bytes == 0)
        return false;
    if (is_stale)
        memset(pipe->bytes + start, 0, bytes);
    else if (job->sends)
        memcpy(pipe->bytes + start, job->data + job->moved, bytes);
    else
        memcpy(job->data + job->moved, pipe->bytes + start, bytes);
    atomic_fetch_add(job->sends ? &pipe->written : &pipe->read, bytes);
    job->moved += bytes;
    return true;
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
           kill(pipe->remote_sender, 0) != 0 && pipe->read == pipe->written;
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
        reduce(&self->reductions[i]);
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

static void *extended(void *array, size_t count, const void *entry, size_t bytes)
{
    char *longer = realloc(array, (count + 1) * bytes);

    if (!longer)
        misuse("out of memory");
    memcpy(longer + count * bytes, entry, bytes);
    return longer;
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
