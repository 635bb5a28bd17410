/* A job's state for programs, as docs/status.md describes it. */
#include "base/json.h"
#include "status/job.h"

#include <inttypes.h>

/* The separator before an item of a list that has `*count` items so far. */
static const char *comma(int *count)
{
    return (*count)++ > 0 ? ", " : "";
}

static void print_string(const char *key, const char *text)
{
    printf(", \"%s\": ", key);
    if (text)
        weft_json_write_string(stdout, text);
    else
        printf("null");
}

/* The members in `set`, or all if that is NULL. */
static void print_ranks(const char *key, const cli_group *group, const weft_rank_set *set)
{
    printf(", \"%s\": [", key);
    for (int rank = 0, count = 0; rank < group->size; rank++)
        if (!set || weft_ranks_have(set, rank))
            printf("%s%d", comma(&count), group->members[rank].rank->number);
    printf("]");
}

/* The fields that a group shares with its first call, which may be NULL. */
static void print_call(const cli_group *group, const cli_call *call)
{
    const weft_hop *hop = call ? &call->waits->hop : NULL;

    print_string("operation", hop ? weft_hop_operation(hop) : NULL);
    if (hop && weft_hop_is_collective(hop))
        printf(", \"sequence\": %" PRIu64, hop->number);
    else
        printf(", \"sequence\": null");
    printf(", \"seconds\": %.3f", call ? call->seconds : 0);
    print_ranks("waiting", group, call ? &call->waiting : &(weft_rank_set){{0}});
    print_ranks("waiting_for", group, call ? &call->late : &(weft_rank_set){{0}});
}

static void print_group(int number, const cli_job_view *job, size_t index)
{
    const cli_group *group = &job->groups[index];
    int count = 0;

    printf("{\"job\": %d, \"id\": \"%08" PRIx32 "\"", number, (uint32_t)group->id);
    print_ranks("ranks", group, NULL);
    print_call(group, group->call_count > 0 ? group->calls : NULL);
    print_string("error", group->failure);
    printf(", \"calls\": [");
    for (size_t i = 0; i < group->call_count; i++) {
        printf("%s{\"on_device\": %s", comma(&count),
               group->calls[i].waits->kind >= WEFT_WAIT_KINDS ? "true" : "false");
        print_call(group, &group->calls[i]);
        printf("}");
    }
    printf("]}");
}

static void print_rank(int number, const cli_job_view *job, size_t index)
{
    static const char *const states[] = {"absent", "silent", "stopped", "waiting", "running"};
    const cli_rank *rank = &job->ranks[index];

    printf("{\"job\": %d, \"rank\": %d", number, rank->number);
    print_string("state", states[rank->state]);
    print_string("host", rank->host);
    if (rank->report)
        printf(", \"pid\": %d}", (int)rank->pid);
    else
        printf(", \"pid\": null}");
}

static void print_cycle(int number, const cli_job_view *job, size_t index)
{
    int count = 0;

    (void)index;
    printf("{\"job\": %d, \"deadlock\": %s, \"ranks\": [", number,
           job->is_deadlock ? "true" : "false");
    for (size_t i = 0; i < job->cycle_length; i++)
        printf("%s%d", comma(&count), job->cycle[i]->member->rank->number);
    printf("]}");
}

void cli_jobs_print_json(const weft_list *jobs)
{
    static const struct {
        const char *opening;
        void (*print)(int number, const cli_job_view *job, size_t index);
    } lists[] = {{"{\"groups\": [", print_group},
                 {",\n \"ranks\": [", print_rank},
                 {",\n \"cycles\": [", print_cycle}};

    for (size_t list = 0; list < WEFT_COUNT_OF(lists); list++) {
        int number = 0, count = 0;

        printf("%s", lists[list].opening);
        WEFT_FOR_EACH (cli_job_view, job, jobs) {
            const size_t lengths[] = {job->group_count, job->rank_count, job->cycle_length > 0};
            for (size_t i = 0; i < lengths[list]; i++) {
                printf("%s\n  ", count++ > 0 ? "," : "");
                lists[list].print(number, job, i);
            }
            number++;
        }
        printf("]");
    }
    printf("}\n");
}
