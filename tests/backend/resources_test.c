/* What a group holds, and which transport a send takes, as the kernel reports them. */
#include "support/harness.h"

#include <dirent.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <stdlib.h>
#include <sys/socket.h>

enum { GROUPS = 4 };

typedef struct resources {
    int threads, descriptors;
} resources;

static resources held(void)
{
    return (resources){test_count_entries("/proc/self/task"), test_count_entries("/proc/self/fd")};
}

/* Checks what each of several more groups adds. The test's own group has paid for what a process
 * needs only once. */
static void check_groups(weft_test *t, void (*use)(weft_group *), resources most)
{
    weft_group *groups[GROUPS];

    use(t->group);
    const resources before = held();
    for (int i = 0; i < GROUPS; i++) {
        CHECK_OK(weft_group_split(t->group, 0, 0, NULL, &groups[i]));
        use(groups[i]);
    }
    const resources after = held();
    if (after.threads - before.threads > GROUPS * most.threads ||
        after.descriptors - before.descriptors > GROUPS * most.descriptors)
        test_fail(__FILE__, __LINE__, "%d groups hold %d threads and %d descriptors", GROUPS,
                  after.threads - before.threads, after.descriptors - before.descriptors);
    test_meet(t, t->size);
    for (int i = 0; i < GROUPS; i++)
        weft_group_destroy(groups[i]);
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

/* On 4 hosts: log2(4) is 2, and a small call connects to the 3 other ranks. */
static void blocking_calls_across_hosts(weft_test *t)
{
    check_groups(t, test_group_works, (resources){.threads = 2, .descriptors = 13 + 2 * 2 + 3 * 3});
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
    {"001", 4 << 10, TCP}, /* although both ranks are on one host */
    {"001", 1 << 20, SHARED_MEMORY}, {"010", 4 << 10, TCP},
    {"010", 1 << 20, TCP},
};

/* From rank 0 to rank 1. */
static void a_send_takes_its_transport(weft_test *t)
{
    enum { MESSAGES = 16 };
    const size_t bytes = sends[t->parameter].bytes;
    const weft_buffer data = {test_alloc(bytes), bytes, WEFT_BYTES, NULL};
    const uint64_t before = tcp_bytes_received();

    test_meet(t, t->size);
    for (int i = 0; t->rank < 2 && i < MESSAGES; i++)
        CHECK_OK((t->rank == 0 ? weft_send : weft_recv)(t->group, data, 1 - t->rank, 0, NULL));
    if (t->rank == 1)
        CHECK_EQ(tcp_bytes_received() >= before + MESSAGES * bytes / 2 ? TCP : SHARED_MEMORY,
                 sends[t->parameter].expected);
    test_meet(t, t->size);
    free(data.data);
}

int main(void)
{
    RUN(blocking_calls_on_one_host, 4, .hosts = "0", .processes = true);
    RUN(asynchronous_calls_on_one_host, 4, .hosts = "0", .processes = true);
    RUN(blocking_calls_across_hosts, 4, .hosts = "0123", .processes = true);
    for (size_t i = 0; i < WEFT_COUNT_OF(sends); i++)
        RUN(a_send_takes_its_transport, 3, .parameter = i, .hosts = sends[i].hosts,
            .processes = true);
    return test_finish();
}
