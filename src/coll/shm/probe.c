#include "coll/shm/probe.h"

#include "base/process.h"
#include "coll/shm/collectives.h"
#include "transport/shm/one_copy.h"

#include <math.h>
#include <stdlib.h>
#include <sys/mman.h>

enum {
    USUAL_CHUNK_BYTES = 256 << 10,
    /* Where ranks outnumber cores, each round costs every rank a context switch. */
    OVERSUBSCRIBED_CHUNK_BYTES = 512 << 10,
    BLOCK_BYTES = 512 << 10, /* on which the stores and the chunk are timed */
    /* One copy is timed on every fourth size in this range. A size stands for half to twice itself.
     */
    MIN_BLOCK_BYTES = 16 << 10,
    MAX_BLOCK_BYTES = 1 << 20,
    BUFFER_BYTES = 3 * MAX_BLOCK_BYTES, /* an input, and an all-gather's output */
    SAMPLES = 3,
    /* On a busy machine the probe ends after this long, and keeps the remaining defaults. */
    BUDGET_MS = 25,
};

_Static_assert((int)WEFT_SLOT_BYTES <= (int)MAX_BLOCK_BYTES, "the warm-up fits the buffer");

/* A choice must beat the default by this factor, so that noise does not decide. */
#define MARGIN 1.1

typedef struct probe {
    weft_rounds rounds; /* of ranks 0 and 1 */
    weft_call opening;
    weft_tuning chosen;
    char *buffer;
    uint64_t deadline;
    bool is_over;
} probe;

/* Rank 0's figures decide on both ranks. */
typedef struct sample {
    double nanoseconds;
    bool is_over;
} sample;

static weft_tuning remembered; /* under the process lock; no chunk: nothing yet */

void weft_probe_remember(const weft_tuning *tuning)
{
    weft_process_lock();
    remembered = *tuning;
    weft_process_unlock();
}

weft_tuning weft_probe_recall(void)
{
    weft_process_lock();
    const weft_tuning tuning = remembered;
    weft_process_unlock();
    return tuning;
}

/* Runs a round in which every rank gets rank 0's `bytes` at `data`. */
static weft_status share(weft_rounds *rounds, const weft_call *call, void *data, size_t bytes)
{
    WEFT_TRY(weft_rounds_begin(rounds, call));
    if (rounds->rank == 0)
        memcpy(weft_rounds_outgoing(rounds, bytes), data, bytes);
    WEFT_TRY(weft_rounds_exchange(rounds));
    memcpy(data, weft_rounds_incoming(rounds, 0, bytes), bytes);
    return WEFT_OK;
}

/* Lowers `*best` to the time of two calls: one on an input that was just written, as in training,
 * and one on an input that has not changed. */
static weft_status take_sample(probe *self, const weft_tuning *tuning, weft_traffic traffic,
                               size_t bytes, double *best)
{
    const bool is_two_way = traffic == WEFT_TWO_WAY;
    const weft_call call = {is_two_way ? WEFT_CALL_ALL_GATHER : WEFT_CALL_BROADCAST,
                            WEFT_BYTES,
                            .src = self->buffer,
                            .dst = self->buffer + (is_two_way ? MAX_BLOCK_BYTES : 0),
                            .count = bytes,
                            .timeout_ms = self->opening.timeout_ms};
    sample taken = {0};

    weft_rounds_tune(&self->rounds, tuning);
    memset(self->buffer, (int)self->rounds.round, bytes);
    WEFT_TRY(share(&self->rounds, &self->opening, &taken, sizeof taken));
    const uint64_t start = weft_monotonic();
    WEFT_TRY(weft_shm_run(&self->rounds, &call));
    WEFT_TRY(weft_shm_run(&self->rounds, &call));
    WEFT_TRY(share(&self->rounds, &self->opening, &taken, sizeof taken));
    const uint64_t end = weft_monotonic();

    taken = (sample){(double)(end - start), end > self->deadline};
    WEFT_TRY(share(&self->rounds, &self->opening, &taken, sizeof taken));
    *best = fmin(*best, taken.nanoseconds);
    self->is_over = taken.is_over;
    return WEFT_OK;
}

/* How many times as fast `other` is as the tuning chosen so far; 1 if the budget ran out. */
static weft_status compare(probe *self, const weft_tuning *other, weft_traffic traffic,
                           size_t bytes, double *gain)
{
    double best[2] = {INFINITY, INFINITY};
    int taken = 0;

    for (; taken < 2 * SAMPLES && !self->is_over; taken++)
        WEFT_TRY(
            take_sample(self, taken % 2 ? other : &self->chosen, traffic, bytes, &best[taken % 2]));
    *gain = taken == 2 * SAMPLES ? best[0] / best[1] : 1;
    return WEFT_OK;
}

#if defined(__x86_64__)
/* String copies need no margin, since they gain far more if the cores move apart. */
static weft_status choose_string_copy(probe *self)
{
    weft_tuning other = self->chosen;
    double one_way, two_way;

    other.uses_string_copy = true;
    WEFT_TRY(compare(self, &other, WEFT_TWO_WAY, BLOCK_BYTES, &two_way));
    WEFT_TRY(compare(self, &other, WEFT_ONE_WAY, BLOCK_BYTES / 8, &one_way));
    self->chosen.uses_string_copy = one_way * two_way > 1;
    return WEFT_OK;
}

/* A real output that overflows the cache would take too long, so a small one is flushed. */
static double time_uncached_copy(const probe *self, const weft_copier *copier, bool non_temporal,
                                 char *to)
{
    enum { BYTES = 64 << 10 };

    for (size_t at = 0; at < BYTES; at += WEFT_CACHE_LINE)
        __builtin_ia32_clflush(to + at);
    __builtin_ia32_mfence();
    const uint64_t start = weft_monotonic();
    weft_copier_copy(copier, non_temporal, to, self->buffer, BYTES);
    __builtin_ia32_mfence();
    return (double)(weft_monotonic() - start);
}

/* Ordinary stores leave their write-back for later, so they must win by more than the margin. */
static weft_status choose_non_temporal(probe *self)
{
    const weft_copier vector = {self->rounds.kernels};
    double best[2] = {INFINITY, INFINITY};

    for (int taken = 0; taken < 2 * SAMPLES && self->rounds.rank == 0; taken++)
        best[taken % 2] = fmin(best[taken % 2], time_uncached_copy(self, &vector, taken % 2,
                                                                   self->buffer + MAX_BLOCK_BYTES));
    self->chosen.uses_non_temporal = best[true] < 1.5 * best[false];
    return share(&self->rounds, &self->opening, &self->chosen.uses_non_temporal, sizeof(bool));
}
#endif

static weft_status choose_chunk(probe *self)
{
    static const size_t chunks[] = {USUAL_CHUNK_BYTES / 2, USUAL_CHUNK_BYTES / 4};

    for (size_t i = 0; i < WEFT_COUNT_OF(chunks); i++) {
        weft_tuning other = self->chosen;
        double gain;

        other.chunk_bytes = chunks[i];
        WEFT_TRY(compare(self, &other, WEFT_TWO_WAY, BLOCK_BYTES, &gain));
        if (gain > MARGIN)
            self->chosen = other;
    }
    return WEFT_OK;
}

static weft_span sizes_around(size_t least, size_t most)
{
    return (weft_span){least / 2, 2 * most - least / 2};
}

static weft_status choose_one_copy(probe *self, weft_traffic traffic)
{
    weft_tuning other = self->chosen;
    weft_span wins = {0, 0};

    other.one_copy_bytes[traffic] = sizes_around(MIN_BLOCK_BYTES, MAX_BLOCK_BYTES);
    for (size_t bytes = MIN_BLOCK_BYTES; bytes <= MAX_BLOCK_BYTES; bytes *= 4) {
        double gain;

        WEFT_TRY(compare(self, &other, traffic, bytes, &gain));
        if (gain > MARGIN)
            wins = weft_span_hull(wins, sizes_around(bytes, bytes));
    }
    self->chosen.one_copy_bytes[traffic] = wins;
    return WEFT_OK;
}

/* These calls fault in the pages of the slots and the pair buffers. If the kernel refuses the last
 * one's reads, its tuning shows that. */
static weft_status warm_up(probe *self)
{
    weft_tuning one_copy = self->chosen;
    double unused = 0;

    one_copy.one_copy_bytes[WEFT_TWO_WAY] = sizes_around(MIN_BLOCK_BYTES, MIN_BLOCK_BYTES);
    WEFT_TRY(take_sample(self, &self->chosen, WEFT_ONE_WAY, WEFT_SLOT_BYTES, &unused));
    WEFT_TRY(take_sample(self, &self->chosen, WEFT_TWO_WAY, BLOCK_BYTES, &unused));
    WEFT_TRY(take_sample(self, &one_copy, WEFT_TWO_WAY, MIN_BLOCK_BYTES, &unused));
    self->chosen.allows_one_copy = self->rounds.tuning.one_copy_bytes[WEFT_TWO_WAY].count > 0;
    return WEFT_OK;
}

static weft_status measure(probe *self)
{
    self->deadline = weft_after(weft_monotonic(), BUDGET_MS);
    WEFT_TRY(warm_up(self));
#if defined(__x86_64__)
    WEFT_TRY(choose_string_copy(self));
    WEFT_TRY(choose_non_temporal(self));
#endif
    WEFT_TRY(choose_chunk(self));
    for (int traffic = 0; self->chosen.allows_one_copy && traffic < WEFT_TRAFFIC_KINDS; traffic++)
        WEFT_TRY(choose_one_copy(self, traffic));
    return WEFT_OK;
}

/* Measures, unless rank 0 remembers a tuning or either rank lacks the memory. */
static weft_status measure_once(probe *self, const weft_tuning *known)
{
    weft_rounds *rounds = &self->rounds;
    bool wants = known->chunk_bytes == 0;

    WEFT_TRY(share(rounds, &self->opening, &wants, sizeof wants));
    if (!wants) {
        self->chosen = *known;
        return WEFT_OK;
    }
    self->buffer = mmap(NULL, BUFFER_BYTES, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    bool have_buffers = self->buffer != MAP_FAILED;
    weft_status status = weft_rounds_all(rounds, &have_buffers);
    if (status == WEFT_OK && have_buffers)
        status = measure(self);
    if (self->buffer != MAP_FAILED)
        munmap(self->buffer, BUFFER_BYTES);
    /* Each measurement ends in a round with inline data, so the peer has left the slots. */
    if (status == WEFT_OK && rounds->rank == 0)
        weft_segment_trim_probe(rounds->segment);
    return status;
}

/* Replaces `*tuning`, which is what this process remembers, on rank 0. */
static weft_status find_tuning(const weft_rounds *group, const weft_call *opening,
                               const weft_tuning *defaults, weft_tuning *tuning)
{
    probe *self = weft_calloc(sizeof *self, "the probe");

    if (!self)
        return weft_monitor_fail(group->monitor, WEFT_ERR_RESOURCE);
    self->opening = *opening;
    self->chosen = *defaults;
    weft_status status = weft_rounds_open(&self->rounds, group->monitor,
                                          &group->segment->probe_slots, group->kernels);
    status =
        status == WEFT_OK ? measure_once(self, tuning) : weft_monitor_fail(group->monitor, status);
    *tuning = self->chosen;
    weft_rounds_close(&self->rounds);
    free(self);
    return status;
}

weft_status weft_probe_run(weft_rounds *rounds, weft_switch one_copy, bool is_oversubscribed,
                           uint64_t timeout_ms)
{
    const weft_tuning defaults = {.uses_non_temporal = true, .chunk_bytes = USUAL_CHUNK_BYTES};
    const weft_call opening = {WEFT_CALL_PROBE, .timeout_ms = timeout_ms};
    weft_tuning tuning = weft_probe_recall();

    if (rounds->size == 1) {
        weft_rounds_tune(rounds, tuning.chunk_bytes > 0 ? &tuning : &defaults);
        return WEFT_OK;
    }
    if (one_copy == WEFT_SWITCH_OFF)
        weft_one_copy_forbid(rounds->segment, rounds->rank);
    if (rounds->rank < 2)
        WEFT_TRY(find_tuning(rounds, &opening, &defaults, &tuning));

    struct {
        weft_tuning tuning;
        bool forces_one_copy;
    } agreed = {tuning, one_copy == WEFT_SWITCH_ON};
    agreed.tuning.is_oversubscribed = is_oversubscribed;
    WEFT_TRY(share(rounds, &opening, &agreed, sizeof agreed));
    weft_probe_remember(&agreed.tuning);

    if (agreed.tuning.is_oversubscribed)
        agreed.tuning.chunk_bytes = OVERSUBSCRIBED_CHUNK_BYTES;
    for (int traffic = 0; agreed.forces_one_copy && traffic < WEFT_TRAFFIC_KINDS; traffic++)
        agreed.tuning.one_copy_bytes[traffic] = sizes_around(MIN_BLOCK_BYTES, MAX_BLOCK_BYTES);
    weft_rounds_tune(rounds, &agreed.tuning);
    weft_local_monitor_note_call(&rounds->monitor->local, WEFT_CALL_NONE, 0);
    return WEFT_OK;
}
