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
    MOST_STRANGERS = 64, /* lines without a proof so far; the oldest makes room */
    EVENTS_AT_ONCE = 64,
    PAUSE_MICROSECONDS = 10000,
};

static weft_line *add_line(weft_lines *lines, int fd, int rank, const weft_secret *secret)
{
    weft_line *line = fd >= 0 ? malloc(sizeof *line) : NULL;
    struct epoll_event event = {rank >= 0 ? EPOLLOUT : EPOLLIN, {.ptr = line}};

    if (!line || epoll_ctl(lines->events, EPOLL_CTL_ADD, fd, &event) != 0) {
        const int code = errno;
        weft_fd_close(fd);
        free(line);
        errno = code;
        return NULL;
    }
    *line = (weft_line){.next = lines->first,
                        .fd = fd,
                        .is_dialling = rank >= 0,
                        .handshake = {*secret, .is_client = rank >= 0},
                        .rank = rank};
    return lines->first = line;
}

static void free_line(weft_lines *lines, weft_line *line)
{
    weft_line **link = &lines->first;

    while (*link != line)
        link = &(*link)->next;
    *link = line->next;
    /* Closing alone would not do while a child that was just forked has the descriptor too. */
    epoll_ctl(lines->events, EPOLL_CTL_DEL, line->fd, NULL);
    weft_fd_close(line->fd);
    free(line->payload);
    free(line);
}

weft_line *weft_line_dial(weft_lines *lines, const weft_sockaddr *address, int rank)
{
    weft_secret secret;

    errno = ENOMEM;
    return weft_handshake_secret(&lines->secret, address, &secret) == WEFT_OK
               ? add_line(lines, weft_tcp_connect(address), rank, &secret)
               : NULL;
}

/* Notes are few and small, so a line that has no room for one is as good as cut. What has come on
 * it is still read: a peer's last words may be there. */
void weft_line_write(weft_line *line, weft_note note, const void *payload)
{
    struct iovec parts[] = {{&note, sizeof note}, {(void *)payload, note.bytes}};

    const ssize_t sent =
        sendmsg(line->fd, &(struct msghdr){.msg_iov = parts, .msg_iovlen = 2}, MSG_NOSIGNAL);
    if (sent == (ssize_t)(sizeof note + note.bytes) || line->failure != 0)
        return;
    line->failure = sent < 0 ? errno : EAGAIN;
    shutdown(line->fd, SHUT_RD);
}

/* Returns 0 after a whole note, EAGAIN, or why the line has ended. */
static int read_note(weft_line *line)
{
    weft_note *note = &line->note;
    weft_io result = WEFT_IO_DONE;

    if (!line->payload) {
        result = weft_tcp_read(line->fd, note, sizeof *note, &line->received);
        if (result != WEFT_IO_DONE)
            return result == WEFT_IO_PENDING ? EAGAIN : errno;
        if (note->bytes > WEFT_TRANSPORT_ADDRESS_BYTES)
            return EPROTO;
        line->received = 0;
        if (!(line->payload = malloc(note->bytes + 1)))
            return ENOMEM;
    }
    result = weft_tcp_read(line->fd, line->payload, note->bytes, &line->received);
    return result == WEFT_IO_DONE ? 0 : result == WEFT_IO_PENDING ? EAGAIN : errno;
}

/* Returns 0 once the handshake is done, and otherwise as read_note. */
static int authenticate(weft_lines *lines, weft_line *line)
{
    if (weft_handshake_is_done(&line->handshake))
        return 0;
    if (line->is_dialling) {
        line->is_dialling = false;
        epoll_ctl(lines->events, EPOLL_CTL_MOD, line->fd,
                  &(struct epoll_event){EPOLLIN, {.ptr = line}});
    }
    const weft_io result = weft_handshake_advance(&line->handshake, line->fd);
    if (result != WEFT_IO_DONE)
        return result == WEFT_IO_PENDING ? EAGAIN : errno == EACCES ? EPROTO : errno;
    if (line->handshake.is_client)
        lines->on_connected(lines->context, line);
    return 0;
}

static void serve_line(weft_lines *lines, weft_line *line)
{
    int code = authenticate(lines, line);

    while (code == 0 && (code = read_note(line)) == 0) {
        lines->on_note(lines->context, line, &line->note, line->payload);
        free(line->payload);
        line->payload = NULL;
        line->received = 0;
    }
    if (code == EAGAIN && line->failure == 0)
        return;
    lines->on_end(lines->context, line, line->failure != 0 ? line->failure : code);
    free_line(lines, line);
}

static void make_room(weft_lines *lines)
{
    weft_line *oldest = NULL;
    int strangers = 0;

    for (weft_line *line = lines->first; line; line = line->next) {
        if (line->rank < 0 && weft_handshake_is_unverified(&line->handshake)) {
            oldest = line;
            strangers++;
        }
    }
    if (oldest && strangers >= MOST_STRANGERS)
        free_line(lines, oldest);
}

/* False if descriptors have run out. */
static bool accept_lines(weft_lines *lines)
{
    for (int turn = 0; turn < MOST_STRANGERS / 2; turn++) {
        weft_line *line =
            add_line(lines, weft_tcp_accept(lines->listener), -1, &lines->listeners_secret);
        if (!line)
            return errno == EAGAIN;
        serve_line(lines, line);
        make_room(lines);
    }
    return true;
}

static bool serve(weft_lines *lines)
{
    struct epoll_event events[EVENTS_AT_ONCE];
    bool has_visitors = false;

    pthread_mutex_lock(&lines->lock);
    const int count = epoll_wait(lines->events, events, EVENTS_AT_ONCE, 0);
    for (int i = 0; i < count; i++) {
        has_visitors |= !events[i].data.ptr;
        if (events[i].data.ptr)
            serve_line(lines, events[i].data.ptr);
    }
    const bool well = !has_visitors || accept_lines(lines);
    pthread_mutex_unlock(&lines->lock);
    return well;
}

void weft_lines_serve(weft_lines *lines)
{
    serve(lines);
}

static void *run(void *context)
{
    weft_lines *lines = context;
    struct pollfd fds[] = {{lines->stop, POLLIN, 0}, {lines->events, POLLIN, 0}};

    while (fds[0].revents == 0)
        if (poll(fds, WEFT_COUNT_OF(fds), -1) < 0 || !serve(lines))
            usleep(PAUSE_MICROSECONDS);
    return NULL;
}

weft_status weft_lines_start(weft_lines *lines)
{
    weft_status status;

    pthread_mutex_init(&lines->lock, NULL);
    weft_process_lock();
    lines->events = weft_fd_adopt(epoll_create1(EPOLL_CLOEXEC));
    lines->stop = weft_fd_adopt(eventfd(0, EFD_CLOEXEC));
    weft_process_unlock();
    if (lines->events < 0 || lines->stop < 0 ||
        epoll_ctl(lines->events, EPOLL_CTL_ADD, lines->listener,
                  &(struct epoll_event){EPOLLIN, {.ptr = NULL}}) != 0)
        status = weft_fail_errno("cannot watch the other ranks");
    else
        status = weft_handshake_secret(&lines->secret, &lines->address, &lines->listeners_secret);
    if (status == WEFT_OK)
        status = weft_thread_start(&lines->thread, "weft-sentinel", run, lines);
    if (status != WEFT_OK)
        weft_lines_close(lines);
    return status;
}

void weft_lines_stop(weft_lines *lines)
{
    eventfd_write(lines->stop, 1);
    pthread_join(lines->thread, NULL);
}

void weft_lines_close(weft_lines *lines)
{
    weft_fd_close(lines->listener);
    while (lines->first)
        free_line(lines, lines->first);
    weft_fd_close(lines->events);
    weft_fd_close(lines->stop);
    pthread_mutex_destroy(&lines->lock);
}
