/* Finding a cycle in a job's wait-for graph, by depth-first search. */
#include "status/job.h"

#include <stdlib.h>

/* The marks of ranks. A rank on the path has its depth plus one. */
enum { UNSEEN = 0, FINISHED = -1 };

typedef struct search {
    cli_job_view *job;
    bool only_blocking;
    int *marks; /* by index in the job's ranks */
    const cli_wait **path;
} search;

static bool is_edge(const search *self, const cli_wait *wait)
{
    const bool blocks = wait->hop.main_wait == WEFT_MAIN_WAITS_HERE && !wait->hop.awaits_any;
    return wait->is_steady && (blocks || !self->only_blocking);
}

static bool finds_cycle(search *self, const cli_rank *from, int depth)
{
    int *mark = &self->marks[from - self->job->ranks];

    if (*mark > UNSEEN) {
        self->job->cycle = self->path + (*mark - 1);
        self->job->cycle_length = (size_t)(depth - (*mark - 1));
        return true;
    }
    if (*mark == FINISHED || !from->is_late || from->state < CLI_WAITING)
        return false;
    *mark = depth + 1;
    for (const cli_wait *wait = from->waits; wait; wait = wait->next) {
        const cli_group *group = wait->call->group;
        self->path[depth] = wait;
        for (int rank = 0; is_edge(self, wait) && rank < group->size; rank++)
            if (weft_ranks_have(&wait->call->late, rank) && cli_wait_needs(wait, rank) &&
                finds_cycle(self, group->members[rank].rank, depth + 1))
                return true;
    }
    *mark = FINISHED;
    return false;
}

static bool search_all(search *self)
{
    const cli_job_view *job = self->job;

    memset(self->marks, UNSEEN, job->rank_count * sizeof *self->marks);
    for (const cli_rank *rank = job->ranks; rank < job->ranks + job->rank_count; rank++)
        if (finds_cycle(self, rank, 0))
            return true;
    return false;
}

void cli_job_find_cycle(cli_job_view *job)
{
    search self = {job, true, cli_array(job->rank_count, sizeof *self.marks),
                   cli_array(job->rank_count, sizeof *self.path)};

    job->cycle = self.path;
    job->is_deadlock = search_all(&self);
    self.only_blocking = false;
    if (!job->is_deadlock)
        search_all(&self);
    free(self.marks);
}
