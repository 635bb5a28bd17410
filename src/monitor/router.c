#include "monitor/router.h"

#include "base/clock.h"
#include "base/process.h"
#include "monitor/router_report.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

enum {
    /* A connection may end for other reasons than a death, so it is opened again. The peer is gone
     * if that is refused, or if what answers at its port resets this many attempts. */
    MAX_RESETS = 3,
    RECONNECT_MS = 100, /* after any other failure */
};

typedef struct peer_state {
    weft_connection *connection;
    int resets;
    uint64_t next_attempt;
} peer_state;

/* A message for a group that has not started yet. */
typedef struct deferred_msg {
    weft_link link;
    int peer;
    weft_monitor_msg msg;
    char payload[];
} deferred_msg;

struct weft_router {
    weft_server server;
    weft_router_report *report; /* holds the secret and the peers' addresses */
    int rank, size;
    uint32_t last_id;
    weft_reservation first_group; /* in `reservations` until that group attaches */
    weft_list groups, reservations, deferred;
    peer_state peers[];
};

void weft_router_lock(weft_router *self)
{
    pthread_mutex_lock(&self->server.lock);
}

void weft_router_unlock(weft_router *self)
{
    pthread_mutex_unlock(&self->server.lock);
}

void weft_router_progress(weft_router *self)
{
    weft_router_lock(self);
    weft_server_progress(&self->server);
    weft_router_unlock(self);
}

static void send_control(weft_router *self, weft_connection *connection, weft_monitor_msg_kind kind,
                         int value)
{
    const weft_monitor_msg msg = {kind, .value = (uint64_t)value};
    weft_connection_send(&self->server, connection, msg, NULL);
}

/* ---- One connection to each peer */

static void notify_groups(weft_router *self, int peer, weft_peer_event event)
{
    WEFT_FOR_EACH (weft_router_group, group, &self->groups)
        group->on_peer(group->context, peer, event);
}

bool weft_router_connect(weft_router *self, int peer)
{
    peer_state *state = &self->peers[peer];
    const weft_sockaddr *address = &self->report->addresses[peer];
    weft_handshake handshake = {.is_client = true};

    if (state->connection || weft_now() < state->next_attempt)
        return state->connection && state->connection->is_established;
    errno = ENOMEM;
    if (weft_handshake_secret(&self->report->secret, address, &handshake.secret) == WEFT_OK)
        state->connection =
            (weft_connection *)weft_server_add(&self->server, weft_tcp_connect(address), handshake);
    if (state->connection)
        state->connection->peer = peer;
    else if (errno == ECONNREFUSED)
        notify_groups(self, peer, WEFT_PEER_GONE);
    else
        state->next_attempt = weft_after(weft_now(), RECONNECT_MS);
    return false;
}

bool weft_router_has_connection(const weft_router *self, int peer)
{
    return self->peers[peer].connection != NULL;
}

void weft_router_send(weft_router *self, int peer, weft_monitor_msg msg, const void *payload)
{
    weft_connection *connection = self->peers[peer].connection;

    if (connection && connection->is_established)
        weft_connection_send(&self->server, connection, msg, payload);
}

static void establish(weft_router *self, int peer, weft_connection *connection)
{
    connection->peer = peer;
    connection->is_established = true;
    self->peers[peer].connection = connection;
    self->peers[peer].resets = 0;
    self->peers[peer].next_attempt = 0; /* so that a loss is followed by an attempt at once */
    notify_groups(self, peer, WEFT_PEER_CONNECTED);
}

/* The shutdown makes epoll report the connection, which is then freed. */
static void abandon_attempt(peer_state *state)
{
    shutdown(state->connection->socket.fd, SHUT_RDWR);
    state->connection = NULL;
}

/* Two ranks may connect to each other at once. If both have sent CONNECT, the lower rank's
 * connection stays. */
static void answer_connect(weft_router *self, int peer, weft_connection *incoming)
{
    weft_connection *own = self->peers[peer].connection;

    if (own && (own->is_established ||
                (self->rank < peer && weft_handshake_is_done(&own->socket.handshake)))) {
        send_control(self, incoming, WEFT_MSG_REJECT, 0);
        /* The peer may have lost the established connection. Only a write shows that here. */
        weft_router_send(self, peer, (weft_monitor_msg){WEFT_MSG_REJECT}, NULL);
        return;
    }
    if (own)
        abandon_attempt(&self->peers[peer]);
    send_control(self, incoming, WEFT_MSG_ACCEPT, 0);
    establish(self, peer, incoming);
}

/* Whether the connection is its peer's, established or as an attempt. */
static bool has_peer(const weft_router *self, const weft_connection *connection)
{
    return self->peers[connection->peer].connection == connection;
}

static void handle_loss(weft_router *self, weft_connection *connection, int code)
{
    const int peer = connection->peer;
    const bool is_reset = code == ECONNRESET || code == EPIPE || code == EPROTO;

    self->peers[peer].connection = NULL;
    if (connection->is_established)
        notify_groups(self, peer, WEFT_PEER_DISCONNECTED);
    else if (code == ECONNREFUSED || (is_reset && ++self->peers[peer].resets >= MAX_RESETS))
        notify_groups(self, peer, WEFT_PEER_GONE);
    else if (is_reset)
        weft_router_connect(self, peer);
    else
        self->peers[peer].next_attempt = weft_after(weft_now(), RECONNECT_MS);
}

/* ---- Messages to groups */

static void defer(weft_router *self, int peer, const weft_monitor_msg *msg, const char *payload)
{
    deferred_msg *copy = malloc(sizeof *copy + msg->bytes);

    if (copy) {
        *copy = (deferred_msg){.peer = peer, *msg};
        memcpy(copy->payload, payload, msg->bytes);
        weft_list_append(&self->deferred, &copy->link);
    } else if (self->peers[peer].connection) { /* the peer reconnects, and repeats its state */
        shutdown(self->peers[peer].connection->socket.fd, SHUT_RDWR);
    }
}

static void dispatch(weft_router *self, int peer, const weft_monitor_msg *msg, const char *payload)
{
    bool is_reserved = false;

    WEFT_FOR_EACH (weft_router_group, group, &self->groups) {
        if (group->id == msg->group) {
            group->on_message(group->context, peer, msg, payload);
            return;
        }
    }
    WEFT_FOR_EACH (weft_reservation, reservation, &self->reservations)
        is_reserved |= reservation->id == msg->group;
    if (is_reserved)
        defer(self, peer, msg, payload);
    else if (msg->kind == WEFT_MSG_HELLO)
        weft_router_send(self, peer, (weft_monitor_msg){WEFT_MSG_NO_GROUP, 0, msg->value}, NULL);
}

static void dispatch_deferred(weft_router *self)
{
    const weft_list deferred = self->deferred;

    self->deferred = (weft_list){0};
    WEFT_FOR_EACH (deferred_msg, each, &deferred) {
        dispatch(self, each->peer, &each->msg, each->payload);
        free(each);
    }
}

void weft_router_attach(weft_router *self, weft_router_group *group)
{
    if (self->reservations.first == &self->first_group.link) {
        weft_list_pop(&self->reservations);
        weft_report_begin(&self->report->head);
        self->report->group = group->group;
        weft_report_end(&self->report->head);
    }
    weft_list_append(&self->groups, &group->link);
    dispatch_deferred(self);
}

void weft_router_detach(weft_router *self, weft_router_group *group)
{
    weft_list_remove(&self->groups, &group->link);
}

/* ---- Subgroups that are starting */

static void answer_lookup(weft_router *self, weft_connection *connection)
{
    WEFT_FOR_EACH (weft_reservation, each, &self->reservations) {
        const int port = each->port;
        if (connection->is_lookup && each->address == connection->lookup_address && port != 0) {
            connection->is_lookup = false;
            send_control(self, connection, WEFT_MSG_FOUND, port);
        }
    }
}

void weft_router_reserve(weft_router *self, weft_reservation *reservation)
{
    weft_router_lock(self);
    reservation->id = ++self->last_id;
    weft_list_append(&self->reservations, &reservation->link);
    WEFT_FOR_EACH (weft_socket, each, &self->server.sockets)
        answer_lookup(self, (weft_connection *)each);
    weft_router_unlock(self);
}

void weft_router_unreserve(weft_router *self, weft_reservation *reservation)
{
    weft_router_lock(self);
    weft_list_remove(&self->reservations, &reservation->link);
    dispatch_deferred(self);
    weft_router_unlock(self);
}

weft_status weft_router_lookup(const weft_router *self, uint64_t address, weft_tcp_wait wait,
                               weft_sockaddr *root)
{
    weft_monitor_msg msg = {WEFT_MSG_LOOKUP, .value = address};
    weft_secret secret;

    WEFT_TRY(weft_handshake_secret(&self->report->secret, root, &secret));
    weft_status status = weft_handshake_connect(root, &secret, &wait);
    if (status == WEFT_OK)
        status = weft_tcp_send(&wait, &msg, sizeof msg);
    if (status == WEFT_OK)
        status = weft_tcp_receive(&wait, &msg, sizeof msg);
    weft_fd_close(wait.fd);
    *root = weft_sockaddr_at(*root, (int)msg.value);
    /* A refusal means that another process has the peer's port now. */
    return status == WEFT_ERR_REFUSED ? WEFT_ERR_PEER_LOST : status;
}

/* ---- Starting and stopping */

/* The answer leaves out any other job that this process has joined. */
static void answer_report(weft_router *self, weft_connection *connection)
{
    const weft_router_group *group = WEFT_ITEM(weft_router_group, self->groups.first);
    const weft_reports reports =
        group ? weft_reports_of_owner(atomic_load(group->owner)) : (weft_reports){0};

    weft_connection_send(&self->server, connection,
                         (weft_monitor_msg){WEFT_MSG_REPORT, (uint32_t)reports.bytes},
                         reports.data);
    free(reports.data);
}

static void handle_message(weft_router *self, weft_connection *connection)
{
    const weft_monitor_msg *msg = &connection->msg;
    const int peer = connection->peer;

    if (connection->is_established) {
        if (msg->kind >= WEFT_MSG_HELLO)
            dispatch(self, peer, msg, connection->payload);
    } else if (has_peer(self, connection) && msg->kind == WEFT_MSG_ACCEPT) {
        establish(self, peer, connection);
    } else if (has_peer(self, connection)) {
        abandon_attempt(&self->peers[peer]);
        self->peers[peer].next_attempt = weft_after(weft_now(), RECONNECT_MS);
    } else if (msg->kind == WEFT_MSG_CONNECT && msg->value < (uint64_t)self->size) {
        answer_connect(self, (int)msg->value, connection);
    } else if (msg->kind == WEFT_MSG_LOOKUP) {
        connection->is_lookup = true;
        connection->lookup_address = msg->value;
        answer_lookup(self, connection);
    } else if (msg->kind == WEFT_MSG_REPORT) {
        answer_report(self, connection);
    }
}

static bool serve(void *context, weft_socket *socket)
{
    weft_router *self = context;
    weft_connection *connection = (weft_connection *)socket;
    const bool was_connecting =
        socket->handshake.is_client && !weft_handshake_is_done(&socket->handshake);
    int code = weft_connection_advance(&self->server, connection);

    if (code == 0 && was_connecting)
        send_control(self, connection, WEFT_MSG_CONNECT, self->rank);
    while (code == 0 && (code = weft_connection_receive(connection)) == 0)
        handle_message(self, connection);
    if (code != EAGAIN && has_peer(self, connection))
        handle_loss(self, connection, code);
    return code == EAGAIN;
}

weft_status weft_router_create(int rank, int size, const weft_peer_info *infos,
                               const weft_secret *secret, int listener, weft_router **router)
{
    weft_secret bound;

    WEFT_TRY(weft_handshake_secret(secret, &infos[rank].address, &bound));
    weft_router *self = weft_calloc(sizeof *self + (size_t)size * sizeof(peer_state), "a group");
    if (!self)
        return WEFT_ERR_RESOURCE;
    *self = (weft_router){{listener, weft_accept, sizeof(weft_connection), 0, serve,
                           weft_connection_free, self, bound},
                          weft_router_report_create(rank, size, infos, secret),
                          rank,
                          size};
    weft_list_append(&self->reservations, &self->first_group.link);

    const weft_status status =
        self->report ? weft_server_start(&self->server, "weft-monitor") : WEFT_ERR_RESOURCE;
    if (status == WEFT_OK) {
        *router = self;
    } else {
        weft_report_free((weft_report *)self->report);
        free(self);
    }
    return status;
}

void weft_router_destroy(weft_router *self)
{
    if (!self)
        return;
    weft_server_stop(&self->server);
    weft_fd_close(self->server.listener);
    WEFT_FOR_EACH (deferred_msg, each, &self->deferred)
        free(each);
    weft_report_free(&self->report->head);
    free(self);
}

int weft_router_size(const weft_router *self)
{
    return self->size;
}

bool weft_router_is_at(const weft_router *self, int peer, const weft_sockaddr *address)
{
    return memcmp(&self->report->addresses[peer], address, weft_sockaddr_size(address)) == 0;
}
