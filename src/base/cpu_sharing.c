#include "base/cpu_sharing.h"

#include "base/threads.h"
#include "base/wait.h"

#include <math.h>
#include <string.h>

static atomic_int own_cores = CPU_SETSIZE; /* the fewest in any group so far */

void weft_cpus_find(weft_cpus *cpus)
{
    if (sched_getaffinity(0, sizeof cpus->mask, &cpus->mask) != 0)
        memset(&cpus->mask, 0xff, sizeof cpus->mask); /* more CPUs than the set holds */
    cpus->quotas = *weft_quotas_own();
}

void weft_cpu_sharing_add(weft_cpu_sharing *sharing, const weft_cpus *cpus)
{
    CPU_OR(&sharing->mask, &sharing->mask, &cpus->mask);
    sharing->ranks++;
    for (int own = 0; own < WEFT_MAX_QUOTAS; own++)
        for (int other = 0; other < WEFT_MAX_QUOTAS; other++)
            sharing->sharers[own] +=
                sharing->own->quotas.each[own].cgroup == cpus->quotas.each[other].cgroup;
}

double weft_cpu_sharing_quota(const weft_cpu_sharing *sharing)
{
    const weft_quota *quotas = sharing->own->quotas.each;
    double least = INFINITY;

    for (int i = 0; i < WEFT_MAX_QUOTAS && quotas[i].cgroup != 0; i++) {
        const double share = quotas[i].cpus / sharing->sharers[i];
        least = share < least ? share : least;
    }
    return least;
}

bool weft_cpu_sharing_apply(const weft_cpu_sharing *sharing)
{
    const double share = weft_cpu_sharing_quota(sharing);
    const bool is_oversubscribed = CPU_COUNT(&sharing->mask) < sharing->ranks || share < 1;

    weft_threads_lower(&own_cores, CPU_COUNT(&sharing->own->mask));
    weft_threads_lower(&own_cores, (double)CPU_COUNT(&sharing->mask) / sharing->ranks);
    weft_threads_limit(share);
    if (is_oversubscribed)
        weft_wait_set_oversubscribed();
    return is_oversubscribed;
}

size_t weft_cpu_sharing_cores(void)
{
    size_t threads = 1;

    weft_threads_read(0, &threads);
    return (size_t)weft_threads_within((int)threads, atomic_load(&own_cores));
}
