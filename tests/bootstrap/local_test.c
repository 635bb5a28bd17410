/* What can go wrong at start-up. Each case runs with either rank first, and so as the root. */
#include "base/process.h"
#include "bootstrap/join_request.h"
#include "bootstrap/start_up.h"
#include "net/unix_socket.h"

#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

enum { NOBODY = 65534 };

static weft_key key_of(const weft_test *t)
{
    weft_key key;
    CHECK_OK(weft_key_agree(t->options.store, &key));
    return key;
}

/* Returns a connection, once the root listens. */
static int await_root(const weft_test *t)
{
    const weft_key key = key_of(t);
    int fd = -1;

    for (; fd < 0; test_sleep(0.001))
        CHECK_OK(weft_unix_connect(&key, &fd));
    return fd;
}

void await_first_rank(const weft_test *t)
{
    if (t->rank != (int)t->parameter)
        weft_fd_close(await_root(t));
}

static weft_status exchange(const weft_test *t, const weft_join_request *request)
{
    const int fd = await_root(t);
    weft_error answer;
    int memory;

    weft_unix_send(fd, request, sizeof *request, -1);
    while (weft_unix_receive(fd, &answer, sizeof answer, &memory) == WEFT_IO_PENDING)
        test_sleep(0.001);
    CHECK_EQ(memory, -1);
    weft_fd_close(fd);
    return weft_error_raise(&answer);
}

weft_status send_join_request(const weft_test *t, weft_join_request *request)
{
    request->secret = key_of(t).secret;
    return exchange(t, request);
}

static void sizes_differ(weft_test *t)
{
    t->options.ranks = t->rank == 2 ? 4 : 3;
    CHECK_FAILS(create_after_first_rank(t), WEFT_ERR_MISMATCH, "the group's size");
    CHECK_CONTAINS(weft_last_error(), "rank 2 has 4");
}

static void one_rank_has_a_bad_setting(weft_test *t)
{
    if (t->rank == 1)
        setenv("WEFT_ISA", "mmx", true);
    CHECK_FAILS(create_after_first_rank(t), t->rank == 1 ? WEFT_ERR_INVALID : WEFT_ERR_REFUSED,
                "WEFT_ISA is \"mmx\"");
}

/* Rank 1 has as many descriptors left as the parameter says, and a joiner needs two. */
static void descriptors_run_out(weft_test *t)
{
    struct rlimit limit;

    getrlimit(RLIMIT_NOFILE, &limit);
    t->options.timeout_ms = t->rank == 0 && t->parameter == 0 ? 200 : TEST_TIMEOUT_MS;
    if (t->rank == 1 && t->parameter > 0)
        weft_fd_close(await_root(t));
    if (t->rank == 1)
        leave_descriptors(t->parameter);
    const weft_status status = weft_group_create(&t->options, &t->group);
    setrlimit(RLIMIT_NOFILE, &limit);
    if (t->rank == 0 && t->parameter == 0)
        CHECK_FAILS(status, WEFT_ERR_TIMEOUT, "rank 1 (never arrived)");
    else
        CHECK_FAILS(status, t->rank == 1 ? WEFT_ERR_RESOURCE : WEFT_ERR_REFUSED,
                    "a file descriptor is needed");
}

static void start_up_can_be_interrupted(weft_test *t)
{
    t->options.ranks = 2;
    weft_set_interrupt_check(test_always);
    CHECK_FAILS(weft_group_create(&t->options, &t->group), WEFT_ERR_INTERRUPTED,
                "interrupted in start-up");
}

/* No public call gives a process the group's address with another secret. */
static void request_without_the_secret(const weft_test *t)
{
    weft_join_request request;

    weft_join_request_init(&request, &(weft_group_config){.rank = 1, .size = 2});
    CHECK_FAILS(exchange(t, &request), WEFT_ERR_INVALID, "has another key");
}

static weft_status fail_after_the_key(void *context, const char *name, char *value, size_t capacity)
{
    const weft_store *real = context;

    if (strcmp(name, "weft-key") != 0)
        return weft_set_error(WEFT_ERR_FUNCTION, "the store is down");
    return real->agree(real->context, name, value, capacity);
}

/* Rank 1 never comes, so rank 0 asks the store whether there are other hosts. */
static void a_store_may_fail_with_any_status(weft_test *t)
{
    const weft_store failing = {fail_after_the_key, (void *)t->options.store};

    t->options.ranks = 2;
    t->options.store = &failing;
    CHECK_FAILS(weft_group_create(&t->options, &t->group), WEFT_ERR_SYSTEM, "the store is down");
}

/* Process 2 poses as rank 1 before the real one comes: as another job, then as another user. */
static void outsiders_cannot_join(weft_test *t)
{
    t->options.ranks = 2;
    if (t->rank < 2) {
        test_await(&t->common->flags[0], t->rank);
        CHECK_OK(weft_group_create(&t->options, &t->group));
        test_group_works(t->group);
        return;
    }
    const int silent = await_root(t), babbling = await_root(t);
    CHECK(write(babbling, "hello", 5) == 5);
    t->options.rank = 1;
    request_without_the_secret(t);
    if (geteuid() == 0) { /* or main reports a skip */
        CHECK(seteuid(NOBODY) == 0);
        CHECK_FAILS(weft_group_create(&t->options, &t->group), WEFT_ERR_INVALID,
                    "the group is user 0's");
        CHECK(seteuid(0) == 0);
    }
    t->common->flags[0] = 1;
    test_await(&t->common->finished, 2);
    weft_fd_close(silent);
    weft_fd_close(babbling);
}

/* Process 2 is an outsider, and rank 2 never comes. */
static void a_timeout_tells_of_an_outsider(weft_test *t)
{
    t->options.ranks = 3;
    t->options.timeout_ms = test_short_timeout(400);
    if (t->rank == 2)
        request_without_the_secret(t);
    else
        CHECK_FAILS(weft_group_create(&t->options, &t->group), WEFT_ERR_TIMEOUT,
                    "without the job's secret was turned away");
}

/* The root's own guard, which a joiner that skips its check would reach. */
static void the_root_rejects_other_users(weft_test *t)
{
    const weft_key key = key_of(t);
    int listener, fd;
    char byte;

    CHECK_OK(weft_unix_listen(&key, &listener));
    CHECK_OK(weft_unix_connect(&key, &fd));
    CHECK(seteuid(NOBODY) == 0);
    CHECK_EQ(weft_unix_accept(listener), -1);
    CHECK_EQ(weft_unix_receive(fd, &byte, 1, NULL), WEFT_IO_CLOSED);
    CHECK(seteuid(0) == 0);
}

#define RUN_BOOTSTRAP(test, ranks, value) \
    RUN(test, ranks, .parameter = (value), .processes = true, .no_group = true)

int main(void)
{
    for (uint64_t i = 0; i < 2; i++) {
        RUN_BOOTSTRAP(a_rank_never_starts, 2, i);
        RUN_BOOTSTRAP(two_claim_one_rank, 3, i);
        RUN_BOOTSTRAP(sizes_differ, 3, 2 * i);
        RUN_BOOTSTRAP(versions_differ, 2, i);
        RUN_BOOTSTRAP(a_rank_dies_while_others_are_to_come, 2, i);
        RUN_BOOTSTRAP(descriptors_run_out, 2, i);
    }
    RUN_BOOTSTRAP(protocols_differ, 2, 0);
    RUN_BOOTSTRAP(one_rank_has_a_bad_setting, 3, 0);
    RUN_BOOTSTRAP(start_up_can_be_interrupted, 1, 0);
    RUN_BOOTSTRAP(a_store_may_fail_with_any_status, 1, 0);
    RUN_BOOTSTRAP(outsiders_cannot_join, 3, 0);
    RUN_BOOTSTRAP(a_timeout_tells_of_an_outsider, 3, 0);
    if (geteuid() == 0)
        RUN_BOOTSTRAP(the_root_rejects_other_users, 1, 0);
    else
        test_skip("the_root_rejects_other_users", "only root can pose as another user");
    RUN(a_subgroups_member_is_already_dead, 3, .parameter = 1, .processes = true);
    return test_finish();
}
