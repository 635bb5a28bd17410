#include "group/fault/round.h"

#include "group/fault/rank.h"
#include "support/store.h"

#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    /* Long enough for a chain of waits to reach the victim, at 50 ms a rank. Across hosts a rank
     * takes 100 ms, and a stopped one counts as silent only after 500 ms. */
    TIMEOUT_MS = 300,
    MS_PER_RANK = 50,
    TIMEOUT_ACROSS_HOSTS_MS = 900,
    MS_PER_RANK_ACROSS_HOSTS = 150,
    /* Callbacks of different groups may start in different orders, and then hold each other up for
     * half a second without any fault. This allows for that twice. */
    CALLBACK_DELAYS_MS = 1000,
    /* Less than the ranks' long timeout, so that it cannot end a wait that should have failed. */
    HANG_SECONDS = TEST_TIMEOUT_MS / 2000,
    MOST_REPEATS = 3,
};

typedef struct supervisor {
    round_state *round;
    pid_t pids[TEST_MAX_RANKS]; /* 0: has ended */
    int running;
    double deadline;
} supervisor;

static uint64_t choose_timeout_ms(const plan *planned, int repeats)
{
    const uint64_t ranks = (uint64_t)planned->ranks;
    uint64_t ms = planned->hosts[0] != '\0'
                      ? TIMEOUT_ACROSS_HOSTS_MS + ranks * MS_PER_RANK_ACROSS_HOSTS
                      : TIMEOUT_MS + ranks * MS_PER_RANK;

    if (planned->has_subgroups && planned->program.style == PROGRAM_CALLBACKS)
        ms += CALLBACK_DELAYS_MS;
    return faults[planned->fault].status == WEFT_ERR_TIMEOUT ? ms << repeats : TEST_TIMEOUT_MS;
}

static round_state *create_round(const plan *planned, int repeats)
{
    round_state *round =
        mmap(NULL, sizeof *round, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pthread_barrierattr_t shared;

    CHECK(round != MAP_FAILED);
    round->plan = *planned;
    round->store = test_store_create();
    round->timeout_ms = choose_timeout_ms(planned, repeats);
    pthread_barrierattr_init(&shared);
    pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
    CHECK_EQ(pthread_barrier_init(&round->all_joined, &shared, (unsigned)planned->ranks), 0);
    CHECK_EQ(sem_init(&round->all_ended, true, 0), 0);
    return round;
}

static pid_t start_rank(round_state *round, int rank)
{
    const pid_t pid = fork();

    CHECK(pid >= 0);
    if (pid > 0)
        return pid;
    /* So a failed check in the supervisor ends the ranks, even a stopped one. */
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    rank_play(round, rank);
    exit(EXIT_SUCCESS);
}

/* Waits until a child ends or stops, and returns its rank. */
static int await_rank(const supervisor *self, int *status)
{
    sigset_t child;
    pid_t pid;

    sigemptyset(&child);
    sigaddset(&child, SIGCHLD);
    sigprocmask(SIG_BLOCK, &child, NULL);
    while ((pid = waitpid(-1, status, WNOHANG | WUNTRACED)) == 0) {
        if (test_seconds() > self->deadline)
            test_fail(__FILE__, __LINE__, "a hang: %d ranks have not ended", self->running);
        sigtimedwait(&child, NULL, &(struct timespec){.tv_sec = 1});
    }
    for (int rank = 0; rank < self->round->plan.ranks; rank++)
        if (self->pids[rank] == pid)
            return rank;
    test_fail(__FILE__, __LINE__, "a rank left process %d behind", (int)pid);
}

static bool ends_as_planned(const plan *planned, int rank, int status)
{
    if (rank != planned->victim || !faults[planned->fault].is_fatal)
        return status == 0;
    return planned->fault == FAULT_EXIT ? WIFEXITED(status) && WEXITSTATUS(status) == EXIT_PLANNED
                                        : WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL;
}

static void kill_ranks(const supervisor *self)
{
    for (int rank = 0; rank < self->round->plan.ranks; rank++)
        if (self->pids[rank] != 0)
            kill(self->pids[rank], SIGKILL);
}

/* False if the round stalled. */
static bool supervise(supervisor *self)
{
    const plan *planned = &self->round->plan;
    bool has_stalled = false;

    while (self->running > 0) {
        int status;
        const int rank = await_rank(self, &status);

        if (WIFSTOPPED(status)) {
            self->round->stops += rank == planned->victim;
            if (planned->fault == FAULT_PAUSE) {
                test_sleep(planned->length);
                kill(self->pids[rank], SIGCONT);
            }
            continue;
        }
        self->pids[rank] = 0;
        self->running--;
        has_stalled |= WIFEXITED(status) && WEXITSTATUS(status) == EXIT_STALLED;
        if (!has_stalled && !ends_as_planned(planned, rank, status))
            test_fail(__FILE__, __LINE__, "rank %d ended with wait status %#x", rank,
                      (unsigned)status);
        /* A stopped victim outlasts the others, which must leave without its help. */
        if (has_stalled || (planned->fault == FAULT_STOP && self->running == 1))
            kill_ranks(self);
    }
    return !has_stalled;
}

/* Across hosts, ranks that fail at the same moment each report their own cause. */
static void check_one_cause(const round_state *round)
{
    for (int group = 0; round->plan.hosts[0] == '\0' && group < PROGRAM_GROUPS; group++) {
        const char *first = "";

        for (int rank = 0; rank < round->plan.ranks; rank++) {
            const char *cause = round->causes[rank][group].chars;
            if (*first != '\0' && *cause != '\0' && strcmp(first, cause) != 0)
                test_fail(__FILE__, __LINE__, "one group has two causes: \"%s\" and \"%s\"", first,
                          cause);
            first = *first != '\0' ? first : cause;
        }
    }
}

static bool try_round(const plan *planned, int repeats, round_report *report)
{
    supervisor self = {create_round(planned, repeats), .running = planned->ranks};

    self.deadline = test_seconds() + (double)test_setting("WEFT_TEST_DEADLINE", HANG_SECONDS);
    for (int rank = 0; rank < planned->ranks; rank++)
        self.pids[rank] = start_rank(self.round, rank);
    const bool has_ended = supervise(&self);
    if (has_ended) {
        CHECK(self.round->injected_at > 0);
        CHECK_EQ(self.round->stops, planned->fault == FAULT_STOP || planned->fault == FAULT_PAUSE ||
                                        planned->fault == FAULT_LONG_PAUSE);
        check_one_cause(self.round);
        report->has_call_from_callback = self.round->calls_from_callbacks > 0;
    } else {
        report->early_timeout = self.round->early_timeout;
    }
    test_store_destroy(self.round->store);
    munmap(self.round, sizeof *self.round);
    return has_ended;
}

round_report round_run(const plan *planned)
{
    round_report report = {{""}};

    /* Any process that a rank leaves behind becomes a child of this one. */
    CHECK_EQ(prctl(PR_SET_CHILD_SUBREAPER, 1), 0);
    for (int repeats = 0; !try_round(planned, repeats, &report); repeats++)
        CHECK(repeats < MOST_REPEATS);
    CHECK(waitpid(-1, NULL, WNOHANG) < 0 && errno == ECHILD);
    return report;
}
