/* The threads that a rank computes on. They are OpenMP's, as PyTorch's are. */
#ifndef WEFT_BASE_THREADS_H
#define WEFT_BASE_THREADS_H

#include <weft/status.h>

#include <stdatomic.h>

/* Checks a caller's thread count. 0 means OpenMP's default. OpenMP ignores CPU quotas, so the
 * default is cut to this process's share of its quota, unless OMP_NUM_THREADS is set. */
weft_status weft_threads_read(int64_t given, size_t *threads);

/* Limits the default thread count to `cpus`. */
void weft_threads_limit(double cpus);

/* How many of `threads` can run all the time on `cpus`, but at least one. */
static inline int weft_threads_within(int threads, double cpus)
{
    return cpus >= threads ? threads : cpus >= 1 ? (int)cpus : 1;
}

/* The same, in place and atomically. */
void weft_threads_lower(atomic_int *threads, double cpus);

/* The calling thread's index in the current parallel region. */
size_t weft_thread_index(void);

#endif
