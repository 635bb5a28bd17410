/* A rank sleeps on its transport's descriptor, so UCX must choose no transport without events. */
#include "support/harness.h"
#include "transport/transport.h"

#include <poll.h>

static bool hides_events;

#if __has_include(<uct/api/uct.h>)
#include <uct/api/uct.h>

/* Takes the place of UCX's own, to make TCP look like the srd of Amazon's EFA. */
__attribute__((visibility("default"))) ucs_status_t uct_iface_query(uct_iface_h iface,
                                                                    uct_iface_attr_t *iface_attr)
{
    const ucs_status_t status = iface->ops.iface_query(iface, iface_attr);

    if (hides_events)
        iface_attr->cap.event_flags = 0;
    return status;
}
#endif

static void ignore_message(void *context, const void *header, void *data, size_t bytes,
                           bool is_rndv)
{
    (void)context, (void)header, (void)data, (void)bytes, (void)is_rndv;
}

static void ignore_end(weft_completion *completion, bool succeeded)
{
    (void)completion, (void)succeeded;
}

static void a_transport_that_connects_wakes_its_sleeper(weft_test *t)
{
    uint64_t header[WEFT_TRANSPORT_HEADER_BYTES / sizeof(uint64_t)] = {0};
    weft_completion completion = {ignore_end};
    weft_transport_context context = {.lock = PTHREAD_MUTEX_INITIALIZER};
    weft_transport *transports[2];
    size_t bytes;

    hides_events = t->parameter;
    CHECK_OK(weft_interface_choose(NULL, &context.interface));
    for (int rank = 0; rank < 2; rank++)
        CHECK_OK(
            weft_network->open(&(weft_transport_setup){&context, rank, 2, 1, ignore_message, NULL},
                               &transports[rank]));
    weft_network->connect(transports[0], 1, weft_network->address(transports[1], &bytes));
    while (!weft_network->is_connected(transports[0], 1))
        if (!weft_network->progress(transports[0]) && !weft_network->progress(transports[1]))
            test_sleep(0.001);
    CHECK_EQ(weft_network->error(transports[0], 1) != NULL, hides_events);

    if (!hides_events) {
        struct pollfd sleeper = {-1, POLLIN, 0};
        while (weft_network->progress(transports[1]) ||
               (sleeper.fd = weft_network->arm(transports[1])) < 0 || poll(&sleeper, 1, 0) > 0)
            continue;
        weft_network->send(transports[0], 1, header, NULL, 0, false, &completion);
        CHECK_EQ(poll(&sleeper, 1, TEST_TIMEOUT_MS), 1);
    }
    for (int rank = 0; rank < 2; rank++)
        weft_network->close(transports[rank]);
}

static void count_message(void *count, const void *header, void *data, size_t bytes, bool is_rndv)
{
    (void)header, (void)data, (void)bytes, (void)is_rndv;
    ++*(int *)count;
}

/* Transport 1 has another token, and claims the rank of transport 2 before that does. */
static void ucx_believes_only_the_groups_token(weft_test *t)
{
    uint64_t header[WEFT_TRANSPORT_HEADER_BYTES / sizeof(uint64_t)] = {0};
    weft_completion completion = {ignore_end};
    weft_transport_context context = {.lock = PTHREAD_MUTEX_INITIALIZER};
    weft_transport *transports[3];
    int counts[3] = {0};
    size_t bytes;

    (void)t;
    CHECK_OK(weft_interface_choose(NULL, &context.interface));
    for (int i = 0; i < 3; i++)
        CHECK_OK(weft_network->open(
            &(weft_transport_setup){&context, i > 0, 2, i == 1, count_message, &counts[i]},
            &transports[i]));
    for (int i = 1; i < 3; i++) {
        weft_network->connect(transports[i], 0, weft_network->address(transports[0], &bytes));
        weft_network->send(transports[i], 0, header, NULL, 0, false, &completion);
        for (int round = 0;
             round < 200 || (i == 2 && !weft_network->is_connected(transports[2], 0)); round++)
            if (!weft_network->progress(transports[0]) && !weft_network->progress(transports[i]))
                test_sleep(0.001);
        CHECK_EQ(counts[0], i - 1);
        CHECK_EQ(weft_network->is_connected(transports[0], 1), i == 2);
    }
    for (int i = 0; i < 3; i++)
        weft_network->close(transports[i]);
}

int main(void)
{
    RUN(ucx_believes_only_the_groups_token, 1, .no_group = true);
    for (uint64_t hides = 0; hides < 2; hides++)
        RUN(a_transport_that_connects_wakes_its_sleeper, 1, .parameter = hides, .no_group = true);
    return test_finish();
}
