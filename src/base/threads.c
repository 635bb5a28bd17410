#include "base/threads.h"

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

weft_status weft_threads_read(int64_t given, size_t *threads)
{
    *threads = given > 0 ? (size_t)given : (size_t)omp_get_max_threads();
    return weft_check_range("threads", given, 0, MAX_THREADS);
}

size_t weft_thread_index(void)
{
    return (size_t)omp_get_thread_num();
}
