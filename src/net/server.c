#include "net/server.h"

#include "base/numbers.h"
#include "base/process.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

enum { MAX_UNVERIFIED = 64, MAX_EVENTS = 64, PAUSE_MICROSECONDS = 10000 };

/* `socket` is NULL for the listener. */
static int watch(const weft_server *self, int operation, weft_socket *socket)
{
    const uint32_t events = EPOLLIN | (socket && socket->wants_room ? EPOLLOUT : 0);

    return epoll_ctl(self->epoll, operation, socket ? socket->fd : self->listener,
                     &(struct epoll_event){events, {.ptr = socket}});
}

static void enlist(weft_server *self, weft_socket *socket)
{
    (socket->is_pinned ? weft_list_prepend : weft_list_append)(&self->sockets, &socket->link);
}

weft_socket *weft_server_add(weft_server *self, int fd, weft_handshake handshake)
{
    weft_socket *socket = fd >= 0 ? calloc(1, self->socket_bytes) : NULL;

    if (socket) /* a client can write once TCP has connected */
        *socket = (weft_socket){.fd = fd, handshake.is_client, handshake.is_client, handshake};
    if (!socket || watch(self, EPOLL_CTL_ADD, socket) != 0) {
        free(socket);
        weft_discard(fd);
        return NULL;
    }
    enlist(self, socket);
    self->socket_count++;
    return socket;
}

void weft_server_want_room(weft_server *self, weft_socket *socket, bool wants_room)
{
    if (socket->wants_room == wants_room)
        return;
    socket->wants_room = wants_room;
    watch(self, EPOLL_CTL_MOD, socket);
}

void weft_server_close(weft_server *self, weft_socket *socket)
{
    weft_list_remove(&self->sockets, &socket->link);
    self->socket_count--;
    /* Closing alone would not do while a child that was just forked has the descriptor too. */
    watch(self, EPOLL_CTL_DEL, socket);
    weft_fd_close(socket->fd);
    if (self->on_close)
        self->on_close(socket);
    free(socket);
}

static void serve(weft_server *self, weft_socket *socket)
{
    if (!self->serve(self->context, socket)) {
        weft_server_close(self, socket);
        return;
    }
    weft_list_remove(&self->sockets, &socket->link);
    enlist(self, socket);
}

static void make_room(weft_server *self)
{
    weft_socket *victim = NULL;
    int unverified = 0;

    for (weft_socket *each = WEFT_ITEM(weft_socket, self->sockets.last); each && !each->is_pinned;
         each = WEFT_ITEM(weft_socket, each->link.previous)) {
        const bool is_unverified = weft_handshake_is_unverified(&each->handshake);
        victim = is_unverified || unverified == 0 ? each : victim;
        unverified += is_unverified;
    }
    if (victim && (unverified >= MAX_UNVERIFIED || self->socket_count == self->max_sockets))
        weft_server_close(self, victim);
}

/* A flood must not keep the established connections waiting, so it accepts only so many. */
static int accept_some(weft_server *self)
{
    for (int i = 0, fd; i < MAX_UNVERIFIED / 2; i++) {
        if ((fd = self->accept(self->listener)) < 0)
            return errno == EAGAIN ? 0 : errno;
        make_room(self);
        weft_socket *socket = weft_server_add(self, fd, (weft_handshake){self->secret});
        if (socket)
            serve(self, socket);
    }
    return 0;
}

int weft_server_progress(weft_server *self)
{
    struct epoll_event events[MAX_EVENTS];
    const int count = epoll_wait(self->epoll, events, MAX_EVENTS, 0);
    bool can_accept = false;

    for (int i = 0; i < count; i++) {
        can_accept |= !events[i].data.ptr;
        if (events[i].data.ptr)
            serve(self, events[i].data.ptr);
    }
    return can_accept ? accept_some(self) : 0;
}

static void *run(void *context)
{
    weft_server *self = context;
    struct pollfd fds[] = {{self->stop, POLLIN, 0}, {self->epoll, POLLIN, 0}};

    while (fds[0].revents == 0) {
        const bool has_polled = poll(fds, WEFT_COUNT_OF(fds), -1) > 0;
        pthread_mutex_lock(&self->lock);
        const int code = weft_server_progress(self);
        pthread_mutex_unlock(&self->lock);
        if (!has_polled || code != 0) /* descriptors have run out */
            usleep(PAUSE_MICROSECONDS);
    }
    return NULL;
}

void weft_server_stop(weft_server *self)
{
    if (self->stop >= 0) {
        eventfd_write(self->stop, 1);
        pthread_join(self->thread, NULL);
    }
    WEFT_FOR_EACH (weft_socket, each, &self->sockets)
        weft_server_close(self, each);
    weft_fd_close(self->epoll);
    weft_fd_close(self->stop);
    pthread_mutex_destroy(&self->lock);
}

weft_status weft_server_start(weft_server *self, const char *thread_name)
{
    pthread_mutex_init(&self->lock, NULL);
    weft_process_lock();
    self->epoll = weft_fd_adopt(epoll_create1(EPOLL_CLOEXEC));
    self->stop = thread_name && self->epoll >= 0 ? weft_fd_adopt(eventfd(0, EFD_CLOEXEC)) : -1;
    weft_process_unlock();

    weft_status status = WEFT_OK;
    if (self->epoll < 0 || (thread_name && self->stop < 0) || watch(self, EPOLL_CTL_ADD, NULL) != 0)
        status = weft_fail_errno("cannot watch the other ranks");
    else if (thread_name)
        status = weft_thread_start(&self->thread, thread_name, run, self);
    if (status != WEFT_OK) {
        self->stop = weft_discard(self->stop); /* there is no thread to join */
        weft_server_stop(self);
    }
    return status;
}
