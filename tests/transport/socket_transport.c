/* A transport over Unix datagram sockets. It replaces UCX under the thread sanitizer, which cannot
 * run UCX, and in jobs of thousands of ranks. Ranks may be threads or processes of one network
 * namespace.
 *
 * It holds weft to the table's contract: it aborts if two threads are in it at once, if a handler
 * uses it, or if a peer is not connected. It reads a send's buffers as late as it may. */
#include "base/list.h"
#include "base/numbers.h"
#include "support/harness.h"
#include "transport/transport.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/uio.h>
#include <sys/un.h>
#include <unistd.h>

enum { PACKET_BYTES = 60 << 10, EVENTS = 16 };

typedef enum packet_kind { EAGER, RTS, CTS, DATA, FLUSH, ACK } packet_kind;

typedef struct packet {
    packet_kind kind;
    int sender;
    uint64_t id;
    size_t offset, total;
    char header[WEFT_TRANSPORT_HEADER_BYTES];
} packet;

/* A packet to send, or a rendezvous that waits for one. */
typedef struct operation {
    weft_link link;
    packet packet;
    const void *header;
    char *data;
    weft_completion *completion;
} operation;

typedef struct endpoint {
    weft_link link; /* among the connected */
    int fd;
    bool is_connected;
    int error;
    weft_list queue, sends, receives;
    bool is_used;
    uint64_t flush_id; /* until the peer has confirmed it */
    char *eager;       /* the message that is arriving */
} endpoint;

typedef struct socket_transport {
    weft_transport base;
    weft_transport_setup setup;
    struct sockaddr_un address;
    int fd, epoll;
    uint64_t last_id;
    bool has_event; /* for the next progress to report */
    atomic_bool is_in_use;
    weft_list connected;
    char payload[PACKET_BYTES];
    endpoint endpoints[];
} socket_transport;

/* Relaxed, so that the check itself orders no threads and hides no race. */
static socket_transport *enter(const weft_transport *transport)
{
    socket_transport *self = (socket_transport *)transport;
    CHECK(!atomic_exchange_explicit(&self->is_in_use, true, memory_order_relaxed));
    return self;
}

static void leave(socket_transport *self)
{
    atomic_store_explicit(&self->is_in_use, false, memory_order_relaxed);
}

static struct sockaddr_un address_of(uint64_t token, int rank)
{
    struct sockaddr_un address = {AF_UNIX};
    snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "weft-test-%" PRIx64 "-%d", token,
             rank);
    return address;
}

static void connect_to(socket_transport *self, int peer, const struct sockaddr_un *address)
{
    endpoint *to = &self->endpoints[peer];

    if (to->is_connected)
        return;
    to->is_connected = true;
    weft_list_append(&self->connected, &to->link);
    to->fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    CHECK(to->fd >= 0);
    if (connect(to->fd, (const struct sockaddr *)address, sizeof *address) != 0)
        to->error = errno;
    epoll_ctl(self->epoll, EPOLL_CTL_ADD, to->fd, &(struct epoll_event){EPOLLONESHOT, {to}});
}

static void await_room(const socket_transport *self, endpoint *to)
{
    epoll_ctl(self->epoll, EPOLL_CTL_MOD, to->fd,
              &(struct epoll_event){EPOLLONESHOT | EPOLLOUT, {to}});
}

static void enqueue(socket_transport *self, int peer, operation added)
{
    operation *copy = test_alloc(sizeof *copy);

    *copy = added;
    copy->packet.sender = self->setup.rank;
    weft_list_append(&self->endpoints[peer].queue, &copy->link);
    await_room(self, &self->endpoints[peer]);
}

static void finish(weft_list *list, operation *done, bool succeeded)
{
    weft_list_remove(list, &done->link);
    if (done->completion)
        done->completion->on_done(done->completion, succeeded);
    free(done);
}

static void move_to(weft_list *to, weft_list *from, operation *moved)
{
    weft_list_remove(from, &moved->link);
    weft_list_append(to, &moved->link);
}

static bool send_packet(endpoint *to, operation *next)
{
    packet *sent = &next->packet;
    const bool has_data = sent->kind == EAGER || sent->kind == DATA;
    const size_t bytes = has_data ? weft_min(sent->total - sent->offset, PACKET_BYTES) : 0;
    struct iovec parts[] = {{sent, sizeof *sent},
                            {bytes ? next->data + sent->offset : NULL, bytes}};

    if (next->header)
        memcpy(sent->header, next->header, sizeof sent->header);
    if (!to->error && writev(to->fd, parts, 2) < 0 && (to->error = errno) == EAGAIN) {
        to->error = 0;
        return false;
    }
    sent->offset += bytes;
    if (!to->error && has_data && sent->offset < sent->total)
        return true;
    if (to->error || sent->kind == EAGER || sent->kind == ACK)
        finish(&to->queue, next, !to->error);
    else
        move_to(sent->kind == CTS ? &to->receives : &to->sends, &to->queue, next);
    return true;
}

static operation *find(const weft_list *list, uint64_t id)
{
    WEFT_FOR_EACH (operation, each, list)
        if (each->packet.id == id)
            return each;
    test_fail(__FILE__, __LINE__, "no rendezvous has the id %" PRIu64, id);
}

static void take_packet(socket_transport *self, const packet *got, size_t bytes)
{
    const weft_transport_setup *setup = &self->setup;
    endpoint *from = &self->endpoints[got->sender];
    const bool is_last = got->offset + bytes == got->total;
    const struct sockaddr_un address = address_of(setup->token, got->sender);

    connect_to(self, got->sender, &address);
    if (got->kind == EAGER) {
        from->eager = got->offset == 0 ? test_alloc(got->total) : from->eager;
        memcpy(from->eager + got->offset, self->payload, bytes);
        if (!is_last)
            return;
        setup->handler(setup->argument, got->header, from->eager, got->total, false);
        free(from->eager);
        from->eager = NULL;
    } else if (got->kind == RTS) { /* The descriptor is the id. */
        setup->handler(setup->argument, got->header, (void *)(uintptr_t)got->id, got->total, true);
    } else if (got->kind == CTS) {
        operation *send = find(&from->sends, got->id);
        send->packet.kind = DATA;
        move_to(&from->queue, &from->sends, send);
        await_room(self, from);
    } else if (got->kind == DATA) {
        operation *receive = find(&from->receives, got->id);
        memcpy(receive->data + got->offset, self->payload, bytes);
        if (!is_last)
            return;
        enqueue(self, got->sender, (operation){.packet = {ACK, .id = got->id}});
        finish(&from->receives, receive, true);
    } else if (got->kind == FLUSH) {
        enqueue(self, got->sender, (operation){.packet = {ACK, .id = got->id}});
    } else {
        from->flush_id = got->id == from->flush_id ? 0 : from->flush_id;
        finish(&from->sends, find(&from->sends, got->id), true);
    }
}

static bool receive_packet(socket_transport *self)
{
    packet got;
    const ssize_t bytes =
        readv(self->fd, (struct iovec[]){{&got, sizeof got}, {self->payload, PACKET_BYTES}}, 2);

    if (bytes > 0)
        take_packet(self, &got, (size_t)bytes - sizeof got);
    return bytes > 0;
}

/* An endpoint whose queue is not empty always awaits room, so epoll names all that can go on. */
static bool socket_progress(weft_transport *transport)
{
    socket_transport *self = enter(transport);
    struct epoll_event events[EVENTS];
    const int count = epoll_wait(self->epoll, events, EVENTS, 0);
    bool moved = self->has_event;

    self->has_event = false;
    for (int i = 0; i < count; i++) {
        endpoint *to = events[i].data.ptr;
        for (int taken = 0; !to && taken < EVENTS && receive_packet(self); taken++)
            moved = true;
        while (to && to->queue.first && send_packet(to, WEFT_ITEM(operation, to->queue.first)))
            moved = true;
        if (to && to->queue.first)
            await_room(self, to);
    }
    leave(self);
    return moved;
}

static int socket_arm(weft_transport *transport)
{
    socket_transport *self = enter(transport);
    const int event_fd = self->has_event ? -1 : self->epoll;

    leave(self);
    return event_fd;
}

static void start(weft_transport *transport, int peer, operation added)
{
    socket_transport *self = enter(transport);

    CHECK(self->endpoints[peer].is_connected);
    self->endpoints[peer].is_used = true;
    if (added.packet.kind == RTS || added.packet.kind == FLUSH)
        added.packet.id = ++self->last_id;
    if (added.packet.kind == FLUSH)
        self->endpoints[peer].flush_id = added.packet.id;
    enqueue(self, peer, added);
    leave(self);
}

static void socket_send(weft_transport *self, int peer, void *header, const void *data,
                        size_t bytes, bool is_rndv, weft_completion *completion)
{
    CHECK(bytes <= (is_rndv ? WEFT_TRANSPORT_MESSAGE_BYTES : self->eager_bytes));
    start(self, peer,
          (operation){
              {NULL}, {is_rndv ? RTS : EAGER, .total = bytes}, header, (char *)data, completion});
}

static void socket_recv_data(weft_transport *self, int peer, void *rndv_desc, void *data,
                             size_t bytes, weft_completion *completion)
{
    start(self, peer,
          (operation){
              {NULL}, {CTS, .id = (uintptr_t)rndv_desc, .total = bytes}, NULL, data, completion});
}

static void socket_release_data(weft_transport *self, int peer, void *rndv_desc)
{
    start(self, peer, (operation){.packet = {ACK, .id = (uintptr_t)rndv_desc}});
}

static const void *socket_address(const weft_transport *transport, size_t *bytes)
{
    *bytes = sizeof(struct sockaddr_un);
    return &((const socket_transport *)transport)->address;
}

/* The event makes weft look again, as the end of UCX's wireup does. */
static void socket_connect(weft_transport *transport, int peer, const void *address)
{
    socket_transport *self = enter(transport);
    struct sockaddr_un copy;

    memcpy(&copy, address, sizeof copy);
    connect_to(self, peer, &copy);
    self->has_event = true;
    leave(self);
}

static const endpoint *endpoint_of(const weft_transport *transport, int peer)
{
    return &((const socket_transport *)transport)->endpoints[peer];
}

static bool socket_is_connected(const weft_transport *self, int peer)
{
    return endpoint_of(self, peer)->is_connected;
}

static const char *socket_error(const weft_transport *self, int peer)
{
    return endpoint_of(self, peer)->error ? "the socket has no reader" : NULL;
}

static void socket_flush(weft_transport *self)
{
    WEFT_FOR_EACH (endpoint, each, &((const socket_transport *)self)->connected)
        if (each->is_used)
            start(self, (int)(each - endpoint_of(self, 0)), (operation){.packet = {FLUSH}});
}

static bool socket_is_flushed(weft_transport *self, int peer)
{
    return endpoint_of(self, peer)->flush_id == 0 || endpoint_of(self, peer)->error;
}

static void socket_close(weft_transport *transport)
{
    socket_transport *self = enter(transport);

    WEFT_FOR_EACH (endpoint, each, &self->connected) {
        weft_list *const lists[] = {&each->queue, &each->sends, &each->receives};
        for (size_t i = 0; i < WEFT_COUNT_OF(lists); i++)
            for (weft_link *link; (link = weft_list_pop(lists[i]));)
                free(WEFT_ITEM(operation, link));
        free(each->eager);
        close(each->fd);
    }
    close(self->fd);
    close(self->epoll);
    free(self);
}

static const weft_transport_ops *ucx;

static weft_status socket_load(const char **version)
{
    if (version)
        *version = "1";
    return WEFT_OK;
}

static weft_status socket_open(const weft_transport_setup *setup, weft_transport **transport)
{
    if (getenv("WEFT_UCX_LIBRARY")) /* a test of a library that is missing */
        return ucx->open(setup, transport);
    socket_transport *self = test_alloc(sizeof *self + (size_t)setup->size * sizeof(endpoint));

    /* Even ranks send as over TCP, and odd ranks as over RDMA. */
    self->base = (weft_transport){weft_network, setup->rank % 2 == 0 ? WEFT_TRANSPORT_MESSAGE_BYTES
                                                                     : WEFT_TRANSPORT_EAGER_BYTES};
    self->setup = *setup;
    self->address = address_of(setup->token, setup->rank);
    self->fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    self->epoll = epoll_create1(EPOLL_CLOEXEC);
    CHECK(self->fd >= 0 && self->epoll >= 0);
    CHECK(bind(self->fd, (struct sockaddr *)&self->address, sizeof self->address) == 0);
    CHECK(epoll_ctl(self->epoll, EPOLL_CTL_ADD, self->fd, &(struct epoll_event){EPOLLIN}) == 0);
    *transport = &self->base;
    return WEFT_OK;
}

__attribute__((constructor)) static void replace_ucx(void)
{
    static const weft_transport_ops ops = {
        "sockets",           socket_load,  socket_open,  socket_address,    socket_connect,
        socket_is_connected, socket_error, socket_send,  socket_recv_data,  socket_release_data,
        socket_progress,     socket_arm,   socket_flush, socket_is_flushed, socket_close};

    ucx = weft_network;
    weft_network = &ops;
}
