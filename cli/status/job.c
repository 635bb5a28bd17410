/* Sorting reports into jobs, groups and ranks. Two reports belong to one job if they are of one
 * group, or of one rank: the same process and owner. */
#include "status/job.h"

#include "base/clock.h"
#include "options.h"

#include <stdlib.h>

/* A waiting thread renews its wait 20 times a second, unless it is frozen. */
enum { STALE_MS = 2000 };

typedef struct entry {
    const weft_group_report *report;
    const cli_source *source;
    struct entry *joined; /* towards the entry that stands for its job; NULL in that one */
    bool is_chosen;       /* in that one: the job has a chosen process */
} entry;

void *cli_array(size_t count, size_t size)
{
    void *array = weft_calloc(count * size, "the job's state");

    if (!array) {
        cli_say("status: %s", weft_last_error());
        exit(EXIT_FAILURE);
    }
    return array;
}

static int compare(uint64_t a, uint64_t b)
{
    return (a > b) - (a < b);
}

static entry *job_of(entry *self)
{
    while (self->joined) {
        entry *next = self->joined;
        self->joined = next->joined ? next->joined : next;
        self = next;
    }
    return self;
}

/* These sort pointers to entries. */
static int by_rank(const void *a, const void *b)
{
    const weft_group_report *x = (*(entry *const *)a)->report, *y = (*(entry *const *)b)->report;
    return x->head.process != y->head.process ? compare(x->head.process, y->head.process)
                                              : compare(x->owner, y->owner);
}

static int by_group(const void *a, const void *b)
{
    const weft_group_report *x = (*(entry *const *)a)->report, *y = (*(entry *const *)b)->report;
    return x->size != y->size ? y->size - x->size : compare(x->group, y->group);
}

static int by_job_and_group(const void *a, const void *b)
{
    const entry *x = job_of(*(entry *const *)a), *y = job_of(*(entry *const *)b);
    return x != y ? compare((uintptr_t)x, (uintptr_t)y) : by_group(a, b);
}

static void join_equal(entry **entries, size_t count, int (*order)(const void *, const void *))
{
    qsort(entries, count, sizeof *entries, order);
    for (size_t i = 1; i < count; i++) {
        entry *earlier = job_of(entries[i - 1]), *later = job_of(entries[i]);
        if (order(&entries[i - 1], &entries[i]) == 0 && earlier != later) {
            later->joined = earlier;
            earlier->is_chosen |= later->is_chosen;
        }
    }
}

/* Counts the groups' reports, and fills in `entries` unless that is NULL. */
static size_t list_entries(const cli_survey *survey, entry *entries)
{
    size_t count = 0;

    WEFT_FOR_EACH (cli_source, source, &survey->sources) {
        size_t at = 0;
        for (const weft_report *each; (each = weft_reports_at(&source->reports, at));
             at += each->bytes) {
            const weft_group_report *report = weft_group_report_parse(each);
            if (report && entries)
                entries[count] = (entry){report, source, NULL, source->is_chosen};
            count += report != NULL;
        }
    }
    return count;
}

/* ---- One job */

static int by_number(const void *a, const void *b)
{
    return compare((uint64_t)((const cli_rank *)a)->number,
                   (uint64_t)((const cli_rank *)b)->number);
}

static cli_rank *find_rank(const cli_job_view *job, int number)
{
    return bsearch(&(cli_rank){number}, job->ranks, job->rank_count, sizeof *job->ranks, by_number);
}

static bool starts_group(entry **entries, size_t i)
{
    return i == 0 || by_group(&entries[i - 1], &entries[i]) != 0;
}

/* The job's ranks are those that any of its groups lists. */
static void list_ranks(cli_job_view *job, entry **entries, size_t count)
{
    size_t listed = 0;

    for (size_t i = 0; i < count; i++)
        listed += starts_group(entries, i) ? (size_t)entries[i]->report->size : 0;
    job->ranks = cli_array(listed, sizeof *job->ranks);
    listed = 0;
    for (size_t i = 0; i < count; i++)
        for (int rank = 0; starts_group(entries, i) && rank < entries[i]->report->size; rank++)
            job->ranks[listed++].number = weft_group_report_job_rank(entries[i]->report, rank);
    qsort(job->ranks, listed, sizeof *job->ranks, by_number);
    for (size_t i = 0; i < listed; i++)
        if (i == 0 || job->ranks[i].number != job->ranks[i - 1].number)
            job->ranks[job->rank_count++] = job->ranks[i];
}

static void add_group(cli_job_view *job, const weft_group_report *report)
{
    cli_group *group = &job->groups[job->group_count++];

    *group = (cli_group){report->group, report->size,
                         cli_array((size_t)report->size, sizeof *group->members)};
    for (int rank = 0; rank < group->size; rank++) {
        cli_rank *member = find_rank(job, weft_group_report_job_rank(report, rank));
        group->members[rank].rank = member;
        if (report->spans_hosts && member->state == CLI_ABSENT)
            member->state = CLI_SILENT;
    }
}

static cli_rank_state state_of(const entry *self)
{
    const weft_group_report *report = self->report;
    cli_rank_state state = CLI_RUNNING;

    if (self->source->is_stopped)
        return CLI_STOPPED;
    for (const weft_reported_wait *wait = report->waits; wait < report->waits + WEFT_WAIT_KINDS;
         wait++) {
        if (wait->since != 0 && report->head.read_at > weft_after(wait->renewed_at, STALE_MS))
            return CLI_SILENT;
        if (wait->since != 0 && wait->hop.main_wait != WEFT_MAIN_IS_FREE)
            state = CLI_WAITING;
    }
    return state;
}

static void add_member(cli_group *group, const entry *self)
{
    const weft_group_report *report = self->report;
    cli_member *member = &group->members[report->rank];
    cli_rank *rank = member->rank;

    if (!rank->report || state_of(self) < rank->state)
        rank->state = state_of(self);
    rank->report = member->report = report;
    rank->pid = self->source->pid != 0 ? self->source->pid : report->pid;
    rank->host = report->host;
    member->source = self->source;
    group->last_collective = weft_max(group->last_collective, report->last_collective);
    if (report->failure[0] != '\0')
        group->failure = report->failure;
}

/* A stopped rank on another host does not answer, but its neighbours there can see why. */
static void note_stopped(const cli_job_view *job, const weft_group_report *report)
{
    for (const weft_reported_wait *wait = report->waits; wait < report->waits + WEFT_WAIT_KINDS;
         wait++) {
        cli_rank *found = wait->since != 0 ? find_rank(job, wait->stopped) : NULL;
        if (found && !found->report)
            found->state = CLI_STOPPED;
    }
}

static void note_unanswered(const cli_survey *survey, const cli_group *group)
{
    WEFT_FOR_EACH (cli_unanswered, each, &survey->unanswered) {
        cli_rank *rank = each->group == group->id && each->rank < group->size
                             ? group->members[each->rank].rank
                             : NULL;
        if (rank && !rank->report) {
            rank->host = each->address;
            rank->state = each->has_ended ? CLI_ABSENT : CLI_SILENT;
        }
    }
}

/* `entries` are sorted by group. */
static cli_job_view *make_job(const cli_survey *survey, entry **entries, size_t count)
{
    cli_job_view *job = cli_array(1, sizeof *job);

    job->groups = cli_array(count, sizeof *job->groups);
    list_ranks(job, entries, count);
    for (size_t i = 0; i < count; i++) {
        if (starts_group(entries, i))
            add_group(job, entries[i]->report);
        add_member(&job->groups[job->group_count - 1], entries[i]);
    }
    for (size_t i = 0; i < job->group_count; i++)
        note_unanswered(survey, &job->groups[i]);
    for (size_t i = 0; i < count; i++)
        note_stopped(job, entries[i]->report);
    return job;
}

weft_list cli_jobs_assemble(const cli_survey *survey)
{
    const size_t count = list_entries(survey, NULL);
    entry *entries = cli_array(count, sizeof *entries), **sorted = cli_array(count, sizeof *sorted);
    weft_list jobs = {0};

    list_entries(survey, entries);
    for (size_t i = 0; i < count; i++)
        sorted[i] = &entries[i];
    join_equal(sorted, count, by_rank);
    join_equal(sorted, count, by_group);
    qsort(sorted, count, sizeof *sorted, by_job_and_group);
    for (size_t first = 0, end = 0; first < count; first = end) {
        while (end < count && job_of(sorted[end]) == job_of(sorted[first]))
            end++;
        if (job_of(sorted[first])->is_chosen)
            weft_list_append(&jobs, &make_job(survey, sorted + first, end - first)->link);
    }
    free(sorted);
    free(entries);
    return jobs;
}
