/* A job's state for people. */
#include "status/job.h"

#include "call/diagnostics.h"

#include <inttypes.h>
#include <stdio.h>

/* Beyond these the text gives a count. JSON has everything. */
enum { MOST_RANGES = 12, MOST_LINES = 16 };

static int count_of(const cli_group *group, const weft_rank_set *set)
{
    int count = 0;

    for (int rank = 0; rank < group->size; rank++)
        count += !set || weft_ranks_have(set, rank);
    return count;
}

/* Prints "ranks 0-3, 7" for the members in `set`, or for all if that is NULL. */
static void print_ranks(const cli_group *group, const weft_rank_set *set)
{
    const cli_member *members = group->members;
    int left = count_of(group, set), ranges = 0;

    printf(left == 1 ? "rank" : "ranks");
    for (int first = 0, last; first < group->size && ranges < MOST_RANGES; first = last + 1) {
        last = first;
        if (set && !weft_ranks_have(set, first))
            continue;
        while (last + 1 < group->size && (!set || weft_ranks_have(set, last + 1)) &&
               members[last + 1].rank->number == members[last].rank->number + 1)
            last++;
        printf("%s %d", ranges++ > 0 ? "," : "", members[first].rank->number);
        if (last > first)
            printf("-%d", members[last].rank->number);
        left -= last - first + 1;
    }
    if (left > 0)
        printf(" and %d more", left);
}

static void print_call(const cli_call *call)
{
    const cli_wait *wait = call->waits;
    const bool is_late = count_of(call->group, &call->late) > 0;

    printf("  %s%s: ", wait->kind == WEFT_IN_REPLAY ? "a replay of " : "",
           weft_hop_name(&wait->hop).chars);
    print_ranks(call->group, &call->waiting);
    printf(" %s waited %.1f s", call->count == 1 ? "has" : "have", call->seconds);
    if (is_late) {
        printf(wait->kind >= WEFT_WAIT_KINDS ? " for the accelerator of "
               : wait->hop.awaits_any        ? " for any of "
                                             : " for ");
        print_ranks(call->group, &call->late);
    } else if (wait->kind >= WEFT_WAIT_KINDS) {
        printf(" for the accelerator");
    } else if (weft_hop_is_collective(&wait->hop)) {
        printf(", and all ranks have reached it");
    }
    printf("\n");
}

static void print_group(const cli_group *group)
{
    weft_text last = {""};

    printf("group %08" PRIx32 ", ", (uint32_t)group->id);
    print_ranks(group, NULL);
    printf("\n");
    if (group->failure)
        printf("  broken: %s\n", group->failure);
    for (size_t i = 0; i < group->call_count && i < MOST_LINES; i++)
        print_call(&group->calls[i]);
    if (group->call_count > MOST_LINES)
        printf("  and %zu more calls\n", group->call_count - MOST_LINES);
    weft_describe_last_call(group->last_collective, &last);
    if (group->call_count == 0 && !group->failure)
        printf("  no rank waits (%s)\n", last.chars);
}

static void print_rank(const cli_rank *rank)
{
    static const char *const states[] = {
        [CLI_ABSENT] =
            "is in no group: it has not begun start-up, has ended, or cannot be seen from here",
        [CLI_SILENT] = "does not answer: it is stopped, cut off or gone",
        [CLI_STOPPED] = "is stopped",
        [CLI_RUNNING] = "is not waiting for any rank: it is computing, or waiting outside weft",
    };

    printf("rank %d ", rank->number);
    if (rank->report)
        printf("(process %d on %s) ", (int)rank->pid, rank->report->host);
    printf("%s\n", states[rank->state]);
}

/* A late rank that waits is no cause: the lines above say for whom. Stopped ranks come first. */
static void print_causes(const cli_job_view *job)
{
    static const cli_rank_state order[] = {CLI_STOPPED, CLI_SILENT, CLI_ABSENT, CLI_RUNNING};
    size_t count = 0;

    for (size_t i = 0; i < WEFT_COUNT_OF(order); i++) {
        for (const cli_rank *rank = job->ranks; rank < job->ranks + job->rank_count; rank++) {
            if (rank->state != order[i] || (rank->state == CLI_RUNNING && !rank->is_late))
                continue;
            if (count == 0)
                printf("\n");
            if (count++ < MOST_LINES)
                print_rank(rank);
        }
    }
    if (count > MOST_LINES)
        printf("and %zu more ranks\n", count - MOST_LINES);
}

static void print_cycle(const cli_job_view *job)
{
    if (job->cycle_length == 0)
        return;
    printf(job->is_deadlock ? "\nDeadlock: these ranks wait for each other.\n"
                            : "\nThese calls wait for each other. It is a deadlock unless a rank "
                              "goes on meanwhile.\n");
    for (size_t i = 0; i < job->cycle_length && i < MOST_LINES; i++) {
        const cli_wait *wait = job->cycle[i], *next = job->cycle[(i + 1) % job->cycle_length];
        printf("  rank %d waits in %s of group %08" PRIx32 " for rank %d\n",
               wait->member->rank->number, weft_hop_name(&wait->hop).chars,
               (uint32_t)wait->call->group->id, next->member->rank->number);
    }
    if (job->cycle_length > MOST_LINES)
        printf("  and %zu more ranks\n", job->cycle_length - MOST_LINES);
}

void cli_jobs_print_text(const weft_list *jobs)
{
    WEFT_FOR_EACH (cli_job_view, job, jobs) {
        printf("%sA job of %zu rank%s and %zu group%s\n\n", job->link.previous ? "\n" : "",
               job->rank_count, job->rank_count == 1 ? "" : "s", job->group_count,
               job->group_count == 1 ? "" : "s");
        for (size_t i = 0; i < job->group_count; i++)
            print_group(&job->groups[i]);
        print_causes(job);
        print_cycle(job);
    }
}
