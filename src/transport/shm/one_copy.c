#include "transport/shm/one_copy.h"

#include <sys/uio.h>

/* A read-modify-write, so that it is ordered after the kernel's reads. */
static bool is_forbidden(const weft_segment *segment, int rank)
{
    return atomic_fetch_or(&segment->control->members[rank].forbids_one_copy, 0);
}

/* NOLINTNEXTLINE(readability-non-const-parameter): the kernel writes to `to` */
bool weft_one_copy_read(weft_segment *segment, int rank, int peer, char *to, uint64_t from,
                        size_t bytes)
{
    if (is_forbidden(segment, rank) || is_forbidden(segment, peer))
        return false;
    /* NOLINTNEXTLINE(performance-no-int-to-ptr): the address is another process's */
    const struct iovec local = {to, bytes}, remote = {(void *)(uintptr_t)from, bytes};
    const pid_t process = weft_segment_holder(segment, peer);

    /* The second look at the holder shows that the PID has not passed to another process. */
    return process > 0 && process_vm_readv(process, &local, 1, &remote, 1, 0) == (ssize_t)bytes &&
           weft_segment_holder(segment, peer) == process && !is_forbidden(segment, peer);
}
