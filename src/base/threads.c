#include "base/threads.h"

#include "base/quota.h"
#include "base/settings.h"

#ifdef _OPENMP
#include <omp.h>
#else
static int omp_get_max_threads(void)
{
    return 1;
}

static int omp_get_thread_num(void)
{
    return 0;
}
#endif

enum { MAX_THREADS = 1024 };

static atomic_int limit = MAX_THREADS;

void weft_threads_lower(atomic_int *threads, double cpus)
{
    int old = atomic_load(threads);

    while (!atomic_compare_exchange_weak(threads, &old, weft_threads_within(old, cpus)))
        continue;
}

void weft_threads_limit(double cpus)
{
    weft_threads_lower(&limit, cpus);
}

static int default_threads(void)
{
    const int threads = omp_get_max_threads();

    if (weft_setting("OMP_NUM_THREADS"))
        return threads;
    return weft_threads_within(weft_threads_within(threads, limit), weft_quota_cpus());
}

weft_status weft_threads_read(int64_t given, size_t *threads)
{
    *threads = given > 0 ? (size_t)given : (size_t)default_threads();
    return weft_check_range("threads", given, 0, MAX_THREADS);
}

size_t weft_thread_index(void)
{
    return (size_t)omp_get_thread_num();
}
