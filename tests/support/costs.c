#include "support/costs.h"

#include "support/harness.h"

#include <weft/counters.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { LABEL = 32, RECORD = 32, SMALL = 256, MIB = 1 << 20, FRAGMENT = 504 << 10 };

typedef struct meter {
    weft_group *group;
    bool leads;
    size_t hosts, steps;
    weft_counters last;
} meter;

/* The last call has sent this much beyond its headers, and labels on those messages. */
static void expect(meter *self, size_t messages, size_t bytes)
{
    weft_counters now = {.size = sizeof now};

    if (self->leads) {
        messages += self->steps;
        bytes += (self->hosts - 1) * RECORD;
    }
    CHECK_OK(weft_group_counters(self->group, &now));
    CHECK_EQ(now.network_messages - self->last.network_messages, messages);
    CHECK_EQ(now.network_bytes - self->last.network_bytes, bytes + messages * LABEL);
    self->last = now;
}

static meter start_meter(weft_group *group)
{
    const int rank = weft_group_rank(group);
    meter self = {group, true, .last.size = sizeof self.last};

    for (int other = 0; other < weft_group_size(group); other++) {
        self.hosts = weft_max(self.hosts, (size_t)weft_group_host(group, other) + 1);
        self.leads &=
            other >= rank || weft_group_host(group, other) != weft_group_host(group, rank);
    }
    while ((size_t)1 << self.steps < self.hosts)
        self.steps++;
    CHECK_OK(weft_group_counters(group, &self.last));
    return self;
}

static void check_broadcast(meter *self, char *data, size_t block, size_t slice_bytes)
{
    const size_t n = (size_t)weft_group_size(self->group), outside = n - n / self->hosts;
    const size_t chunks = weft_divide_up(block, slice_bytes);
    const int rank = weft_group_rank(self->group);

    CHECK_OK(weft_broadcast(self->group, (weft_buffer){data, outside * block, WEFT_BYTES, NULL}, 0,
                            NULL));
    const size_t copies = rank == 0                                 ? outside
                          : weft_group_host(self->group, rank) == 0 ? 0
                                                                    : self->hosts - 2;
    expect(self, copies * chunks, copies * block);
}

static size_t private_bytes(void)
{
    static const char name[] = "RssAnon:";
    FILE *status = fopen("/proc/self/status", "r");
    char line[128] = "";

    CHECK(status);
    while (strncmp(line, name, strlen(name)) != 0)
        CHECK(fgets(line, sizeof line, status));
    fclose(status);
    return strtoull(line + strlen(name), NULL, 10) << 10;
}

void test_check_small_costs(weft_group *group)
{
    meter self = start_meter(group);
    char data[SMALL] = {0};

    CHECK_OK(weft_barrier(group, NULL));
    expect(&self, 0, 0);
    CHECK_OK(weft_all_reduce(group, (weft_buffer){data, SMALL, WEFT_INT8},
                             (weft_buffer){data, SMALL, WEFT_INT8}, WEFT_SUM, NULL));
    expect(&self, 0, self.leads ? (self.hosts - 1) * SMALL : 0);
}

void test_check_costs(weft_group *group, size_t block, bool checks_memory)
{
    test_check_small_costs(group);

    meter self = start_meter(group);
    const size_t n = (size_t)weft_group_size(group), others = self.hosts - 1;
    const size_t slice_bytes =
        weft_min(weft_max(8 * (size_t)MIB / n, 32 << 10), FRAGMENT) / 64 * 64;
    const size_t chunks = weft_divide_up(block, slice_bytes), outside = n - n / self.hosts;
    const weft_buffer src = {test_alloc(n * block), n * block / 4, WEFT_FLOAT32, NULL},
                      dst = {test_alloc(n * block), n * block / 4, WEFT_FLOAT32, NULL},
                      one = {dst.data, block / 4, WEFT_FLOAT32, NULL};

    memset(src.data, 1, n * block);
    memset(dst.data, 1, n * block);
    const size_t memory = private_bytes() + (4 * n + 2 * self.hosts) * slice_bytes + outside * MIB;

    CHECK_OK(weft_all_reduce(group, src, dst, WEFT_SUM, NULL));
    expect(&self, 2 * others * chunks, 2 * others * block);
    CHECK_OK(weft_reduce_scatter(group, src, one, WEFT_SUM, NULL));
    expect(&self, others * chunks, others * block);
    CHECK_OK(weft_all_gather(group, one, src, NULL));
    expect(&self, others * chunks, others * block);
    CHECK_OK(weft_all_to_all(group, src, dst, NULL));
    expect(&self, outside * weft_divide_up(block, FRAGMENT), outside * block);
    check_broadcast(&self, dst.data, block, slice_bytes);
    CHECK(private_bytes() <= memory || TEST_SANITIZED || !checks_memory);
    free(src.data);
    free(dst.data);
}
