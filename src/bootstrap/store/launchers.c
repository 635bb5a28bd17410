/* What a launcher's variables say of this process. */
#include "bootstrap/store/launch.h"

#include "base/error.h"
#include "base/numbers.h"
#include "base/settings.h"

#include <weft/group.h>

#include <stdlib.h>
#include <string.h>

typedef struct launcher {
    const char *rank, *size;
    const char *local_size, *hosts; /* the ranks on this host, or else the number of hosts */
    bool is_also_sruns;             /* a plug-in of srun copies Slurm's values to them */
} launcher;

/* One launcher may run another, whose ranks have the variables of both. The inner come first. */
static const launcher launchers[] = {
    {"WEFT_RANK", "WEFT_SIZE"},
    {"RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"},
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"},
    {"MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE"},
    {"PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS", .is_also_sruns = true},
    {"FLUX_TASK_RANK", "FLUX_JOB_SIZE", .hosts = "FLUX_JOB_NNODES"},
    {"PMI_ID"}, /* MPICH's mpiexec -pmi-port */
    {"PALS_RANKID", .is_also_sruns = true},
    {"ALPS_APP_PE"},
    {"PMIX_RANK", .is_also_sruns = true},
    {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", .hosts = "SLURM_STEP_NUM_NODES"},
};

static const launcher *const end = launchers + WEFT_COUNT_OF(launchers);
static const launcher *const slurm = &launchers[WEFT_COUNT_OF(launchers) - 1];

static bool has_size(const launcher *self)
{
    return self->size && getenv(self->size);
}

static bool are_equal(const char *variable, const char *other)
{
    const char *first = getenv(variable), *second = getenv(other);
    return first && second && strcmp(first, second) == 0;
}

static bool repeats_slurm(const launcher *self)
{
    return self->is_also_sruns && are_equal(self->rank, slurm->rank) &&
           are_equal(self->size, slurm->size);
}

/* The innermost launcher that gives a size, or NULL. */
static const launcher *find_sized(void)
{
    for (const launcher *each = launchers; each < end; each++)
        if (has_size(each) && !repeats_slurm(each))
            return each;
    return NULL;
}

/* Slurm gives a batch script rank 0 and no step. Within a step, its rank has other names too: a
 * plug-in's, or one that a script has exported. */
static bool is_slurms_doing(const launcher *self, const char *rank)
{
    if (!has_size(slurm))
        return self == slurm && strcmp(rank, "0") == 0;
    return (self->size || self->is_also_sruns) && are_equal(self->rank, slurm->rank);
}

/* The innermost launcher that gives a rank and no size, or NULL. */
static const launcher *find_unsized(void)
{
    for (const launcher *each = launchers; each < end; each++) {
        const char *rank = weft_setting(each->rank);
        if (rank && !has_size(each) && !is_slurms_doing(each, rank))
            return each;
    }
    return NULL;
}

bool weft_launcher_is_present(void)
{
    return find_sized() || find_unsized();
}

weft_status weft_launcher_read(int *rank, int *size)
{
    const launcher *sized = find_sized(), *unsized = find_unsized();
    int64_t own = 0, all = 1;

    if (getenv("WEFT_RANK") && !getenv("WEFT_SIZE"))
        return weft_fail(WEFT_ERR_INVALID, "WEFT_RANK is set, so WEFT_SIZE must be too");
    /* A step may be only a shell or a launcher's daemons, so its size is not another launcher's. */
    if (unsized && (!sized || sized == slurm))
        return weft_fail(WEFT_ERR_INVALID,
                         "%s is \"%s\", but the launcher does not say how many ranks there are: "
                         "set WEFT_SIZE to their number, or to 1 for a process that runs alone",
                         unsized->rank, getenv(unsized->rank));
    if (sized) {
        WEFT_TRY(weft_setting_number(sized->size, 1, WEFT_MAX_RANKS, &all));
        const launcher *ranked = all > 1 && unsized && !getenv(sized->rank) ? unsized : sized;
        WEFT_TRY(weft_setting_number(ranked->rank, 0, all - 1, &own));
        if (all > 1 && !getenv(ranked->rank))
            return weft_fail(WEFT_ERR_INVALID, "%s is set, so %s must be too", sized->size,
                             sized->rank);
    }
    *rank = (int)own;
    *size = (int)all;
    return WEFT_OK;
}

bool weft_launcher_is_srun(void)
{
    return find_sized() == slurm;
}

/* 0 unless `variable` (optional) is set. */
static long number_in(const char *variable)
{
    const char *text = variable ? getenv(variable) : NULL;
    return text ? strtol(text, NULL, 10) : 0;
}

bool weft_launcher_spans_hosts(int size)
{
    for (const launcher *each = launchers; each < end; each++) {
        const long here = number_in(each->local_size), hosts = number_in(each->hosts);
        if (number_in(each->size) == size && (here > 0 || hosts > 0))
            return here > 0 ? here < size : hosts > 1;
    }
    return false;
}
