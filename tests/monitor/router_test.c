/* Routers of one process on loopback, each with a group that records its messages. */
#include "base/process.h"
#include "monitor/router.h"
#include "support/harness.h"

#include <string.h>

enum { RANKS = 3, PAYLOAD_BYTES = 16 << 10 };

static const weft_secret secret = {{1, 2, 3, 4}};

typedef struct recorder {
    weft_router_group entry;
    atomic_int messages, last_kind, disconnects;
} recorder;

typedef struct fixture {
    weft_router *routers[RANKS];
    recorder groups[RANKS];
} fixture;

/* Each message of a test carries its number. */
static void record_message(void *context, int peer, const weft_monitor_msg *msg,
                           const char *payload)
{
    recorder *self = context;

    (void)peer;
    CHECK_EQ(msg->value, (uint64_t)self->messages);
    CHECK(msg->bytes == 0 ||
          (payload[0] == (char)msg->value && payload[msg->bytes - 1] == payload[0]));
    self->last_kind = (int)msg->kind;
    self->messages++;
}

static void record_event(void *context, int peer, weft_peer_event event)
{
    (void)peer;
    ((recorder *)context)->disconnects += event != WEFT_PEER_CONNECTED;
}

static void attach(weft_router *router, recorder *group, uint32_t id)
{
    *group = (recorder){{.id = id, record_message, record_event, group}};
    weft_router_lock(router);
    weft_router_attach(router, &group->entry);
    weft_router_unlock(router);
}

static void listen_on_loopback(int ranks, weft_peer_info *infos, int *listeners)
{
    for (int rank = 0; rank < ranks; rank++) {
        CHECK_OK(weft_sockaddr_resolve("127.0.0.1", 0, &infos[rank].address));
        CHECK_OK(weft_tcp_listen(&infos[rank].address, &listeners[rank]));
    }
}

static void start(fixture *self)
{
    weft_peer_info infos[RANKS] = {0};
    int listeners[RANKS];

    listen_on_loopback(RANKS, infos, listeners);
    for (int rank = 0; rank < RANKS; rank++) {
        CHECK_OK(
            weft_router_create(rank, RANKS, infos, &secret, listeners[rank], &self->routers[rank]));
        attach(self->routers[rank], &self->groups[rank], 0);
    }
}

static void stop(fixture *self)
{
    for (int rank = 0; rank < RANKS; rank++)
        weft_router_destroy(self->routers[rank]);
}

static void send_when_connected(weft_router *router, int peer, weft_monitor_msg msg)
{
    static char payload[PAYLOAD_BYTES];

    weft_router_lock(router);
    while (!weft_router_connect(router, peer)) {
        weft_router_unlock(router);
        test_sleep(0.001);
        weft_router_lock(router);
    }
    weft_router_send(router, peer, msg, memset(payload, (char)msg.value, msg.bytes));
    weft_router_unlock(router);
}

static void crossing_connections_leave_one(weft_test *t)
{
    (void)t;
    for (int round = 0; round < 50; round++) {
        fixture job;
        start(&job);
        const int before = test_count_entries("/proc/self/fd");
        for (int rank = 0; rank < 2; rank++)
            weft_router_lock(job.routers[rank]);
        for (int rank = 0; rank < 2; rank++)
            CHECK(!weft_router_connect(job.routers[rank], 1 - rank));
        for (int rank = 0; rank < 2; rank++)
            weft_router_unlock(job.routers[(rank + round) % 2]);
        for (int rank = 0; rank < 2; rank++) {
            send_when_connected(job.routers[rank], 1 - rank, (weft_monitor_msg){WEFT_MSG_QUERY});
            test_await(&job.groups[1 - rank].messages, 1);
        }
        while (test_count_entries("/proc/self/fd") != before + 2) /* one for each end */
            test_sleep(0.001);
        CHECK_EQ(job.groups[0].disconnects + job.groups[1].disconnects, 0);
        stop(&job);
    }
}

static bool starts_to_connect(weft_router *router, int peer)
{
    weft_router_lock(router);
    const bool starts =
        !weft_router_connect(router, peer) && weft_router_has_connection(router, peer);
    weft_router_unlock(router);
    return starts;
}

/* Accepts a router's connection at `address`, and rejects its CONNECT. */
static void reject_attempt(int listener, const weft_sockaddr *address)
{
    weft_tcp_wait connection = {.deadline = UINT64_MAX};
    weft_handshake handshake = {0};
    weft_monitor_msg msg;

    CHECK_OK(weft_handshake_secret(&secret, address, &handshake.secret));
    while ((connection.fd = weft_accept(listener)) < 0)
        test_sleep(0.001);
    while (weft_handshake_advance(&handshake, connection.fd) == WEFT_IO_PENDING)
        test_sleep(0.001);
    CHECK_OK(weft_tcp_receive(&connection, &msg, sizeof msg));
    CHECK_EQ(msg.kind, WEFT_MSG_CONNECT);
    CHECK_OK(weft_tcp_send(&connection, &(weft_monitor_msg){WEFT_MSG_REJECT}, sizeof msg));
    CHECK_EQ(weft_tcp_receive(&connection, &msg, sizeof msg), WEFT_ERR_PEER_LOST);
    weft_fd_close(connection.fd);
}

/* The test plays rank 0, whose connection wins a crossing and then ends. Only a new attempt shows
 * whether rank 0 has died, so the pause after the rejection must be over. */
static void a_rejection_does_not_delay_reconnecting(weft_test *t)
{
    weft_tcp_wait connection = {.deadline = UINT64_MAX};
    weft_monitor_msg msg = {WEFT_MSG_CONNECT};
    weft_peer_info infos[2] = {0};
    int listeners[2];
    weft_router *router;
    weft_secret bound;
    recorder group;

    (void)t;
    listen_on_loopback(2, infos, listeners);
    CHECK_OK(weft_router_create(1, 2, infos, &secret, listeners[1], &router));
    attach(router, &group, 0);
    CHECK(starts_to_connect(router, 0));
    reject_attempt(listeners[0], &infos[0].address);

    CHECK_OK(weft_handshake_secret(&secret, &infos[1].address, &bound));
    CHECK_OK(weft_handshake_connect(&infos[1].address, &bound, &connection));
    CHECK_OK(weft_tcp_send(&connection, &msg, sizeof msg));
    CHECK_OK(weft_tcp_receive(&connection, &msg, sizeof msg));
    CHECK_EQ(msg.kind, WEFT_MSG_ACCEPT);
    weft_fd_close(connection.fd);
    test_await(&group.disconnects, 1);
    CHECK(starts_to_connect(router, 0));
    weft_router_destroy(router);
    weft_fd_close(listeners[0]);
}

/* The parameter says whether the reserved group starts, or is given up. */
static void a_message_waits_for_a_reserved_group(weft_test *t)
{
    weft_reservation reservation = {0};
    recorder subgroup;
    fixture job;

    start(&job);
    weft_router_reserve(job.routers[1], &reservation);
    send_when_connected(job.routers[0], 1, (weft_monitor_msg){WEFT_MSG_HELLO, 0, reservation.id});
    send_when_connected(job.routers[0], 1, (weft_monitor_msg){WEFT_MSG_QUERY});
    test_await(&job.groups[1].messages, 1); /* which the waiting message has not held up */
    if (t->parameter) {
        attach(job.routers[1], &subgroup, reservation.id);
        CHECK_EQ(subgroup.last_kind, WEFT_MSG_HELLO);
    }
    weft_router_unreserve(job.routers[1], &reservation);
    if (t->parameter)
        send_when_connected(job.routers[1], 0, (weft_monitor_msg){WEFT_MSG_STATUS});
    test_await(&job.groups[0].messages, 1);
    CHECK_EQ(job.groups[0].last_kind, t->parameter ? WEFT_MSG_STATUS : WEFT_MSG_NO_GROUP);
    stop(&job);
}

/* Rank 1 reads nothing while its lock is held, and is sent more than the sockets hold. */
static void a_stalled_peer_delays_no_other_and_loses_nothing(weft_test *t)
{
    enum { MESSAGES = 1000 };
    fixture job;

    (void)t;
    start(&job);
    send_when_connected(job.routers[0], 1, (weft_monitor_msg){WEFT_MSG_QUERY});
    weft_router_lock(job.routers[1]);
    for (uint64_t i = 1; i < MESSAGES; i++)
        send_when_connected(job.routers[0], 1,
                            (weft_monitor_msg){WEFT_MSG_STATUS, PAYLOAD_BYTES, 0, i});
    send_when_connected(job.routers[0], 2, (weft_monitor_msg){WEFT_MSG_QUERY});
    test_await(&job.groups[2].messages, 1);
    weft_router_unlock(job.routers[1]);
    test_await(&job.groups[1].messages, MESSAGES);
    CHECK_EQ(job.groups[0].disconnects, 0);
    stop(&job);
}

int main(void)
{
    RUN(crossing_connections_leave_one, 1, .no_group = true);
    RUN(a_rejection_does_not_delay_reconnecting, 1, .no_group = true);
    for (uint64_t starts = 0; starts < 2; starts++)
        RUN(a_message_waits_for_a_reserved_group, 1, .parameter = starts, .no_group = true);
    RUN(a_stalled_peer_delays_no_other_and_loses_nothing, 1, .no_group = true);
    return test_finish();
}
