#include "base/cpu_sharing.h"

#include "base/threads.h"
#include "base/wait.h"

#include <math.h>
#include <string.h>

void weft_cpus_find(weft_cpus *cpus)
{
    if (sched_getaffinity(0, sizeof cpus->mask, &cpus->mask) != 0)
        memset(&cpus->mask, 0xff, sizeof cpus->mask); /* more CPUs than the set holds */
    cpus->quotas = *weft_quotas_own();
}

void weft_crowd_add(weft_crowd *crowd, const weft_cpus *cpus)
{
    CPU_OR(&crowd->mask, &crowd->mask, &cpus->mask);
    crowd->ranks++;
    for (int own = 0; own < WEFT_MAX_QUOTAS; own++)
        for (int other = 0; other < WEFT_MAX_QUOTAS; other++)
            crowd->sharers[own] +=
                crowd->own->quotas.each[own].cgroup == cpus->quotas.each[other].cgroup;
}

double weft_crowd_share(const weft_crowd *crowd)
{
    const weft_quota *quotas = crowd->own->quotas.each;
    double least = INFINITY;

    for (int i = 0; i < WEFT_MAX_QUOTAS && quotas[i].cgroup != 0; i++) {
        const double share = quotas[i].cpus / crowd->sharers[i];
        least = share < least ? share : least;
    }
    return least;
}

bool weft_crowd_adapt(const weft_crowd *crowd)
{
    const double share = weft_crowd_share(crowd);
    const bool is_oversubscribed = CPU_COUNT(&crowd->mask) < crowd->ranks || share < 1;

    weft_threads_limit(share);
    if (is_oversubscribed)
        weft_wait_set_oversubscribed();
    return is_oversubscribed;
}
