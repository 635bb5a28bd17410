/* Each rank holds a record lock on one byte of the memfd, which shows that it is alive. The kernel
 * drops the lock when the process ends, and a forked child does not inherit it. Closing any
 * descriptor of the file drops the lock too, so ranks that share a process close theirs
 * together. */
#include "transport/shm/segment.h"

#include "base/process.h"
#include "base/process_stat.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    RING_BYTES = 256 << 10,
    MIN_RING_BYTES = 16 << 10,
    INBOUND_BYTES = 4 << 20, /* a rank's rings shrink to stay within this */
};

static weft_list segments; /* under the process lock */

/* Takes the pages for `bytes` at the end of the layout so far. Without a `base` it only counts. */
static void *take(weft_segment *segment, char *base, size_t bytes)
{
    const size_t start = segment->bytes;

    segment->bytes += weft_round_up(bytes, (size_t)getpagesize());
    return base ? base + start : NULL;
}

static void lay_out_slots(weft_segment *segment, char *base, size_t ranks, weft_slots *slots)
{
    static const size_t strides[] = {WEFT_SHORT_SLOT_BYTES, WEFT_MEDIUM_SLOT_BYTES,
                                     WEFT_SLOT_BYTES};
    const size_t share = WEFT_SLOT_BYTES / weft_max(ranks - 1, 1);
    const size_t side = weft_pair_matrix_side(ranks);

    slots->ranks = ranks;
    slots->pair_buffer_bytes =
        weft_max(share - share % WEFT_CACHE_LINE, WEFT_MIN_PAIR_BUFFER_BYTES);
    slots->flag_lines = take(segment, base, 2 * ranks * sizeof(weft_flag_line));
    for (size_t i = WEFT_SLOT_SIZES; i-- > 0;)
        slots->arrays[i] =
            i + 1 < WEFT_SLOT_SIZES && ranks <= WEFT_FEW_RANKS
                ? slots->arrays[i + 1]
                : (weft_slot_array){take(segment, base, 2 * ranks * strides[i]), strides[i]};
    slots->pair_buffers = take(segment, base, side * side * slots->pair_buffer_bytes);
}

static weft_fifo_layout lay_out_fifo(size_t ranks)
{
    weft_fifo_layout layout = {RING_BYTES, RING_BYTES};

    while (layout.ring_bytes > MIN_RING_BYTES && ranks * layout.ring_bytes > INBOUND_BYTES)
        layout.ring_bytes /= 2;
    while (layout.swap_bytes > layout.ring_bytes / WEFT_FIFO_CHUNKS &&
           ranks * layout.swap_bytes > INBOUND_BYTES / 4)
        layout.swap_bytes /= 2;
    return layout;
}

static void lay_out(weft_segment *segment, int size, char *base)
{
    const size_t ranks = (size_t)size;

    segment->size = size;
    segment->fifo_layout = lay_out_fifo(ranks);

    segment->bytes = 0;
    segment->control =
        take(segment, base, sizeof(weft_shm_control) + ranks * sizeof(weft_rank_state));
    segment->senders = take(segment, base, ranks * weft_rank_words(size) * sizeof(uint64_t));
    lay_out_slots(segment, base, ranks, &segment->slots);
    lay_out_slots(segment, base, size > 1 ? 2 : 0, &segment->probe_slots);
    segment->fifos = take(segment, base, ranks * ranks * weft_fifo_bytes(segment->fifo_layout));
    segment->chains = take(segment, base, ranks * sizeof(weft_chain_slot));
    if (base) {
        segment->slots.eventcount = &segment->control->eventcount;
        segment->probe_slots.eventcount = &segment->control->probe_eventcount;
    }
}

void weft_segment_trim_probe(const weft_segment *segment)
{
    char *start = segment->probe_slots.arrays->first;
    madvise(start, (size_t)(segment->fifos - start), MADV_REMOVE);
}

static struct flock lock_of(int rank)
{
    return (struct flock){.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = rank, .l_len = 1};
}

static weft_status map_new(int fd, const struct stat *info, int size, weft_segment **out)
{
    weft_segment layout;

    lay_out(&layout, size, NULL);
    /* Mapping past the end succeeds, then raises SIGBUS on access. */
    if ((size_t)info->st_size < layout.bytes)
        return weft_fail(WEFT_ERR_MISMATCH, "the group's memory has %zu bytes, but needs %zu",
                         (size_t)info->st_size, layout.bytes);
    char *base = mmap(NULL, layout.bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (base == MAP_FAILED)
        return weft_fail_errno("cannot map %zu bytes of shared memory, for which ulimit -v must "
                               "have room",
                               layout.bytes);
    weft_segment *segment = weft_calloc(sizeof *segment + (size_t)size * sizeof(int), "a group");
    if (!segment) {
        munmap(base, layout.bytes);
        return WEFT_ERR_RESOURCE;
    }
    madvise(base, layout.bytes, MADV_DONTFORK);
    /* A core dump would fault in every unused FIFO. */
    madvise(base, layout.bytes, MADV_DONTDUMP);

    lay_out(segment, size, base);
    for (int rank = 0; rank < size; rank++)
        segment->fds[rank] = -1;
    segment->fd = fd;
    segment->generation = weft_process_generation();
    segment->inode = info->st_ino;
    weft_list_prepend(&segments, &segment->link);
    *out = segment;
    return WEFT_OK;
}

static weft_status find_or_map(int fd, int size, weft_segment **out)
{
    struct stat info;

    if (fstat(fd, &info) != 0)
        return weft_fail_errno("cannot inspect the group's memory");
    WEFT_FOR_EACH (weft_segment, each, &segments) {
        *out = each;
        if (each->inode == info.st_ino && each->generation == weft_process_generation())
            return WEFT_OK;
    }
    return map_new(fd, &info, size, out);
}

weft_status weft_segment_attach(int fd, int rank, int size, weft_segment **segment)
{
    struct flock lock = lock_of(rank);
    weft_status status;

    weft_process_lock();
    if (fcntl(fd, F_SETLK, &lock) != 0)
        status = weft_fail_errno("cannot lock rank %d's place in the group's memory", rank);
    else
        status = find_or_map(fd, size, segment);
    if (status == WEFT_OK) {
        (*segment)->fds[rank] = fd;
        (*segment)->users++;
    }
    weft_process_unlock();
    if (status != WEFT_OK)
        weft_fd_close(fd);
    return status;
}

weft_status weft_segment_check_size(size_t bytes)
{
    struct rlimit limit;

    if (getrlimit(RLIMIT_FSIZE, &limit) != 0 || bytes <= limit.rlim_cur)
        return WEFT_OK;
    return weft_fail(WEFT_ERR_RESOURCE,
                     "shared memory needs a file of %zu bytes, but ulimit -f allows %zu", bytes,
                     (size_t)limit.rlim_cur);
}

weft_status weft_segment_create(int rank, int size, weft_segment **segment)
{
    weft_segment layout;

    lay_out(&layout, size, NULL);
    WEFT_TRY(weft_segment_check_size(layout.bytes));
    weft_process_lock();
    const int fd = weft_fd_adopt(memfd_create("weft", MFD_CLOEXEC));
    weft_process_unlock();
    if (fd >= 0 && ftruncate(fd, (off_t)layout.bytes) == 0)
        return weft_segment_attach(fd, rank, size, segment);

    const weft_status status =
        weft_fail_errno("cannot make %zu bytes of shared memory", layout.bytes);
    weft_fd_close(fd);
    return status;
}

void weft_segment_release(weft_segment *segment)
{
    weft_process_lock();
    const bool last = --segment->users == 0;
    if (last)
        weft_list_remove(&segments, &segment->link);
    weft_process_unlock();
    if (!last)
        return;
    munmap(segment->control, segment->bytes);
    for (int rank = 0; rank < segment->size; rank++)
        weft_fd_close(segment->fds[rank]);
    free(segment);
}

/* A process does not see its own locks. */
static bool is_in_this_process(const weft_segment *segment, int rank)
{
    weft_process_lock();
    const bool is_here = segment->fds[rank] >= 0;
    weft_process_unlock();
    return is_here;
}

bool weft_segment_is_held(weft_segment *segment, int rank)
{
    struct flock lock = lock_of(rank);
    return is_in_this_process(segment, rank) || fcntl(segment->fd, F_GETLK, &lock) != 0 ||
           lock.l_type != F_UNLCK;
}

pid_t weft_segment_holder(weft_segment *segment, int rank)
{
    struct flock lock = lock_of(rank);

    if (fcntl(segment->fd, F_GETLK, &lock) == 0 && lock.l_type != F_UNLCK)
        return lock.l_pid > 0 ? lock.l_pid : 0;
    return is_in_this_process(segment, rank) ? getpid() : 0;
}

bool weft_segment_is_stopped(weft_segment *segment, int rank)
{
    const pid_t process = weft_segment_holder(segment, rank);
    return process != 0 && process != getpid() && weft_process_stat_of(process).state == 'T';
}
