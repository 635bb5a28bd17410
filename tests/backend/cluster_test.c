/* What takes hosts with addresses and links of their own. It runs under support/namespaces.sh. */
#include "net/tcp.h"
#include "support/costs.h"
#include "support/harness.h"

#include <errno.h>
#include <pthread.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/wait.h>
#include <unistd.h>

static void run_command(const char *const *words)
{
    pid_t child;
    int status;

    CHECK_EQ(posix_spawnp(&child, words[0], NULL, NULL, (char *const *)words, environ), 0);
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

#define COMMAND(...) run_command((const char *const[]){__VA_ARGS__, NULL})

/* On the hosts 0, 1, 0, 1. Packets vanish, so neither side hears of anything. */
static void a_partition_is_named_at_the_timeout(weft_test *t)
{
    enum { COUNT = 1 << 20 };
    const weft_buffer data = {test_alloc(COUNT * sizeof(float)), t->parameter ? COUNT : 1,
                              WEFT_FLOAT32, NULL};
    weft_status status = WEFT_OK;
    weft_work *work = NULL;
    weft_group *survivors;

    if (t->rank == 0) /* an earlier try may have left the link cut */
        COMMAND("nft", "add table ip cut; delete table ip cut");
    test_barrier(t, t->size);
    CHECK_OK(weft_group_create(&t->options, &t->group));
    CHECK_OK(weft_all_reduce(t->group, data, data, WEFT_SUM, NULL));
    test_barrier(t, t->size);
    CHECK_OK(weft_group_set_timeout(t->group, test_short_timeout(1000)));
    if (t->rank == 0) { /* in the middle of whichever call the stream has reached */
        for (int i = 0; i < 200; i++, weft_work_release(work))
            CHECK_OK(weft_all_reduce(t->group, data, data, WEFT_SUM, &work));
        COMMAND("nft", "add table ip cut; add chain ip cut in { type filter hook input priority 0; "
                       "}; add rule ip cut in iifname eth0 drop");
        t->common->when = test_seconds();
    }
    while (status == WEFT_OK)
        status = weft_all_reduce(t->group, data, data, WEFT_SUM, NULL);
    CHECK_FAILS(status, WEFT_ERR_TIMEOUT, "(no answer: stopped or cut off)");
    /* A cause may still cross the link outwards, so the side named is that of the rank that gave
     * up. */
    const bool even =
        strstr(weft_last_error(), "rank 0 timed") || strstr(weft_last_error(), "rank 2 timed");
    CHECK_CONTAINS(weft_last_error(), even ? "rank 3 (no answer" : "rank 2 (no answer");
    CHECK(test_is_within(t, 4));

    CHECK_OK(weft_group_subset(t->group, (int[]){t->rank % 2, t->rank % 2 + 2}, 2, &t->options,
                               &survivors));
    test_group_works(survivors);
    weft_group_destroy(survivors);
    test_barrier(t, t->size);
    if (t->rank == 0)
        COMMAND("nft", "delete table ip cut");
    free(data.data);
}

/* A rendezvous send ends while its data is still in the kernel's buffers. */
static void a_slow_link_loses_no_pending_send(weft_test *t)
{
    enum { COUNT = 1 << 18 };
    int32_t *data = test_alloc(COUNT * sizeof *data);
    const weft_buffer buffer = {data, COUNT, WEFT_INT32, NULL};
    weft_work *work;

    if (t->rank == 0) {
        COMMAND("sh", "-c",
                "echo 4096 4194304 4194304 >/proc/sys/net/ipv4/tcp_wmem && "
                "tc qdisc add dev eth0 root tbf rate 8mbit burst 16kb latency 2s");
        for (int32_t i = 0; i < COUNT; i++)
            data[i] = i;
    }
    CHECK_OK(weft_group_create(&t->options, &t->group));
    if (t->rank == 0) {
        CHECK_OK(weft_send(t->group, buffer, 1, 0, &work));
        t->common->flags[0] = 1;
        CHECK_OK(weft_group_finalize(t->group, 0));
        test_complete(work);
    } else {
        test_await(&t->common->flags[0], 1);
        test_sleep(0.1);
        CHECK_OK(weft_recv(t->group, buffer, 0, 0, NULL));
        for (int32_t i = 0; i < COUNT; i++)
            CHECK(data[i] == i);
    }
    weft_group_destroy(t->group);
    t->group = NULL;
    if (t->rank == 0) {
        test_await(&t->common->finished, 1);
        COMMAND("tc", "qdisc", "delete", "dev", "eth0", "root");
    }
    free(data);
}

/* Each host has a second interface, with the default route, which leads nowhere. */
static void the_route_to_the_store_chooses_the_interface(weft_test *t)
{
    COMMAND("sh", "-c",
            "ip link add name decoy up type veth peer name void && ip link set void up && "
            "ip address add 10.78.0.1/24 dev decoy && ip route add default dev decoy");
    t->options.store = NULL;
    setenv("WEFT_STORE", "tcp://10.77.0.3:29500", true);
    CHECK_OK(weft_group_create(&t->options, &t->group));
    CHECK_EQ(weft_group_host(t->group, 1), 1);
    test_group_works(t->group);
    COMMAND("ip", "link", "delete", "decoy");
}

/* Covers `file` for this rank alone. */
static void replace(const weft_test *t, const char *file, const char *text)
{
    weft_text path = {""};

    weft_text_add(&path, "/run/%s-%d", strrchr(file, '/') + 1, t->rank);
    FILE *copy = fopen(path.chars, "w");
    CHECK(copy && fputs(text, copy) >= 0 && fclose(copy) == 0);
    CHECK(mount(path.chars, file, "none", MS_BIND, NULL) == 0 || errno == ENOENT);
}

/* No name server is asked but one on this host's own loopback, where none listens. */
static void set_names(const weft_test *t, const char *sources, const char *names)
{
    replace(t, "/etc/resolv.conf", "nameserver 127.0.0.1\n");
    replace(t, "/etc/nsswitch.conf", sources);
    replace(t, "/etc/hosts", names);
}

static const char files[] = "hosts: files\n", files_and_dns[] = "hosts: files dns\n";

/* As on Debian, where a host's own name is loopback. */
static void a_hosts_own_name_does_not_mislead(weft_test *t)
{
    set_names(t, files, t->rank == 0 ? "127.0.1.1 node0\n" : "10.77.0.1 node0\n");
    t->options.store = NULL;
    setenv("WEFT_STORE", "tcp://node0:29500", true);
    CHECK_OK(weft_group_create(&t->options, &t->group));
    test_group_works(t->group);
}

/* On the hosts 0, 1, 0. PyTorch's store listens on all addresses, so host 0 may name loopback. */
static void name_the_master(const weft_test *t, const char *on_its_host)
{
    set_names(t, files, "127.0.0.1 localhost\n");
    setenv("MASTER_ADDR", t->rank == 1 ? "10.77.0.1" : on_its_host, true);
    setenv("MASTER_PORT", "29503", true);
}

static void data_does_not_follow_the_master_to_loopback(weft_test *t)
{
    name_the_master(t, t->parameter ? "localhost" : "127.0.0.1");
    CHECK_OK(weft_group_create(&t->options, &t->group));
    test_group_works(t->group);
}

static void localhost_serves_all_hosts_of_a_launcher(weft_test *t)
{
    name_the_master(t, "localhost");
    t->options.store = NULL;
    setenv(t->parameter ? "SLURM_STEP_NUM_TASKS" : "WORLD_SIZE", "3", true);
    setenv(t->parameter ? "SLURM_STEP_NUM_NODES" : "LOCAL_WORLD_SIZE",
           t->parameter || t->rank != 1 ? "2" : "1", true);
    if (t->parameter) { /* which on one host would need no store */
        setenv("WEFT_SIZE", "3", true);
        setenv("WEFT_KEY", "0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef",
               true);
    }
    CHECK_OK(weft_group_create(&t->options, &t->group));
    test_group_works(t->group);
}

/* Slurm's step is of another size, so it says nothing of this group. */
static void localhost_is_otherwise_closed_and_says_so(weft_test *t)
{
    name_the_master(t, "localhost");
    t->options.store = NULL;
    t->options.timeout_ms = 300;
    setenv("SLURM_STEP_NUM_TASKS", "4", true);
    setenv("SLURM_STEP_NUM_NODES", "2", true);
    test_barrier(t, t->size);
    CHECK_FAILS(weft_group_create(&t->options, &t->group), WEFT_ERR_TIMEOUT,
                t->rank == 0 ? "No other host can join, because localhost is loopback"
                             : "the store at 10.77.0.1:29503 did not answer");
}

static void labels_on_one_host_keep_to_loopback(weft_test *t)
{
    setenv("MASTER_ADDR", "127.0.0.1", true);
    t->options.host_label = t->rank == 0 ? NULL : "other";
    CHECK_OK(weft_group_create(&t->options, &t->group));
    CHECK_EQ(weft_group_host(t->group, 1), 1);
    COMMAND("sh", "-c", "ss -Hltn | grep -q 127.0.0.1 && ! ss -Hltn | grep -v 127.0.0.1");
    test_barrier(t, t->size);
}

static void *publish_name(void *t)
{
    test_sleep(0.2);
    replace(t, "/etc/hosts", "10.77.0.1 node0\n");
    return NULL;
}

enum { UNKNOWN, SERVER_DOWN, OUTDATED, UNKNOWN_WITH_A_STORE, LATE_NAMES };

static void a_name_may_appear_late(weft_test *t)
{
    const char *outdated = t->rank == 0 ? "10.77.0.1 node0\n" : "10.77.0.3 node0\n";
    pthread_t publisher;

    set_names(t, t->parameter == SERVER_DOWN ? files_and_dns : files,
              t->parameter == OUTDATED ? outdated : "");
    if (t->parameter != UNKNOWN_WITH_A_STORE)
        t->options.store = NULL;
    setenv("MASTER_ADDR", "node0", true);
    setenv("MASTER_PORT", "29504", true);
    CHECK_EQ(pthread_create(&publisher, NULL, publish_name, t), 0);
    CHECK_OK(weft_group_create(&t->options, &t->group));
    pthread_join(publisher, NULL);
    test_group_works(t->group);
}

static void the_wait_for_a_name_ends(weft_test *t)
{
    set_names(t, files, "");
    setenv("MASTER_ADDR", "node0", true);
    setenv("MASTER_PORT", "29504", true);
    if (t->parameter != UNKNOWN_WITH_A_STORE)
        t->options.store = NULL;
    t->options.timeout_ms = test_short_timeout(300);
    CHECK_FAILS(weft_group_create(&t->options, &t->group), WEFT_ERR_TIMEOUT,
                "cannot find the address of \"node0\"");

    t->options.timeout_ms = TEST_TIMEOUT_MS;
    weft_set_interrupt_check(test_always);
    CHECK_EQ(weft_group_create(&t->options, &t->group), WEFT_ERR_INTERRUPTED);
}

static void an_earlier_runs_process_holds_the_port(weft_test *t)
{
    weft_sockaddr endpoint;
    int fd;

    if (t->rank == 1) {
        CHECK_OK(weft_sockaddr_parse("10.77.0.1:29502", &endpoint));
        CHECK_OK(weft_tcp_listen(&endpoint, &fd));
        t->common->flags[0] = 1;
        test_await(&t->common->finished, 1);
        return;
    }
    test_await(&t->common->flags[0], 1);
    t->options.store = NULL;
    setenv("WEFT_STORE", "tcp://10.77.0.1:29502", true);
    CHECK_FAILS(weft_group_create(&t->options, &t->group), WEFT_ERR_SYSTEM,
                "cannot listen at 10.77.0.1:29502: Address already in use");
}

static void rank_0_must_be_where_the_store_is(weft_test *t)
{
    t->options.store = NULL;
    t->options.timeout_ms = 300;
    setenv("WEFT_STORE", "tcp://10.77.0.2:29500", true);
    if (t->rank == 0)
        CHECK_FAILS(weft_group_create(&t->options, &t->group), WEFT_ERR_SYSTEM,
                    "rank 0 must host the store: cannot listen at 10.77.0.2:29500");
    else
        CHECK_FAILS(weft_group_create(&t->options, &t->group), WEFT_ERR_TIMEOUT,
                    "the store at 10.77.0.2:29500 did not answer within 0.3 s");
}

enum { HOSTS = 8, MANY = TEST_SANITIZED ? 16 : 64, COUNT = 100003 };

static void reduce_among_many(int rank)
{
    int64_t *data = test_alloc(COUNT * sizeof *data);
    weft_group *group;

    test_hosts_enter_namespace(rank * 3 % HOSTS);
    CHECK_OK(weft_group_create(&(weft_group_options){sizeof(weft_group_options), .rank = rank,
                                                     .ranks = MANY,
                                                     .timeout_ms = 2 * (uint64_t)TEST_TIMEOUT_MS},
                               &group));
    CHECK_EQ(weft_group_host(group, rank), rank % HOSTS);
    for (size_t count = 1; count <= COUNT; count += COUNT - 1) {
        const weft_buffer buffer = {data, count, WEFT_INT64, NULL};
        for (size_t i = 0; i < count; i++)
            data[i] = (int64_t)(weft_hash((uint64_t)rank, i) >> 8);
        CHECK_OK(weft_all_reduce(group, buffer, buffer, WEFT_SUM, NULL));
        for (size_t i = (size_t)rank % count; i < count; i += 61) {
            int64_t sum = 0;
            for (uint64_t other = 0; other < MANY; other++)
                sum += (int64_t)(weft_hash(other, i) >> 8);
            CHECK_EQ(data[i], sum);
        }
    }
    test_check_costs(group, 16 << 10, true);
    weft_group_destroy(group);
    free(data);
    exit(EXIT_SUCCESS);
}

/* More ranks than the harness has room for, so its one rank starts them. */
static void many_ranks_on_eight_hosts(weft_test *t)
{
    int status;

    (void)t;
    setenv("WEFT_STORE", "tcp://10.77.0.1:29501", true);
    for (int rank = 0; rank < MANY; rank++) {
        const pid_t child = fork();
        CHECK(child >= 0);
        if (child == 0)
            reduce_among_many(rank);
    }
    for (int rank = 0; rank < MANY; rank++)
        CHECK(wait(&status) > 0 && status == 0);
}

#ifndef TEST_NAMESPACES
#define TEST_NAMESPACES "tests/support/namespaces.sh"
#endif

int main(int argc, char **argv)
{
    (void)argc;
    if (!test_hosts_are_namespaces())
        /* NOLINTNEXTLINE(clang-analyzer-optin.taint.GenericTaint): this program's own name */
        return execl(TEST_NAMESPACES, TEST_NAMESPACES, "8", argv[0], NULL);
    for (uint64_t large = TEST_SANITIZED; large < 2; large++)
        RUN(a_partition_is_named_at_the_timeout, 4, .parameter = large, .hosts = "01",
            .no_group = true);
    RUN(a_slow_link_loses_no_pending_send, 2, .hosts = "45", .no_group = true);
    RUN(the_route_to_the_store_chooses_the_interface, 2, .hosts = "23", .no_group = true);
    RUN(a_hosts_own_name_does_not_mislead, 2, .hosts = "01", .no_group = true);
    for (uint64_t i = 0; i < 2; i++) {
        RUN(data_does_not_follow_the_master_to_loopback, 3, .parameter = i, .hosts = "01",
            .no_group = true);
        RUN(localhost_serves_all_hosts_of_a_launcher, 3, .parameter = i, .hosts = "01",
            .no_group = true);
        RUN(the_wait_for_a_name_ends, 2, .parameter = i * UNKNOWN_WITH_A_STORE, .hosts = "01",
            .no_group = true);
    }
    RUN(localhost_is_otherwise_closed_and_says_so, 2, .hosts = "01", .no_group = true);
    RUN(labels_on_one_host_keep_to_loopback, 2, .hosts = "6", .no_group = true);
    for (uint64_t how = 0; how < LATE_NAMES; how++)
        RUN(a_name_may_appear_late, 2, .parameter = how, .hosts = "01", .no_group = true);
    RUN(an_earlier_runs_process_holds_the_port, 2, .hosts = "0", .no_group = true);
    RUN(rank_0_must_be_where_the_store_is, 2, .hosts = "01", .no_group = true);
    RUN(many_ranks_on_eight_hosts, 1, .no_group = true);
    return test_finish();
}
