/* The calls that a group's ranks wait in, and the ranks that have not reached them. */
#include "status/job.h"

#include "base/clock.h"

#include <stdlib.h>

/* The longest that a wait's list of awaited ranks is out of date, and a margin. */
#define STEADY_NS (4 * WEFT_CLOCK_PERIOD)

static bool runs(const cli_rank *rank)
{
    return rank->state >= CLI_WAITING;
}

/* A rank's own sequence number says whether it has reached a collective. Whom the waiter needs next
 * says less: across hosts, that rank may itself be waiting in the collective. */
static bool is_late_for_collective(const cli_wait *wait, const cli_member *member, bool is_awaited)
{
    if (!member->report)
        return is_awaited || wait->member->report->spans_hosts;
    const uint64_t reached = wait->kind == WEFT_IN_DEVICE_COLLECTIVE
                                 ? member->report->last_on_device
                                 : member->report->last_collective >> 8;
    return reached < wait->hop.number || (runs(wait->member->rank) && !runs(member->rank));
}

bool cli_wait_needs(const cli_wait *wait, int rank)
{
    const cli_member *member = &wait->call->group->members[rank];
    const weft_group_report *own = wait->member->report;
    const bool is_awaited =
        wait->kind < WEFT_WAIT_KINDS && weft_group_report_awaits(own, wait->kind, rank);

    if (member == wait->member)
        return false;
    if (weft_hop_is_collective(&wait->hop))
        return is_late_for_collective(wait, member, is_awaited);
    if (own->is_open)
        return is_awaited;
    if (!member->report && rank + 1 == own->admitted_by)
        return false;
    /* In start-up a rank without a report has not begun, if it is one that would have been seen. */
    return member->report ? is_awaited && !runs(member->rank) : is_awaited || member->rank->report;
}

static int compare_calls(const cli_wait *a, const cli_wait *b)
{
    if (a->kind != b->kind)
        return (int)a->kind - (int)b->kind;
    if (a->hop.number != b->hop.number)
        return a->hop.number < b->hop.number ? -1 : 1;
    return strcmp(weft_hop_operation(&a->hop), weft_hop_operation(&b->hop));
}

/* Within a call, the waits of ranks that run come first. */
static int by_call(const void *left, const void *right)
{
    const cli_wait *a = left, *b = right;
    return compare_calls(a, b) != 0 ? compare_calls(a, b)
                                    : runs(b->member->rank) - runs(a->member->rank);
}

/* A stopped rank may have been stopped in a call that the others have left. A wait for a device
 * follows from any wait for a rank. Collectives keep their order, and transfers go by age. */
static int by_urgency(const void *left, const void *right)
{
    const cli_call *x = left, *y = right;
    const cli_wait *a = x->waits, *b = y->waits;

    if (runs(a->member->rank) != runs(b->member->rank))
        return runs(b->member->rank) - runs(a->member->rank);
    if (a->kind == WEFT_IN_TRANSFER && b->kind == WEFT_IN_TRANSFER)
        return (x->seconds < y->seconds) - (x->seconds > y->seconds);
    return compare_calls(a, b);
}

/* Counts the group's waits, and fills in `waits` unless that is NULL. */
static size_t list_waits(const cli_group *group, cli_wait *waits)
{
    size_t count = 0;

    for (cli_member *member = group->members; member < group->members + group->size; member++) {
        for (int kind = 0; member->report && kind < WEFT_REPORTED_WAIT_KINDS; kind++) {
            const weft_reported_wait *wait = &member->report->waits[kind];
            const uint64_t read_at = member->report->head.read_at;
            const uint64_t age = read_at - weft_min(wait->since, read_at);
            if (wait->since != 0 && waits)
                waits[count] = (cli_wait){.member = member,
                                          kind,
                                          wait->hop,
                                          (double)age / 1e9,
                                          .is_steady = age > member->source->delay + STEADY_NS};
            count += wait->since != 0;
        }
    }
    return count;
}

static void add_wait(cli_call *call, cli_wait *wait)
{
    const cli_group *group = call->group;
    cli_rank *waiter = wait->member->rank;
    /* Those who wait in one collective need the same ranks, so a few of them are enough to ask. */
    const bool adds_ranks = wait->kind == WEFT_IN_TRANSFER || wait < call->waits + WEFT_FEW_RANKS;

    wait->call = call;
    wait->next = waiter->waits;
    waiter->waits = wait;
    weft_ranks_add(call->waiting.words, (int)(wait->member - group->members));
    for (int rank = 0; adds_ranks && rank < group->size; rank++) {
        if (cli_wait_needs(wait, rank)) {
            weft_ranks_add(call->late.words, rank);
            group->members[rank].rank->is_late = true;
        }
    }
}

static void find_calls(cli_group *group)
{
    const size_t count = list_waits(group, NULL);

    if (count == 0)
        return;
    cli_wait *waits = cli_array(count, sizeof *waits);
    cli_call *call = NULL;

    group->calls = cli_array(count, sizeof *group->calls);
    list_waits(group, waits);
    qsort(waits, count, sizeof *waits, by_call);
    for (cli_wait *wait = waits; wait < waits + count; wait++) {
        if (!call || compare_calls(call->waits, wait) != 0) {
            call = &group->calls[group->call_count++];
            *call = (cli_call){group, wait};
        }
        call->count++;
        call->seconds = wait->seconds > call->seconds ? wait->seconds : call->seconds;
    }
    qsort(group->calls, group->call_count, sizeof *group->calls, by_urgency);
    for (call = group->calls; call < group->calls + group->call_count; call++)
        for (size_t i = 0; i < call->count; i++)
            add_wait(call, &call->waits[i]);
}

void cli_job_find_calls(cli_job_view *job)
{
    for (size_t i = 0; i < job->group_count; i++)
        find_calls(&job->groups[i]);
}
