/* The CPU time that cgroups allow this process. A container's CPU limit is such a quota: it leaves
 * the affinity mask alone, and once it is spent all threads stop until its next period. */
#ifndef WEFT_BASE_QUOTA_H
#define WEFT_BASE_QUOTA_H

#include <stdint.h>

enum { WEFT_MAX_QUOTAS = 4 };

typedef struct weft_quota {
    uint64_t cgroup; /* equal for the processes of a machine that share it; 0: no quota */
    double cpus;     /* CPU time over elapsed time */
} weft_quota;

/* The quotas of a cgroup and its parents, smallest first. */
typedef struct weft_quotas {
    weft_quota each[WEFT_MAX_QUOTAS];
} weft_quotas;

/* From /proc and the cgroup file systems, v1 or v2, below the folder `root` ("": the real ones).
 * A cgroup that no mount shows, such as a container's parent, has no quota here. */
weft_quotas weft_quotas_read(const char *root);

/* This process's quotas, read once. */
const weft_quotas *weft_quotas_own(void);

/* This process's smallest quota, in CPUs, or INFINITY. */
double weft_quota_cpus(void);

#endif
