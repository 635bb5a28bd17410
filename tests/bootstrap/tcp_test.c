/* Start-up across hosts. Most cases run with either rank first, and so as the root. */
#include "base/process.h"
#include "bootstrap/join.h"
#include "bootstrap/start_up.h"
#include "net/handshake.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

static void put(const weft_test *t, const char *key, const char *value)
{
    char text[128];

    snprintf(text, sizeof text, "%s", value);
    CHECK_OK(weft_store_agree(t->options.store, key, text, sizeof text));
}

static weft_sockaddr await_root(const weft_test *t, uint64_t *root_id)
{
    char entry[128] = "";
    weft_sockaddr root;

    for (; entry[0] == '\0'; test_sleep(0.001))
        CHECK_OK(weft_store_agree(t->options.store, "weft-hub-0", entry, sizeof entry));
    CHECK(weft_root_entry_parse(entry, root_id, &root));
    return root;
}

void await_first_rank(const weft_test *t)
{
    put(t, "weft-more-hosts", "yes");
    if (t->rank != (int)t->parameter)
        await_root(t, &(uint64_t){0});
}

weft_status send_join_request(const weft_test *t, weft_join_request *request)
{
    const weft_sockaddr root = await_root(t, &request->root_id);
    weft_tcp_wait connection = {.deadline = UINT64_MAX};
    weft_bootstrap bootstrap;
    weft_secret secret;
    weft_join_reply reply;

    CHECK_OK(weft_key_agree(t->options.store, &bootstrap.config.key));
    CHECK_OK(weft_root_secret(&bootstrap, &root, &secret));
    CHECK_OK(weft_handshake_connect(&root, &secret, &connection));
    CHECK_OK(weft_tcp_send(&connection, request, sizeof *request));
    CHECK_OK(weft_tcp_receive(&connection, &(weft_join_ack){0}, sizeof(weft_join_ack)));
    CHECK_OK(weft_tcp_receive(&connection, &reply, sizeof reply));
    weft_fd_close(connection.fd);
    return weft_error_raise(&reply.error);
}

static void sizes_differ(weft_test *t)
{
    t->options.ranks = t->rank == 1 ? 3 : 2;
    CHECK_FAILS(create_after_first_rank(t), WEFT_ERR_MISMATCH, "rank 1 has 3");
}

static void back_ends_differ(weft_test *t)
{
    t->options.backend = t->rank == 1 ? "ucx" : NULL;
    CHECK_FAILS(create_after_first_rank(t), WEFT_ERR_MISMATCH,
                "asking for the ucx or hosts back end");
}

static void fail_on_rank_1(weft_test *t, const char *name, weft_status status, const char *words)
{
    if (t->rank == 1)
        setenv(name, "nonsense", true);
    CHECK_FAILS(create_after_first_rank(t), t->rank == 1 ? status : WEFT_ERR_REFUSED, words);
    if (t->rank == 0)
        CHECK_CONTAINS(weft_last_error(), "rank 1 cannot join");
}

static void one_rank_has_a_bad_setting(weft_test *t)
{
    fail_on_rank_1(t, "WEFT_ISA", WEFT_ERR_INVALID, "WEFT_ISA is \"nonsense\"");
}

static void one_rank_has_no_such_interface(weft_test *t)
{
    fail_on_rank_1(t, "WEFT_INTERFACE", WEFT_ERR_INVALID, "WEFT_INTERFACE is \"nonsense\"");
}

static void one_host_lacks_ucx(weft_test *t)
{
    fail_on_rank_1(t, "WEFT_UCX_LIBRARY", WEFT_ERR_SYSTEM, "needs UCX 1.13 or later: install");
}

static void start_up_can_be_interrupted(weft_test *t)
{
    t->options.ranks = 3;
    interrupt_rank_1_after_arrival(t);
    CHECK_FAILS(create_after_first_rank(t), t->rank == 1 ? WEFT_ERR_INTERRUPTED : WEFT_ERR_ABORTED,
                "rank 1 was interrupted in start-up");
}

/* Earlier runs have left a key, a host, roots that are gone, a damaged entry, and last the root
 * that the parameter names: 0 one that is gone, 1 a program that now has its port and says nothing.
 */
static void an_earlier_runs_store_does_not_confuse(weft_test *t)
{
    weft_sockaddr taken;
    int listener = -1;

    if (t->rank == 0) {
        CHECK_OK(weft_sockaddr_resolve("127.0.0.1", 0, &taken));
        CHECK_OK(weft_tcp_listen(&taken, &listener));
        put(t, "weft-host", "0123456789abcdef");
        for (int i = 0; i < 40; i++) {
            weft_text name = {""}, entry = {""};
            weft_text_add(&name, "weft-hub-%d", i);
            weft_text_add(&entry, i == 38 ? "?" : "1 127.0.0.1:%d", weft_sockaddr_port(&taken));
            put(t, name.chars, entry.chars);
        }
        if (t->parameter == 0)
            CHECK(shutdown(listener, SHUT_RDWR) == 0);
        t->common->flags[0] = 1;
    }
    test_await(&t->common->flags[0], 1);
    for (int run = 0; run < 2; run++) {
        weft_group *earlier = t->group; /* whose router is now at the last root's port */
        CHECK_OK(weft_group_create(&t->options, &t->group));
        test_group_works(t->group);
        weft_group_destroy(earlier);
    }
    weft_fd_close(listener);
}

static void flood(const weft_sockaddr *port, int *fds, size_t count)
{
    uint64_t seed = 1, noise[256];

    for (size_t i = 0; i < count; i++) {
        for (size_t word = 0; word < WEFT_COUNT_OF(noise); word++)
            noise[word] = test_random(&seed, UINT64_MAX);
        const weft_tcp_wait connection = {fds[i] = weft_tcp_connect(port), UINT64_MAX};
        CHECK(connection.fd >= 0);
        if (i % 3 > 0) /* the rest stay silent */
            weft_tcp_send(&connection, noise, test_random(&seed, sizeof noise));
    }
}

/* At the root's port, which becomes its router's; more of them than either keeps. */
static void outsiders_neither_enter_nor_stall(weft_test *t)
{
    int fds[2][150];
    weft_sockaddr root;

    if (t->rank == 1) {
        root = await_root(t, &(uint64_t){0});
        flood(&root, fds[0], WEFT_COUNT_OF(fds[0]));
    }
    CHECK_OK(create_after_first_rank(t));
    if (t->rank == 1)
        flood(&root, fds[1], WEFT_COUNT_OF(fds[1]));
    test_group_works(t->group);

    weft_group *again;
    CHECK_OK(weft_group_split(t->group, 0, 0, NULL, &again));
    test_group_works(again);
    weft_group_destroy(again);
    for (size_t i = 0; t->rank == 1 && i < 2 * WEFT_COUNT_OF(fds[0]); i++)
        weft_fd_close(fds[i % 2][i / 2]);
}

/* Process 2 is an outsider, and rank 2 never comes. */
static void a_timeout_tells_of_an_outsider(weft_test *t)
{
    t->options.ranks = 3;
    t->options.timeout_ms = test_short_timeout(500);
    if (t->rank < 2) {
        CHECK_FAILS(create_after_first_rank(t), WEFT_ERR_TIMEOUT,
                    "rank 2 (never arrived). A process of another user or without the job's");
        return;
    }
    const weft_sockaddr root = await_root(t, &(uint64_t){0});
    weft_tcp_wait connection = {.deadline = UINT64_MAX};
    CHECK(weft_handshake_connect(&root, &(weft_secret){{0}}, &connection) != WEFT_OK);
    weft_fd_close(connection.fd);
}

/* The store's key admits a joiner to the root, but nobody to the formed group at the same port. */
static void the_stores_key_ends_with_start_up(weft_test *t)
{
    weft_bootstrap *bootstrap = test_alloc(sizeof *bootstrap);
    weft_secret secrets[2];

    CHECK_OK(create_after_first_rank(t));
    const weft_sockaddr root = await_root(t, &(uint64_t){0});
    CHECK_OK(weft_key_agree(t->options.store, &bootstrap->config.key));
    CHECK_OK(weft_root_secret(bootstrap, &root, &secrets[0]));
    CHECK_OK(weft_handshake_secret(&bootstrap->config.key.secret, &root, &secrets[1]));
    for (size_t i = 0; i < WEFT_COUNT_OF(secrets); i++) {
        weft_tcp_wait connection = {.deadline = UINT64_MAX};
        CHECK_EQ(weft_handshake_connect(&root, &secrets[i], &connection), WEFT_ERR_REFUSED);
        weft_fd_close(connection.fd);
    }
    test_group_works(t->group);
    free(bootstrap);
}

static void a_subgroups_member_never_comes(weft_test *t)
{
    char words[64];
    weft_group *group;

    snprintf(words, sizeof words, "waiting for rank %d (never arrived)", 1 - t->rank);
    t->options.timeout_ms = test_short_timeout(200);
    if (t->rank == (int)t->parameter)
        CHECK_FAILS(weft_group_subset(t->group, (int[]){0, 1}, 2, &t->options, &group),
                    WEFT_ERR_TIMEOUT, words);
    test_group_works(t->group);
}

/* Rank 1 has one descriptor left, which its listener takes. */
static void a_subgroups_joiner_runs_out_of_descriptors(weft_test *t)
{
    struct rlimit limit;
    weft_group *group;

    test_group_works(t->group);
    t->options.timeout_ms = test_short_timeout(300);
    getrlimit(RLIMIT_NOFILE, &limit);
    if (t->rank == 1)
        leave_descriptors(1);
    const weft_status status = weft_group_subset(t->group, (int[]){0, 1}, 2, &t->options, &group);
    setrlimit(RLIMIT_NOFILE, &limit);
    CHECK_FAILS(status, t->rank == 1 ? WEFT_ERR_RESOURCE : WEFT_ERR_TIMEOUT,
                t->rank == 1 ? "a file descriptor is needed" : "rank 1 (never arrived)");
    test_group_works(t->group);
}

#define RUN_BOOTSTRAP(test, ranks, value) \
    RUN(test, ranks, .parameter = (value), .processes = true, .no_group = true, .hosts = "012")

int main(void)
{
    for (uint64_t i = 0; i < 2; i++) {
        RUN_BOOTSTRAP(a_rank_never_starts, 2, i);
        RUN_BOOTSTRAP(two_claim_one_rank, 3, i);
        RUN_BOOTSTRAP(sizes_differ, 2, i);
        RUN_BOOTSTRAP(versions_differ, 2, i);
        RUN_BOOTSTRAP(one_rank_has_a_bad_setting, 2, i);
        RUN_BOOTSTRAP(a_rank_dies_while_others_are_to_come, 2, i);
        RUN(a_subgroups_member_is_already_dead, 3, .parameter = i, .processes = true,
            .hosts = "012");
        RUN(a_subgroups_member_never_comes, 2, .parameter = i, .hosts = "01");
    }
    RUN(a_subgroups_joiner_runs_out_of_descriptors, 2, .processes = true, .hosts = "01");
    RUN_BOOTSTRAP(protocols_differ, 2, 0);
    RUN_BOOTSTRAP(back_ends_differ, 2, 0);
    RUN_BOOTSTRAP(one_rank_has_no_such_interface, 2, 0);
    RUN_BOOTSTRAP(one_host_lacks_ucx, 2, 0);
    RUN_BOOTSTRAP(start_up_can_be_interrupted, 2, 0);
    RUN_BOOTSTRAP(outsiders_neither_enter_nor_stall, 2, 0);
    RUN_BOOTSTRAP(a_timeout_tells_of_an_outsider, 3, 0);
    RUN_BOOTSTRAP(the_stores_key_ends_with_start_up, 2, 0);
    RUN_BOOTSTRAP(an_earlier_runs_store_does_not_confuse, 3, 0);
    if (!TEST_SANITIZED)
        RUN_BOOTSTRAP(an_earlier_runs_store_does_not_confuse, 3, 1);
    /* Ranks that the store sends to the network find that they share a host after all. */
    RUN(an_earlier_runs_store_does_not_confuse, 2, .processes = true, .no_group = true);
    return test_finish();
}
