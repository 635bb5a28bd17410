#include "monitor/router.h"

#include "base/clock.h"
#include "base/process.h"
#include "monitor/connection.h"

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
    weft_sockaddr address;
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
    weft_connections connections;
    int rank, size;
    uint32_t last_id;
    weft_reservation first_group; /* in `reservations` until that group attaches */
    weft_list groups, reservations, deferred;
    peer_state peers[];
};

void weft_router_lock(weft_router *self)
{
    pthread_mutex_lock(&self->connections.lock);
}

void weft_router_unlock(weft_router *self)
{
    pthread_mutex_unlock(&self->connections.lock);
}

void weft_router_progress(weft_router *self)
{
    weft_connections_progress(&self->connections);
}

static void send_control(weft_router *self, weft_connection *connection, weft_monitor_msg_kind kind,
                         int value)
{
    const weft_monitor_msg msg = {kind, .value = (uint64_t)value};
    weft_connection_send(&self->connections, connection, msg, NULL);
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

    if (state->connection || weft_now() < state->next_attempt)
        return state->connection && state->connection->is_established;
    state->connection = weft_connection_open(&self->connections, &state->address);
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
        weft_connection_send(&self->connections, connection, msg, payload);
}

static void on_connect(void *context, weft_connection *connection)
{
    weft_router *self = context;
    send_control(self, connection, WEFT_MSG_CONNECT, self->rank);
}

static void establish(weft_router *self, int peer, weft_connection *connection)
{
    connection->peer = peer;
    connection->is_established = true;
    self->peers[peer].connection = connection;
    self->peers[peer].resets = 0;
    notify_groups(self, peer, WEFT_PEER_CONNECTED);
}

/* The shutdown makes epoll report the connection, which is then freed. */
static void abandon_attempt(peer_state *state)
{
    state->connection->peer = -1;
    shutdown(state->connection->fd, SHUT_RDWR);
    state->connection = NULL;
}

/* Two ranks may connect to each other at once. If both have sent CONNECT, the lower rank's
 * connection stays. */
static void answer_connect(weft_router *self, int peer, weft_connection *incoming)
{
    weft_connection *own = self->peers[peer].connection;

    if (own &&
        (own->is_established || (self->rank < peer && weft_handshake_is_done(&own->handshake)))) {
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

static void on_close(void *context, weft_connection *connection, int code)
{
    weft_router *self = context;
    const int peer = connection->peer;
    const bool is_reset = code == ECONNRESET || code == EPIPE || code == EPROTO;

    if (peer < 0)
        return;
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
        shutdown(self->peers[peer].connection->fd, SHUT_RDWR);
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
    if (self->reservations.first == &self->first_group.link)
        weft_list_pop(&self->reservations);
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
    WEFT_FOR_EACH (weft_connection, each, &self->connections.list)
        answer_lookup(self, each);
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

    WEFT_TRY(weft_handshake_secret(&self->connections.secret, root, &secret));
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

static void on_message(void *context, weft_connection *connection)
{
    weft_router *self = context;
    const weft_monitor_msg *msg = &connection->msg;
    const int peer = connection->peer;

    if (connection->is_established) {
        if (msg->kind >= WEFT_MSG_HELLO)
            dispatch(self, peer, msg, connection->payload);
    } else if (peer >= 0 && msg->kind == WEFT_MSG_ACCEPT) {
        establish(self, peer, connection);
    } else if (peer >= 0) {
        abandon_attempt(&self->peers[peer]);
        self->peers[peer].next_attempt = weft_after(weft_now(), RECONNECT_MS);
    } else if (msg->kind == WEFT_MSG_CONNECT && msg->value < (uint64_t)self->size) {
        answer_connect(self, (int)msg->value, connection);
    } else if (msg->kind == WEFT_MSG_LOOKUP) {
        connection->is_lookup = true;
        connection->lookup_address = msg->value;
        answer_lookup(self, connection);
    }
}

weft_status weft_router_create(int rank, int size, const weft_peer_info *infos,
                               const weft_secret *secret, int listener, weft_router **router)
{
    weft_router *self = weft_calloc(sizeof *self + (size_t)size * sizeof(peer_state), "a group");

    if (!self) {
        weft_fd_close(listener);
        return WEFT_ERR_RESOURCE;
    }
    *self = (weft_router){{*secret, listener, on_connect, on_message, on_close, self}, rank, size};
    for (int peer = 0; peer < size; peer++)
        self->peers[peer].address = infos[peer].address;
    weft_list_append(&self->reservations, &self->first_group.link);

    const weft_status status = weft_connections_start(&self->connections, &infos[rank].address);
    if (status == WEFT_OK)
        *router = self;
    else
        weft_router_destroy(self);
    return status;
}

void weft_router_destroy(weft_router *self)
{
    if (!self)
        return;
    weft_connections_stop(&self->connections);
    WEFT_FOR_EACH (deferred_msg, each, &self->deferred)
        free(each);
    free(self);
}

int weft_router_find_peer(const weft_router *self, const weft_sockaddr *address)
{
    for (int peer = 0; peer < self->size; peer++)
        if (memcmp(&self->peers[peer].address, address, weft_sockaddr_size(address)) == 0)
            return peer;
    return -1;
}
