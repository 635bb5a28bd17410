#include "group/fault/rank.h"

#include "coll/shm/probe.h"
#include "group/fault/errors.h"
#include "group/fault/mismatch.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { STEPS_OF_SURVIVORS = 3, THREADS_END_SECONDS = 10 };

typedef struct player {
    round_state *round;
    const plan *plan;
    int rank;
    bool is_victim;
    weft_group_options options;
    program program;
    pthread_t aborter;
} player;

/* ---- The fault */

/* A timer needs no core, so the signal interrupts the rank wherever it is. */
static void signal_later(int number, double delay)
{
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = number};
    const struct itimerspec once = {.it_value.tv_nsec = (long)(delay * 1e9)};
    timer_t timer;

    CHECK(timer_create(CLOCK_MONOTONIC, &event, &timer) == 0);
    CHECK(timer_settime(timer, 0, &once, NULL) == 0);
}

static void *abort_later(void *context)
{
    const player *self = context;

    test_sleep(self->plan->delay);
    weft_group_abort(self->program.groups[0], PLANNED_ABORT);
    return NULL;
}

/* In one of the victim's groups. */
static void make_bad_call(const player *self)
{
    const plan *planned = self->plan;
    bad_call call = {self->program.groups[0], planned->victim, planned->victim, ~planned->seed,
                     .may_queue = self->program.style != PROGRAM_BLOCKING};
    const size_t index = test_random(&call.seed, PROGRAM_GROUPS);
    const int culprit =
        index > 0 ? rank_list_find(&planned->subgroups[index - 1], planned->victim) : -1;

    if (culprit >= 0) {
        call.group = self->program.groups[index];
        call.culprit = culprit;
    }
    if (call.group)
        (planned->fault == FAULT_MISMATCH ? make_mismatched_call : make_refused_call)(call);
}

static void inject(player *self)
{
    const plan *planned = self->plan;

    self->round->injected_at = test_seconds();
    switch (planned->fault) {
    case FAULT_KILL:
        signal_later(SIGKILL, planned->delay);
        break;
    case FAULT_EXIT:
        exit(EXIT_PLANNED);
    case FAULT_STOP:
    case FAULT_LONG_PAUSE:
    case FAULT_PAUSE:
        signal_later(SIGSTOP, planned->delay);
        break;
    case FAULT_TOO_LATE:
        CHECK_EQ(sem_wait(&self->round->all_ended), 0);
        break;
    case FAULT_LATE:
        test_sleep(planned->length);
        break;
    case FAULT_ABORT:
        CHECK_EQ(pthread_create(&self->aborter, NULL, abort_later, self), 0);
        break;
    default:
        break;
    }
}

static void before_step(void *context, int step)
{
    player *self = context;

    if (step != self->plan->step)
        return;
    if (self->is_victim)
        inject(self);
    if (self->plan->fault == FAULT_MISMATCH || self->plan->fault == FAULT_REFUSAL)
        make_bad_call(self);
}

/* The last rank to time out lets the victim go on. */
static void release_victim(round_state *round)
{
    if (++round->ended < round->plan.ranks - 1)
        return;
    sem_post(&round->all_ended);
    if (round->plan.fault == FAULT_LONG_PAUSE) {
        test_await(&round->stops, 1);
        CHECK_EQ(kill(round->victim, SIGCONT), 0);
    }
}

/* ---- Its errors */

/* Ends the round if a timeout came too soon to be the fault's. The other ranks must not take this
 * rank's exit for a wrong error, so the supervisor is left to end them. */
static void check_stall(round_state *round, weft_status status)
{
    const double injected_at = round->injected_at;
    const double waited_ms = injected_at > 0 ? 1e3 * (test_seconds() - injected_at) : 0;
    const bool is_early = status == WEFT_ERR_TIMEOUT && round->timeout_ms < TEST_TIMEOUT_MS &&
                          waited_ms < (double)round->timeout_ms / 2;

    if (is_early && !atomic_exchange(&round->has_stalled, true)) {
        round->early_timeout = weft_format("%s", weft_last_error());
        _exit(EXIT_STALLED);
    }
    while (round->has_stalled)
        pause();
}

static void check_error(const player *self, weft_status status)
{
    round_state *round = self->round;

    check_stall(round, status);
    if (round->injected_at == 0 ||
        !is_right_error(self->plan, round->has_aborted, status, weft_last_error()))
        test_fail(__FILE__, __LINE__, "the fault does not explain rank %d's error (%s)", self->rank,
                  weft_status_name(status));
}

/* With subgroups a rank that gives up aborts them all, as an application must: its peers would
 * otherwise wait for it in a group without the victim. In one group weft alone tells the peers. */
static void on_failure(void *context, weft_status status)
{
    const player *self = context;

    if (self->is_victim && self->plan->fault == FAULT_EXIT && self->round->injected_at > 0)
        return; /* the exit cancels its own calls */
    check_error(self, status);
    if (!self->plan->has_subgroups)
        return;
    self->round->has_aborted[self->rank] = true;
    for (int i = 0; i < PROGRAM_GROUPS; i++)
        if (self->program.groups[i])
            weft_group_abort(self->program.groups[i], FOLLOWING_ABORT);
}

/* Later calls fail too. The round compares their causes. */
static void check_broken(const player *self)
{
    for (int i = 0; i < PROGRAM_GROUPS; i++) {
        if (!self->program.groups[i])
            continue;
        check_error(self, weft_barrier(self->program.groups[i], NULL));
        self->round->causes[self->rank][i] = weft_format("%s", weft_last_error());
    }
}

/* ---- Groups */

static weft_group *join(const player *self, const rank_list *members)
{
    weft_group *group = NULL;

    if (rank_list_find(members, self->rank) >= 0)
        CHECK_OK(weft_group_subset(self->program.groups[0], members->ranks, (size_t)members->count,
                                   &self->options, &group));
    return group;
}

static void make_groups(player *self)
{
    const plan *planned = self->plan;
    weft_group **groups = self->program.groups;

    test_hosts_enter(&self->options,
                     planned->hosts[0] != '\0' && !test_over_network() ? planned->hosts : NULL);
    weft_probe_remember(&planned->tuning);
    CHECK_OK(weft_group_create(&self->options, &groups[0]));
    for (int i = 1; i < PROGRAM_GROUPS; i++)
        groups[i] = planned->has_subgroups ? join(self, &planned->subgroups[i - 1]) : groups[0];
    for (int i = 0; i < PROGRAM_GROUPS; i++)
        if (groups[i])
            CHECK_OK(weft_group_set_timeout(groups[i], self->round->timeout_ms));
    pthread_barrier_wait(&self->round->all_joined);
}

static void destroy_groups(const player *self)
{
    for (int i = self->plan->has_subgroups ? PROGRAM_GROUPS - 1 : 0; i >= 0; i--)
        weft_group_destroy(self->program.groups[i]);
}

static void survivors_go_on(const player *self)
{
    const plan *planned = self->plan;
    rank_list survivors = {0};

    for (int rank = 0; rank < planned->ranks; rank++)
        if (rank != planned->victim || !faults[planned->fault].is_fatal)
            survivors.ranks[survivors.count++] = rank;
    weft_group *group = join(self, &survivors);
    CHECK_OK(program_run(&(program){{group, group, group},
                                    planned->seed,
                                    STEPS_OF_SURVIVORS,
                                    PROGRAM_BLOCKING,
                                    planned->program.halvings}));
    test_group_works(group);
    weft_group_destroy(group);
}

/* ---- Leftovers */

typedef struct holdings {
    int descriptors, threads;
    int shared_mappings, named_mappings; /* the latter's files would outlive a killed rank */
} holdings;

static holdings count_holdings(void)
{
    holdings held = {test_count_entries("/proc/self/fd"), test_count_entries("/proc/self/task")};
    FILE *maps = fopen("/proc/self/maps", "r");
    char line[512];

    CHECK(maps);
    while (fgets(line, sizeof line, maps)) {
        const bool is_shared = strstr(line, " rw-s ") || strstr(line, "memfd:weft");
        held.shared_mappings += is_shared;
        held.named_mappings += is_shared && !strstr(line, "(deleted)");
    }
    fclose(maps);
    return held;
}

/* The threads of released streams and of callbacks end by themselves, the latter after an idle
 * time. The pauses grow, since each look costs more than a small collective. */
static void await_threads(int count)
{
    const double start = test_seconds();

    while (test_count_entries("/proc/self/task") > count) {
        const double waited = test_seconds() - start;
        if (waited > THREADS_END_SECONDS)
            test_fail(__FILE__, __LINE__, "a thread outlives its group");
        test_sleep(0.002 + waited / 2);
    }
}

static void check_no_leftovers(holdings before)
{
    if (TEST_UNDER_TSAN) /* which keeps threads of its own */
        test_await_no_threads();
    else
        await_threads(before.threads);

    const holdings after = count_holdings();
    CHECK_EQ(after.descriptors, before.descriptors);
    CHECK_EQ(after.shared_mappings, before.shared_mappings);
}

void rank_play(round_state *round, int rank)
{
    const plan *planned = &round->plan;
    const holdings before = count_holdings();
    player self = {round,
                   planned,
                   rank,
                   .is_victim = rank == planned->victim,
                   .options = {.size = sizeof self.options,
                               .timeout_ms = TEST_TIMEOUT_MS,
                               .rank = rank,
                               .ranks = planned->ranks,
                               .store = &round->store},
                   .program = planned->program};

    self.program.before_step = before_step;
    self.program.on_failure = on_failure;
    self.program.context = &self;
    self.program.calls_from_callbacks = &round->calls_from_callbacks;
    if (self.is_victim)
        round->victim = getpid();
    before_step(&self, START_UP);
    make_groups(&self);

    const weft_status status = program_run(&self.program);
    if (self.is_victim && planned->fault == FAULT_ABORT)
        pthread_join(self.aborter, NULL);
    if (self.is_victim && planned->fault == FAULT_PAUSE)
        test_await(&round->stops, 1);
    if (status != WEFT_OK)
        check_broken(&self);
    if (!self.is_victim)
        release_victim(round);
    if (status != WEFT_OK)
        survivors_go_on(&self);
    else
        test_group_works(self.program.groups[0]);

    if (rank == (planned->victim + 1) % planned->ranks)
        CHECK_EQ(count_holdings().named_mappings, before.named_mappings);
    destroy_groups(&self);
    check_no_leftovers(before);
}
