/* What a group holds, and which transport a send takes, as the kernel reports them. */
#include "support/harness.h"

#include <dirent.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#if __has_include(<ucp/api/ucp.h>)
#include "transport/ucx/library.h"

static __typeof__(ucp_init_version) *real_ucp_init;
static int ucx_contexts;

static ucs_status_t count_context(unsigned major, unsigned minor, const ucp_params_t *params,
                                  const ucp_config_t *config, ucp_context_h *context)
{
    ucx_contexts++;
    return real_ucp_init(major, minor, params, config, context);
}

static void count_contexts(void)
{
    CHECK_OK(weft_network->load(NULL));
    real_ucp_init = weft_ucx.ucp_init_version;
    weft_ucx.ucp_init_version = count_context;
}
#else /* the test is disabled without UCX */
static int ucx_contexts;

static void count_contexts(void)
{
}
#endif

enum { GROUPS = 10 };

typedef struct resources {
    int threads, descriptors;
} resources;

static resources held(void)
{
    return (resources){test_count_entries("/proc/self/task"), test_count_entries("/proc/self/fd")};
}

static void split_many(weft_test *t, void (*use)(weft_group *), weft_group *groups[GROUPS])
{
    for (int i = 0; i < GROUPS; i++) {
        CHECK_OK(weft_group_split(t->group, 0, 0, NULL, &groups[i]));
        use(groups[i]);
    }
}

static void destroy_many(weft_test *t, weft_group *groups[GROUPS])
{
    test_barrier(t, t->size);
    for (int i = 0; i < GROUPS; i++)
        weft_group_destroy(groups[i]);
}

/* Checks what each of several more groups adds. The test's own group has paid for what a process
 * needs only once. */
static void check_groups(weft_test *t, void (*use)(weft_group *), resources most)
{
    weft_group *groups[GROUPS];

    use(t->group);
    const resources before = held();
    split_many(t, use, groups);
    const resources after = held();
    if (after.threads - before.threads > GROUPS * most.threads ||
        after.descriptors - before.descriptors > GROUPS * most.descriptors)
        test_fail(__FILE__, __LINE__, "%d groups hold %d threads and %d descriptors", GROUPS,
                  after.threads - before.threads, after.descriptors - before.descriptors);
    destroy_many(t, groups);
}

static void use_asynchronously(weft_group *group)
{
    const int rank = weft_group_rank(group), size = weft_group_size(group);
    int32_t sent = rank, received;
    const weft_p2p_op shift[] = {{WEFT_SEND, INT32(sent), (rank + 1) % size},
                                 {WEFT_RECV, INT32(received), (rank + size - 1) % size}};
    weft_work *works[2];

    CHECK_OK(weft_barrier(group, &works[0]));
    CHECK_OK(weft_batch_send_recv(group, shift, 2, &works[1]));
    test_complete(works[0]);
    test_complete(works[1]);
}

/* The bounds are those of docs/failures.md and docs/clusters.md. */
static void blocking_calls_on_one_host(weft_test *t)
{
    check_groups(t, test_group_works, (resources){.threads = 0, .descriptors = 1});
}

static void asynchronous_calls_on_one_host(weft_test *t)
{
    check_groups(t, use_asynchronously, (resources){.threads = 3, .descriptors = 1});
}

/* On 4 hosts, where a small call connects to the 3 other ranks. */
static void blocking_calls_across_hosts(weft_test *t)
{
    check_groups(t, test_group_works, (resources){.threads = 1, .descriptors = 7 + 2 * 3});
}

static int count_threads_named(const char *name)
{
    DIR *tasks = opendir("/proc/self/task");
    int count = 0;

    CHECK(tasks);
    for (const struct dirent *entry; (entry = readdir(tasks));) {
        weft_text path = {""};
        char found[32];
        weft_text_add(&path, "/proc/self/task/%s/comm", entry->d_name);
        FILE *file = fopen(path.chars, "r");
        count += file && fscanf(file, "%31s", found) == 1 && strcmp(found, name) == 0;
        if (file)
            fclose(file);
    }
    closedir(tasks);
    return count;
}

static int count_listeners(void)
{
    DIR *descriptors = opendir("/proc/self/fd");
    int count = 0;

    CHECK(descriptors);
    for (const struct dirent *entry; (entry = readdir(descriptors));) {
        int listens = 0;
        getsockopt((int)strtol(entry->d_name, NULL, 10), SOL_SOCKET, SO_ACCEPTCONN, &listens,
                   &(socklen_t){sizeof listens});
        count += listens;
    }
    closedir(descriptors);
    return count;
}

/* A group's UCX worker has a TCP listener of its own. */
static void subgroups_share_the_runtime(weft_test *t)
{
    weft_group *groups[GROUPS];
    const int inherited = count_listeners();

    count_contexts();
    CHECK_OK(weft_group_create(&t->options, &t->group));
    const int of_a_worker = count_listeners() - inherited - 1;
    split_many(t, test_group_works, groups);
    CHECK_EQ(count_listeners() - inherited, 1 + (1 + GROUPS) * of_a_worker);
    CHECK_EQ(ucx_contexts, 1);
    CHECK_EQ(count_threads_named("weft-monitor"), 1);

    weft_group_destroy(t->group); /* the runtime ends with its last group, not with its first */
    CHECK_OK(weft_group_split(groups[0], 0, 0, NULL, &t->group));
    destroy_many(t, groups);
    test_group_works(t->group);
    CHECK_EQ(ucx_contexts, 1);
    weft_group_destroy(t->group);
    t->group = NULL;
    CHECK_EQ(count_listeners(), inherited);
}

static void a_broken_subgroup_leaves_the_others_working(weft_test *t)
{
    weft_group *groups[GROUPS];

    split_many(t, test_group_works, groups);
    test_barrier(t, t->size);
    if (t->rank == 1) {
        weft_group_abort(groups[0], "on purpose");
        weft_group_destroy(groups[1]);
        groups[1] = NULL;
    }
    CHECK_FAILS(weft_barrier(groups[0], NULL), WEFT_ERR_ABORTED, "on purpose");
    if (t->rank != 1)
        CHECK_FAILS(weft_barrier(groups[1], NULL), WEFT_ERR_PEER_LOST,
                    "rank 1 destroyed its group");
    for (int i = 2; i < GROUPS; i++)
        test_group_works(groups[i]);
    test_group_works(t->group);
    CHECK(!weft_group_is_gone(t->group, 1));
    destroy_many(t, groups);
}

static uint64_t tcp_bytes_received(void)
{
    DIR *descriptors = opendir("/proc/self/fd");
    uint64_t total = 0;

    CHECK(descriptors);
    for (const struct dirent *entry; (entry = readdir(descriptors));) {
        const int fd = (int)strtol(entry->d_name, NULL, 10);
        struct tcp_info info;
        if (getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info}) == 0)
            total += info.tcpi_bytes_received;
    }
    closedir(descriptors);
    return total;
}

typedef enum transport { SHARED_MEMORY, TCP } transport;

static const struct {
    const char *hosts;
    size_t bytes;
    transport expected;
} sends[] = {
    {"000", 4 << 10, SHARED_MEMORY}, {"000", 1 << 20, SHARED_MEMORY},
    {"001", 4 << 10, SHARED_MEMORY}, {"001", 1 << 20, SHARED_MEMORY},
    {"010", 4 << 10, TCP},           {"010", 1 << 20, TCP},
};

/* From rank 0 to rank 1. */
static void a_send_takes_its_transport(weft_test *t)
{
    enum { MESSAGES = 16 };
    const size_t bytes = sends[t->parameter].bytes;
    const weft_buffer data = {test_alloc(bytes), bytes, WEFT_BYTES, NULL};
    const uint64_t before = tcp_bytes_received();

    test_barrier(t, t->size);
    for (int i = 0; t->rank < 2 && i < MESSAGES; i++)
        CHECK_OK((t->rank == 0 ? weft_send : weft_recv)(t->group, data, 1 - t->rank, 0, NULL));
    if (t->rank == 1)
        CHECK_EQ(tcp_bytes_received() >= before + MESSAGES * bytes / 2 ? TCP : SHARED_MEMORY,
                 sends[t->parameter].expected);
    test_barrier(t, t->size);
    free(data.data);
}

int main(void)
{
    RUN(blocking_calls_on_one_host, 4, .hosts = "0", .processes = true);
    RUN(asynchronous_calls_on_one_host, 4, .hosts = "0", .processes = true);
    RUN(blocking_calls_across_hosts, 4, .hosts = "0123", .processes = true);
    RUN(subgroups_share_the_runtime, 3, .hosts = "011", .processes = true, .no_group = true);
    RUN(a_broken_subgroup_leaves_the_others_working, 4, .hosts = "0121");
    for (size_t i = 0; i < WEFT_COUNT_OF(sends); i++)
        RUN(a_send_takes_its_transport, 3, .parameter = i, .hosts = sends[i].hosts,
            .processes = true);
    return test_finish();
}
