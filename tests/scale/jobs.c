#include "scale/jobs.h"

#include "support/store.h"

#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

enum { START_UP_MS = 300000 };

typedef struct rank_setup {
    job_layout layout;
    void (*function)(weft_group *);
    const weft_store *store;
    int rank;
    pthread_t thread;
} rank_setup;

static void *run_rank(void *context)
{
    const rank_setup *self = context;
    const int host = self->rank / (self->layout.ranks / self->layout.hosts);
    char label[16];
    weft_group *group;

    snprintf(label, sizeof label, "%d", host);
    CHECK_OK(weft_group_create(&(weft_group_options){.size = sizeof(weft_group_options),
                                                     .timeout_ms = START_UP_MS,
                                                     .rank = self->rank,
                                                     .ranks = self->layout.ranks,
                                                     .store = self->store,
                                                     .host_label = label},
                               &group));
    CHECK_EQ(weft_group_host(group, self->rank), host);
    self->function(group);
    weft_group_destroy(group);
    return NULL;
}

static _Noreturn void run_process(rank_setup first, int count)
{
    rank_setup *ranks = test_alloc((size_t)count * sizeof *ranks);

    prctl(PR_SET_PDEATHSIG, SIGKILL);
    for (int i = 0; i < count; i++) {
        ranks[i] = first;
        ranks[i].rank += i;
        if (i > 0)
            CHECK_EQ(pthread_create(&ranks[i].thread, NULL, run_rank, &ranks[i]), 0);
    }
    run_rank(&ranks[0]);
    for (int i = 1; i < count; i++)
        pthread_join(ranks[i].thread, NULL);
    free(ranks);
    exit(EXIT_SUCCESS);
}

/* Each of a process's ranks has descriptors of its own. */
static void allow_all_descriptors(void)
{
    struct rlimit limit;

    CHECK(getrlimit(RLIMIT_NOFILE, &limit) == 0);
    limit.rlim_cur = limit.rlim_max;
    CHECK(setrlimit(RLIMIT_NOFILE, &limit) == 0);
}

void job_run(job_layout layout, void (*function)(weft_group *), int survivors)
{
    const weft_store store = test_store_create();
    const int each = layout.ranks / layout.processes;

    if (each > 1)
        allow_all_descriptors();
    for (int process = 0; process < layout.processes; process++) {
        const pid_t child = fork();
        CHECK(child >= 0);
        if (child == 0)
            run_process((rank_setup){layout, function, &store, process * each}, each);
    }
    for (int process = 0, status; process < layout.processes; process++) {
        CHECK(wait(&status) > 0);
        CHECK(status == 0 || (WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL));
        survivors -= status == 0;
    }
    CHECK_EQ(survivors, 0);
    test_store_destroy(store);
}
