/* Which of a process's groups belong to one rank of one job: the `owner` of their nodes in the
 * wait-for graph. A subgroup has its parent's. A root group is matched against the other root
 * groups by its members' job ranks and processes. */
#include "api/internal.h"
#include "base/list.h"
#include "base/process.h"

#include <stdlib.h>

typedef struct member {
    int job_rank;
    uint64_t process; /* 0: not yet known */
} member;

struct weft_root_group {
    weft_link link;
    unsigned generation;
    uint64_t owner;
    int job_rank, size;
    bool is_part;
    bool has_thread_ranks; /* another member is in this process */
    pthread_t creator;
    member members[]; /* by rising job rank */
};

static weft_list roots; /* under the process lock */
static _Atomic uint64_t last_owner;

static int by_job_rank(const void *a, const void *b)
{
    return ((const member *)a)->job_rank - ((const member *)b)->job_rank;
}

static weft_root_group *describe(const weft_group_config *config, bool is_part,
                                 const weft_backend_instance *instance)
{
    weft_root_group *root = malloc(sizeof *root + (size_t)config->size * sizeof(member));

    if (!root)
        return NULL;
    *root = (weft_root_group){.generation = weft_process_generation(),
                              .job_rank = config->job_ranks[config->rank],
                              .size = config->size,
                              .is_part = is_part,
                              .creator = pthread_self()};
    for (int rank = 0; rank < config->size; rank++) {
        const uint64_t process =
            instance ? instance->backend->process_of(instance->state, rank) : 0;
        root->members[rank] = (member){config->job_ranks[rank], process};
        root->has_thread_ranks |= rank != config->rank && process == weft_process_id();
    }
    qsort(root->members, (size_t)root->size, sizeof(member), by_job_rank);
    return root;
}

/* The number of members in common, or 0 if the groups cannot belong to one rank of one job. */
static int count_shared(const weft_root_group *new, const weft_root_group *old)
{
    int shared = 0;

    if (new->generation != old->generation || new->job_rank != old->job_rank ||
        ((new->has_thread_ranks || old->has_thread_ranks) &&
         !pthread_equal(new->creator, old->creator)))
        return 0;
    for (const member *each = new->members; each < new->members + new->size; each++) {
        const member *same =
            bsearch(each, old->members, (size_t)old->size, sizeof *each, by_job_rank);
        if (same && each->process != 0 && each->process != same->process)
            return 0;
        shared += same != NULL;
    }
    /* A whole job contains all its parts. */
    return (new->is_part || shared == old->size) && (old->is_part || shared == new->size) ? shared
                                                                                          : 0;
}

static bool fits_all_roots_of(const weft_root_group *root, uint64_t owner)
{
    WEFT_FOR_EACH (weft_root_group, old, &roots)
        if (old->owner == owner && count_shared(root, old) == 0)
            return false;
    return true;
}

/* Under the process lock: the owner of the group most like `root`, or a new owner. */
static uint64_t match(const weft_root_group *root)
{
    uint64_t owner = 0;
    int most = 0;

    WEFT_FOR_EACH (weft_root_group, old, &roots) {
        const int shared = root ? count_shared(root, old) : 0;
        if (shared > most && fits_all_roots_of(root, old->owner)) {
            most = shared;
            owner = old->owner;
        }
    }
    return owner != 0 ? owner : ++last_owner;
}

uint64_t weft_owner_guess(const weft_group_config *config, bool is_part)
{
    /* A whole job may well be a new job, in which the same ranks are other processes. */
    weft_root_group *root = is_part ? describe(config, is_part, NULL) : NULL;

    weft_process_lock();
    const uint64_t owner = match(root);
    weft_process_unlock();
    free(root);
    return owner;
}

uint64_t weft_owner_find(const weft_group_config *config, bool is_part,
                         const weft_backend_instance *instance, weft_root_group **root)
{
    weft_root_group *self = *root = describe(config, is_part, instance);

    weft_process_lock();
    const uint64_t owner = match(self);
    if (self) {
        self->owner = owner;
        weft_list_append(&roots, &self->link);
    }
    weft_process_unlock();
    return owner;
}

void weft_root_group_remove(weft_root_group *root)
{
    if (!root)
        return;
    weft_process_lock();
    weft_list_remove(&roots, &root->link);
    weft_process_unlock();
    free(root);
}
