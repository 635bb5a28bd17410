#include "run/cores.h"

#include "base/machine.h"
#include "base/numbers.h"
#include "base/quota.h"
#include "base/threads.h"

#include <stdbool.h>
#include <stdlib.h>

static int by_topology(const void *a, const void *b)
{
    const cli_cpu *left = a, *right = b;

    if (left->package != right->package)
        return left->package - right->package;
    return left->core != right->core ? left->core - right->core : left->id - right->id;
}

static bool starts_core(const cli_cores *cores, int index)
{
    const cli_cpu *cpu = &cores->cpus[index];
    return index == 0 || cpu[-1].package != cpu->package || cpu[-1].core != cpu->core;
}

void cli_cores_find(cli_cores *cores)
{
    cpu_set_t allowed;

    cores->cpu_count = cores->core_count = 0;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0)
        return;
    for (int id = 0; id < CPU_SETSIZE; id++)
        if (CPU_ISSET(id, &allowed))
            cores->cpus[cores->cpu_count++] =
                (cli_cpu){id, weft_machine_number(id, "topology/physical_package_id", 0),
                          weft_machine_number(id, "topology/core_id", id)};
    qsort(cores->cpus, (size_t)cores->cpu_count, sizeof *cores->cpus, by_topology);
    for (int i = 0; i < cores->cpu_count; i++)
        cores->core_count += starts_core(cores, i);
}

int cli_cores_share(const cli_cores *cores, int rank, int ranks, cpu_set_t *share)
{
    /* Whole cores while they last, then hardware threads. */
    const bool by_core = ranks <= cores->core_count;
    const weft_span all = {0, (size_t)(by_core ? cores->core_count : cores->cpu_count)};
    const weft_span mine =
        ranks > cores->cpu_count ? all : weft_span_part(all, (size_t)rank, (size_t)ranks);
    size_t units = 0;

    CPU_ZERO(share);
    for (int i = 0; i < cores->cpu_count; i++) {
        units += !by_core || starts_core(cores, i);
        if (units > mine.start && units <= mine.start + mine.count)
            CPU_SET(cores->cpus[i].id, share);
    }
    return by_core ? weft_threads_within((int)mine.count, weft_quota_cpus() / ranks) : 1;
}
