#include "coll/shm/alloc.h"

#include "base/inlining.h"
#include "base/process.h"

#include <weft/memory.h>

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/sysinfo.h>
#include <unistd.h>

typedef struct allocation {
    weft_link link;
    const weft_rounds *rounds;
    uint64_t number;
    unsigned generation;
    char *base;
    size_t bytes;
    weft_span mine;
} allocation;

static weft_list allocations; /* under the process lock */

static void discard(allocation *self)
{
    /* Peers may keep their mappings, so munmap alone would not free the pages. A forked child only
     * unmaps, since its parent still uses them. */
    if (self->generation == weft_process_generation())
        madvise(self->base + self->mine.start, self->mine.count, MADV_REMOVE);
    munmap(self->base, self->bytes);
    free(self);
}

/* Commits the pages now, when a shortage is an error. At first touch it would kill the process. */
static weft_status commit(int fd, size_t start, size_t bytes)
{
    const size_t most = (size_t)16 << 20; /* a signal undoes an fallocate, so keep each short */

    for (size_t done = 0; done < bytes;) {
        const size_t step = weft_min(most, bytes - done);
        if (fallocate(fd, 0, (off_t)(start + done), (off_t)step) == 0)
            done += step;
        else if (errno != EINTR)
            return weft_fail_errno("cannot allocate %zu bytes of shared memory", bytes);
    }
    return WEFT_OK;
}

static weft_status map(const weft_rounds *rounds, size_t start, size_t bytes, weft_span mine,
                       allocation **out)
{
    const int fd = rounds->segment->fd;

    WEFT_TRY(weft_segment_check_size(start + bytes));
    allocation *self = weft_calloc(sizeof *self, "an allocation's record");
    if (!self)
        return WEFT_ERR_RESOURCE;
    /* NOLINTNEXTLINE(clang-analyzer-unix.StdCLibraryFunctions): each rank's part has a page */
    char *base = mmap(NULL, bytes, PROT_READ, MAP_SHARED, fd, (off_t)start);
    *self = (allocation){.rounds = rounds,
                         .number = rounds->allocations,
                         .generation = weft_process_generation(),
                         .bytes = bytes,
                         .mine = mine,
                         .base = base};

    weft_status status;
    if (self->base == MAP_FAILED) {
        status = weft_fail_errno("cannot map %zu bytes of shared memory", bytes);
        free(self);
        return status;
    }
    if (mprotect(self->base + mine.start, mine.count, PROT_READ | PROT_WRITE) != 0)
        status = weft_fail_errno("cannot make %zu bytes of shared memory writable", mine.count);
    else
        status = commit(fd, start + mine.start, mine.count);
    if (status == WEFT_OK)
        *out = self;
    else
        discard(self);
    return status;
}

/* Gives every rank the allocation's size and its own part. */
static weft_status share_sizes(weft_rounds *rounds, size_t wanted, size_t *bytes, weft_span *mine)
{
    const size_t page = (size_t)getpagesize();
    struct sysinfo machine = {0};

    *(size_t *)weft_rounds_outgoing(rounds, sizeof wanted) = wanted;
    WEFT_TRY(weft_rounds_exchange(rounds));
    sysinfo(&machine);
    const size_t memory = (machine.totalram + machine.totalswap) * machine.mem_unit;

    *bytes = 0;
    for (int rank = 0; rank < rounds->size; rank++) {
        const size_t asked = *(const size_t *)weft_rounds_incoming(rounds, rank, sizeof wanted);
        if (asked > memory || *bytes + asked > memory) {
            const weft_text who = weft_monitor_local_name(rounds->monitor, rank);
            return weft_fail(WEFT_ERR_RESOURCE,
                             "alloc: %s asks for %zu bytes and those before it for %zu, but the "
                             "machine has %zu",
                             who.chars, asked, *bytes, memory);
        }
        const weft_span part = {*bytes, weft_round_up(weft_max(asked, 1), page)};
        if (rank == rounds->rank)
            *mine = part;
        *bytes += part.count;
    }
    return WEFT_OK;
}

WEFT_SLOW_PATH weft_status weft_shm_alloc(weft_rounds *rounds, const weft_call *call)
{
    const size_t start = rounds->segment->bytes + rounds->allocated_bytes;
    weft_span mine = {0, 0};
    allocation *self = NULL;
    size_t bytes;

    WEFT_TRY(share_sizes(rounds, call->alloc_bytes, &bytes, &mine));
    rounds->allocations++;
    rounds->allocated_bytes += bytes;

    weft_rounds_reopen(rounds);
    weft_status status = weft_in("alloc", map(rounds, start, bytes, mine, &self));
    if (status != WEFT_OK) {
        weft_rounds_refuse(rounds, weft_last_error());
        return status;
    }
    status = weft_rounds_exchange(rounds);
    if (status != WEFT_OK) {
        discard(self);
        return status;
    }
    weft_process_lock();
    weft_list_prepend(&allocations, &self->link);
    weft_process_unlock();
    *call->allocated = self->base + mine.start;
    return WEFT_OK;
}

weft_alloc_location weft_alloc_find(const weft_rounds *rounds, const char *data, size_t bytes)
{
    weft_alloc_location place = {0, NULL, 0};

    if (rounds->allocations == 0 || bytes == 0)
        return place;
    weft_process_lock();
    WEFT_FOR_EACH (allocation, each, &allocations) {
        const size_t into = (uintptr_t)data - (uintptr_t)(each->base + each->mine.start);
        if (each->rounds == rounds && into < each->mine.count && bytes <= each->mine.count - into)
            place = (weft_alloc_location){each->number, each->base, each->mine.start + into};
    }
    weft_process_unlock();
    return place;
}

void weft_alloc_detach(const weft_rounds *rounds)
{
    weft_process_lock();
    WEFT_FOR_EACH (allocation, each, &allocations)
        if (each->rounds == rounds)
            each->rounds = NULL;
    weft_process_unlock();
}

weft_status weft_free(void *memory)
{
    allocation *self = NULL;

    if (!memory)
        return WEFT_OK;
    weft_process_lock();
    WEFT_FOR_EACH (allocation, each, &allocations)
        if (each->base + each->mine.start == memory)
            self = each;
    if (self)
        weft_list_remove(&allocations, &self->link);
    weft_process_unlock();
    if (!self)
        return weft_fail(WEFT_ERR_INVALID, "free: %p is not from weft_alloc, or was freed", memory);
    discard(self);
    return WEFT_OK;
}
