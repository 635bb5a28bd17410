#include "bootstrap/start_up.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

static const char *version = WEFT_VERSION;

/* Takes the place of the library's, so that a rank can pose as another release. */
const char *weft_version(void)
{
    return version;
}

weft_status create_after_first_rank(weft_test *t)
{
    await_first_rank(t);
    return weft_group_create(&t->options, &t->group);
}

void leave_descriptors(uint64_t count)
{
    const int lowest_free = dup(STDERR_FILENO);
    struct rlimit limit;

    CHECK(lowest_free >= 0 && close(lowest_free) == 0 && getrlimit(RLIMIT_NOFILE, &limit) == 0);
    limit.rlim_cur = (rlim_t)lowest_free + count;
    CHECK(setrlimit(RLIMIT_NOFILE, &limit) == 0);
}

void a_rank_never_starts(weft_test *t)
{
    const uint64_t timeout_ms = test_short_timeout(700);
    char words[160];

    snprintf(words, sizeof words,
             "rank 0 timed out in start-up (its timeout is %g s), waiting for rank 2 (never "
             "arrived), rank 3 (never arrived)",
             (double)timeout_ms / 1000);
    t->options.ranks = 4;
    t->options.timeout_ms = t->rank == 0 ? timeout_ms : TEST_TIMEOUT_MS;
    CHECK_FAILS(create_after_first_rank(t), WEFT_ERR_TIMEOUT, words);
    CHECK(t->group == NULL);
}

void two_claim_one_rank(weft_test *t)
{
    t->options.rank = t->rank > 0;
    if (t->rank == 0 && t->parameter == 1) /* so late that a rival is back for its next try */
        test_sleep(0.3);
    CHECK_FAILS(create_after_first_rank(t), WEFT_ERR_MISMATCH, "both claim rank 1");

    t->options.rank = t->rank; /* and the next try works */
    CHECK_OK(weft_group_create(&t->options, &t->group));
    test_group_works(t->group);
}

/* The time that start-up needs, on a clock that ticks only while both ranks get to run: a tick is
 * an interrupt check on rank 0, then one on rank 1. Each rank polls for messages between checks. */
enum { TICKS_TO_ARRIVE = 8 };
static const weft_test *ticking;

static bool both_have_arrived(void)
{
    atomic_int *checks = &ticking->common->flags[0];

    if (*checks % 2 == ticking->rank)
        ++*checks;
    return ticking->rank == 1 && *checks >= 2 * TICKS_TO_ARRIVE;
}

void interrupt_rank_1_after_arrival(const weft_test *t)
{
    ticking = t;
    weft_set_interrupt_check(both_have_arrived);
}

static void *die_after_arrival(void *context)
{
    weft_test *t = context;

    test_await(&t->common->flags[0], 2 * TICKS_TO_ARRIVE);
    if (fork() == 0) { /* a child that lives on must not hide the death */
        test_await(&t->common->finished, 1);
        _exit(EXIT_SUCCESS);
    }
    test_die(t);
}

static bool only_tick(void)
{
    both_have_arrived();
    return false;
}

void a_rank_dies_while_others_are_to_come(weft_test *t)
{
    pthread_t thread;

    t->options.ranks = 3;
    await_first_rank(t);
    if (t->rank == 1)
        CHECK_EQ(pthread_create(&thread, NULL, die_after_arrival, t), 0);
    ticking = t;
    weft_set_interrupt_check(only_tick);
    const weft_status status = weft_group_create(&t->options, &t->group);
    CHECK(test_is_within(t, test_over_network() ? 2 : 1));
    CHECK_FAILS(status, WEFT_ERR_PEER_LOST,
                "rank 1 died or exited, but rank 0 needed it in start-up");
}

void versions_differ(weft_test *t)
{
    version = t->rank == 1 ? "9.9.9" : version;
    CHECK_FAILS(create_after_first_rank(t), WEFT_ERR_MISMATCH, "rank 1 has 9.9.9");
    CHECK_CONTAINS(weft_last_error(), "rank 0 has " WEFT_VERSION " (protocol ");
}

/* Rank 1 sends what the same release did before it had a protocol number. */
void protocols_differ(weft_test *t)
{
    weft_join_request request;
    weft_text words = {""};

    weft_text_add(&words, "rank 0 has %s (protocol %d), rank 1 has %s", version, WEFT_PROTOCOL,
                  version);
    weft_join_request_init(&request, &(weft_group_config){.rank = 1, .size = 2});
    snprintf(request.version, sizeof request.version, "%s", version);
    CHECK_FAILS(t->rank == 0 ? create_after_first_rank(t) : send_join_request(t, &request),
                WEFT_ERR_MISMATCH, words.chars);
}

void a_subgroups_member_is_already_dead(weft_test *t)
{
    char words[32];
    weft_group *group;

    test_barrier(t, t->size);
    if (t->rank == (int)t->parameter)
        test_die(t);
    snprintf(words, sizeof words, "rank %d died", (int)t->parameter);
    CHECK_FAILS(weft_group_subset(t->group, (int[]){0, 1, 2}, 3, NULL, &group), WEFT_ERR_PEER_LOST,
                words);
    test_barrier(t, t->size - 1);
}
