/* Detects whether a machine's ranks oversubscribe its CPUs, by affinity masks and quotas. */
#ifndef WEFT_BASE_CPU_SHARING_H
#define WEFT_BASE_CPU_SHARING_H

#include "base/quota.h"

#include <sched.h>
#include <stdbool.h>

/* The CPUs that a rank may use. */
typedef struct weft_cpus {
    cpu_set_t mask;
    weft_quotas quotas;
} weft_cpus;

void weft_cpus_find(weft_cpus *cpus);

/* A machine's ranks, as one rank sees them. Set `own`, then add every rank, including that one. */
typedef struct weft_cpu_sharing {
    const weft_cpus *own;
    cpu_set_t mask;
    int ranks;
    int sharers[WEFT_MAX_QUOTAS]; /* the ranks that share each of `own`'s quotas */
} weft_cpu_sharing;

void weft_cpu_sharing_add(weft_cpu_sharing *sharing, const weft_cpus *cpus);

/* The rank's CPUs if each of its quotas is shared evenly; INFINITY without a quota. */
double weft_cpu_sharing_quota(const weft_cpu_sharing *sharing);

/* Adapts this process's waits and default threads. Returns whether ranks outnumber CPUs. */
bool weft_cpu_sharing_apply(const weft_cpu_sharing *sharing);

/* The cores that this rank has to itself, up to its default number of threads. */
size_t weft_cpu_sharing_cores(void);

#endif
