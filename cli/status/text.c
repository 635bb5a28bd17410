/* A job's state for people. */
#include "status/job.h"

#include "call/diagnostics.h"

#include <inttypes.h>
#include <stdio.h>

/* Beyond these the text gives a count. JSON has everything. */
enum { MOST_RANGES = 12, MOST_LINES = 16, MOST_ALIKE = 8 };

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

/* One line: the members in `waiting` wait as `wait` does, for those in `late`. */
static void print_line(const cli_wait *wait, const weft_rank_set *waiting, double seconds,
                       const weft_rank_set *late)
{
    const cli_group *group = wait->call->group;
    const int root = wait->member->report->admitted_by - 1;

    printf("  %s%s: ", wait->kind == WEFT_IN_REPLAY ? "a replay of " : "",
           weft_hop_name(&wait->hop).chars);
    print_ranks(group, waiting);
    printf(" %s waited %.1f s", count_of(group, waiting) == 1 ? "has" : "have", seconds);
    if (count_of(group, late) > 0) {
        printf(wait->kind >= WEFT_WAIT_KINDS ? " for the accelerator of "
               : wait->hop.awaits_any        ? " for any of "
                                             : " for ");
        print_ranks(group, late);
    } else if (wait->kind >= WEFT_WAIT_KINDS) {
        printf(" for the accelerator");
    } else if (weft_hop_is_collective(&wait->hop)) {
        printf(", and all ranks have reached it");
    } else if (root >= 0 && root < group->size) {
        printf(". Only rank %d knows for whom: ask on its host", group->members[root].rank->number);
    }
    printf("\n");
}

/* A send or a receive gets a line of its own, since each has its own peers. */
static void print_transfer(const cli_wait *wait)
{
    const cli_group *group = wait->call->group;
    weft_rank_set waiting = {{0}}, late = {{0}};

    weft_ranks_add(waiting.words, (int)(wait->member - group->members));
    for (int rank = 0; rank < group->size; rank++)
        if (cli_wait_needs(wait, rank))
            weft_ranks_add(late.words, rank);
    print_line(wait, &waiting, wait->seconds, &late);
}

static void print_calls(const cli_group *group)
{
    size_t lines = 0;

    for (const cli_call *call = group->calls; call < group->calls + group->call_count; call++) {
        if (call->waits->kind != WEFT_IN_TRANSFER && lines++ < MOST_LINES)
            print_line(call->waits, &call->waiting, call->seconds, &call->late);
        for (size_t i = 0; call->waits->kind == WEFT_IN_TRANSFER && i < call->count; i++)
            if (lines++ < MOST_LINES)
                print_transfer(&call->waits[i]);
    }
    if (lines > MOST_LINES)
        printf("  and %zu more waits\n", lines - MOST_LINES);
}

static bool is_idle(const cli_group *group)
{
    return group->call_count == 0 && !group->failure;
}

static void print_group(const cli_group *group)
{
    weft_text last = {""};

    printf("group %08" PRIx32 ", ", (uint32_t)group->id);
    print_ranks(group, NULL);
    printf("\n");
    if (group->failure)
        printf("  broken: %s\n", group->failure);
    if (group->call_count > 0)
        print_calls(group);
    weft_describe_last_call(group->last_collective, &last);
    if (is_idle(group))
        printf("  no rank waits (%s)\n", last.chars);
}

static void print_groups(const cli_job_view *job)
{
    size_t idle = 0;

    for (const cli_group *group = job->groups; group < job->groups + job->group_count; group++)
        if (!is_idle(group) || idle++ < MOST_LINES)
            print_group(group);
    if (idle > MOST_LINES)
        printf("and %zu more groups in which no rank waits\n", idle - MOST_LINES);
}

static const char *describe(const cli_rank *rank)
{
    switch (rank->state) {
    case CLI_ABSENT:
        return rank->host ? "has ended, or has left the job"
                          : "is in no group: it has not begun start-up, has ended, or cannot be "
                            "seen from here";
    case CLI_SILENT:
        return rank->report
                   ? "waits, but has not run for 2 s: it is frozen, or its host is overloaded"
                   : "does not answer: it is stopped or cut off";
    case CLI_STOPPED:
        return "is stopped";
    default:
        return rank->waits
                   ? "has calls pending, but its main thread is computing, or waiting outside weft"
                   : "is not waiting for any rank: it is computing, or waiting outside weft";
    }
}

/* A late rank that waits is no cause: the groups say for whom it waits. */
static bool is_cause(const cli_rank *rank)
{
    if (rank->state == CLI_STOPPED || rank->state == CLI_SILENT)
        return true;
    return rank->state != CLI_WAITING && rank->is_late;
}

/* Prints the first few ranks in `state`, and counts the rest. */
static void print_causes(const cli_job_view *job, cli_rank_state state)
{
    size_t count = 0;

    for (const cli_rank *rank = job->ranks; rank < job->ranks + job->rank_count; rank++) {
        if (rank->state != state || !is_cause(rank) || count++ >= MOST_ALIKE)
            continue;
        printf("%srank %d ", count == 1 ? "\n" : "", rank->number);
        if (rank->report)
            printf("(process %d on %s) ", (int)rank->pid, rank->host);
        else if (rank->host)
            printf("(on %s) ", rank->host);
        printf("%s\n", describe(rank));
    }
    if (count > MOST_ALIKE)
        printf("and likewise %zu more\n", count - MOST_ALIKE);
}

static void print_cycle(const cli_job_view *job)
{
    if (job->cycle_length == 0)
        return;
    printf(job->is_deadlock ? "\nDeadlock: the main threads of these ranks wait for each other.\n"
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
        print_groups(job);
        for (cli_rank_state state = CLI_ABSENT; state <= CLI_RUNNING; state++)
            print_causes(job, state);
        print_cycle(job);
    }
}
