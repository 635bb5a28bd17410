#include "monitor/connection.h"

#include "base/numbers.h"
#include "base/process.h"
#include "transport/transport.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

enum {
    MAX_UNVERIFIED = 64, /* connections without a proof so far; the oldest makes room */
    MAX_EVENTS = 64,
    PAUSE_MICROSECONDS = 10000,
};

static weft_connection *add(weft_connections *self, int fd, weft_handshake handshake)
{
    weft_connection *connection = fd >= 0 ? malloc(sizeof *connection) : NULL;
    struct epoll_event event = {handshake.is_client ? EPOLLOUT : EPOLLIN, {.ptr = connection}};

    if (!connection || epoll_ctl(self->epoll, EPOLL_CTL_ADD, fd, &event) != 0) {
        const int code = errno;
        weft_fd_close(fd);
        free(connection);
        errno = code;
        return NULL;
    }
    *connection = (weft_connection){.fd = fd, event.events, handshake, .peer = -1};
    weft_list_append(&self->list, &connection->link);
    return connection;
}

static void destroy(weft_connections *self, weft_connection *connection)
{
    weft_list_remove(&self->list, &connection->link);
    /* Closing alone would not do while a child that was just forked has the descriptor too. */
    epoll_ctl(self->epoll, EPOLL_CTL_DEL, connection->fd, NULL);
    weft_fd_close(connection->fd);
    free(connection->send_queue);
    free(connection->payload);
    free(connection);
}

weft_connection *weft_connection_open(weft_connections *self, const weft_sockaddr *address)
{
    weft_handshake handshake = {.is_client = true};

    errno = ENOMEM;
    return weft_handshake_secret(&self->secret, address, &handshake.secret) == WEFT_OK
               ? add(self, weft_tcp_connect(address), handshake)
               : NULL;
}

/* What has arrived is still read, because the peer's GOODBYE or BREAK may be there. */
static void fail_writes(weft_connection *connection, int code)
{
    connection->write_error = code;
    connection->queued = 0;
    shutdown(connection->fd, SHUT_RD);
}

/* Writes what the socket takes, and has epoll report room for the rest. */
static void flush(weft_connections *self, weft_connection *connection)
{
    char *queue = connection->send_queue;
    size_t sent = 0;

    if (weft_tcp_write(connection->fd, queue, connection->queued, &sent) == WEFT_IO_CLOSED)
        fail_writes(connection, errno);
    else if (sent > 0)
        memmove(queue, queue + sent, connection->queued -= sent);

    struct epoll_event event = {EPOLLIN | (connection->queued ? EPOLLOUT : 0), {.ptr = connection}};
    if (event.events != connection->events)
        epoll_ctl(self->epoll, EPOLL_CTL_MOD, connection->fd, &event);
    connection->events = event.events;
}

void weft_connection_send(weft_connections *self, weft_connection *connection, weft_monitor_msg msg,
                          const void *payload)
{
    const size_t queued = connection->queued + sizeof msg + msg.bytes;

    if (connection->write_error != 0)
        return;
    char *queue = realloc(connection->send_queue, queued);
    if (!queue) {
        fail_writes(connection, ENOMEM);
        return;
    }
    memcpy(queue + connection->queued, &msg, sizeof msg);
    if (msg.bytes > 0)
        memcpy(queue + queued - msg.bytes, payload, msg.bytes);
    connection->send_queue = queue;
    connection->queued = queued;
    flush(self, connection);
}

/* Returns 0 when done, EAGAIN, or why the connection has ended. So do the next two. */
static int code_of(weft_io result)
{
    return result == WEFT_IO_DONE ? 0 : result == WEFT_IO_PENDING ? EAGAIN : errno;
}

static int read_message(weft_connection *connection)
{
    weft_monitor_msg *msg = &connection->msg;
    size_t *received = &connection->received;

    if (!connection->payload) {
        const int code = code_of(weft_tcp_read(connection->fd, msg, sizeof *msg, received));
        if (code != 0 || msg->bytes > WEFT_TRANSPORT_ADDRESS_BYTES)
            return code != 0 ? code : EPROTO;
        *received = 0;
        if (!(connection->payload = malloc(msg->bytes + 1)))
            return ENOMEM;
    }
    return code_of(weft_tcp_read(connection->fd, connection->payload, msg->bytes, received));
}

static int authenticate(weft_connections *self, weft_connection *connection)
{
    if (weft_handshake_is_done(&connection->handshake))
        return 0;
    const int code = code_of(weft_handshake_advance(&connection->handshake, connection->fd));
    if (code == 0 && connection->handshake.is_client)
        self->on_connect(self->context, connection);
    return code == EACCES ? EPROTO : code;
}

static void serve(weft_connections *self, weft_connection *connection)
{
    flush(self, connection);
    int code = authenticate(self, connection);
    while (code == 0 && (code = read_message(connection)) == 0) {
        self->on_message(self->context, connection);
        free(connection->payload);
        connection->payload = NULL;
        connection->received = 0;
    }
    if (code == EAGAIN && connection->write_error == 0)
        return;
    self->on_close(self->context, connection,
                   connection->write_error != 0 ? connection->write_error : code);
    destroy(self, connection);
}

static void evict_unverified(weft_connections *self)
{
    weft_connection *oldest = NULL;
    int count = 0;

    WEFT_FOR_EACH (weft_connection, each, &self->list)
        if (each->peer < 0 && weft_handshake_is_unverified(&each->handshake) && count++ == 0)
            oldest = each;
    if (oldest && count >= MAX_UNVERIFIED)
        destroy(self, oldest);
}

static bool accept_some(weft_connections *self)
{
    for (int i = 0; i < MAX_UNVERIFIED / 2; i++) {
        weft_connection *connection =
            add(self, weft_accept(self->listener), (weft_handshake){self->listener_secret});
        if (!connection)
            return errno == EAGAIN;
        serve(self, connection);
        evict_unverified(self);
    }
    return true;
}

bool weft_connections_progress(weft_connections *self)
{
    struct epoll_event events[MAX_EVENTS];
    bool can_accept = false;

    pthread_mutex_lock(&self->lock);
    const int count = epoll_wait(self->epoll, events, MAX_EVENTS, 0);
    for (int i = 0; i < count; i++) {
        can_accept |= !events[i].data.ptr;
        if (events[i].data.ptr)
            serve(self, events[i].data.ptr);
    }
    const bool has_descriptors = !can_accept || accept_some(self);
    pthread_mutex_unlock(&self->lock);
    return has_descriptors;
}

static void *run(void *context)
{
    weft_connections *self = context;
    struct pollfd fds[] = {{self->stop, POLLIN, 0}, {self->epoll, POLLIN, 0}};

    while (fds[0].revents == 0)
        if (poll(fds, WEFT_COUNT_OF(fds), -1) < 0 || !weft_connections_progress(self))
            usleep(PAUSE_MICROSECONDS);
    return NULL;
}

weft_status weft_connections_start(weft_connections *self, const weft_sockaddr *address)
{
    pthread_mutex_init(&self->lock, NULL);
    weft_process_lock();
    self->epoll = weft_fd_adopt(epoll_create1(EPOLL_CLOEXEC));
    self->stop = weft_fd_adopt(eventfd(0, EFD_CLOEXEC));
    weft_process_unlock();
    if (self->epoll < 0 || self->stop < 0 ||
        epoll_ctl(self->epoll, EPOLL_CTL_ADD, self->listener,
                  &(struct epoll_event){EPOLLIN, {.ptr = NULL}}) != 0)
        return weft_fail_errno("cannot watch the other ranks");
    WEFT_TRY(weft_handshake_secret(&self->secret, address, &self->listener_secret));
    WEFT_TRY(weft_thread_start(&self->thread, "weft-monitor", run, self));
    self->has_thread = true;
    return WEFT_OK;
}

void weft_connections_stop(weft_connections *self)
{
    if (self->has_thread) {
        eventfd_write(self->stop, 1);
        pthread_join(self->thread, NULL);
    }
    weft_fd_close(self->listener);
    WEFT_FOR_EACH (weft_connection, each, &self->list)
        destroy(self, each);
    weft_fd_close(self->epoll);
    weft_fd_close(self->stop);
    pthread_mutex_destroy(&self->lock);
}
