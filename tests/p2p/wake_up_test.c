/* A rank sleeps on its wire's descriptor, so UCX must choose no transport without events. */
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

static void ignore_message(void *context, const void *head, void *data, size_t bytes, bool offered)
{
    (void)context, (void)head, (void)data, (void)bytes, (void)offered;
}

static void ignore_end(weft_completion *errand, bool well)
{
    (void)errand, (void)well;
}

static void a_wire_that_connects_wakes_its_sleeper(weft_test *t)
{
    uint64_t head[WEFT_TRANSPORT_HEAD_BYTES / sizeof(uint64_t)] = {0};
    weft_completion errand = {ignore_end};
    weft_interface interface;
    weft_transport *wires[2];
    size_t bytes;

    hides_events = t->parameter;
    CHECK_OK(weft_interface_choose(NULL, &interface));
    for (int rank = 0; rank < 2; rank++)
        CHECK_OK(weft_transport_open(&interface, rank, 2, 1, ignore_message, NULL, &wires[rank]));
    weft_transport_connect(wires[0], 1, weft_transport_address(wires[1], &bytes));
    while (!weft_transport_is_connected(wires[0], 1))
        if (!weft_transport_progress(wires[0]) && !weft_transport_progress(wires[1]))
            test_sleep(0.001);
    CHECK_EQ(weft_transport_fault(wires[0], 1) != NULL, hides_events);

    if (!hides_events) {
        struct pollfd sleeper = {weft_transport_descriptor(wires[1]), POLLIN, 0};
        while (weft_transport_progress(wires[1]) || !weft_transport_arm(wires[1]) ||
               poll(&sleeper, 1, 0) > 0)
            continue;
        weft_transport_send(wires[0], 1, head, NULL, 0, false, &errand);
        CHECK_EQ(poll(&sleeper, 1, TEST_TIMEOUT_MS), 1);
    }
    for (int rank = 0; rank < 2; rank++)
        weft_transport_close(wires[rank]);
}

int main(void)
{
    for (uint64_t hides = 0; hides < 2; hides++)
        RUN(a_wire_that_connects_wakes_its_sleeper, 1, .parameter = hides, .no_group = true);
    return test_finish();
}
