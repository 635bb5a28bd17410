#include "net/tcp.h"

#include "base/numbers.h"
#include "base/process.h"
#include "base/wait.h"

#include <arpa/inet.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { DEFER_SECONDS = 3, LEAST_PAUSE_MS = 50, LONGEST_PAUSE_MS = 1000 };

static weft_status resolve(const char *host, int port, int flags, weft_sockaddr *address)
{
    struct addrinfo *found;
    const int code = getaddrinfo(
        host, NULL, &(struct addrinfo){.ai_flags = flags, .ai_socktype = SOCK_STREAM}, &found);

    if (code == EAI_MEMORY || (code == EAI_SYSTEM && (errno == EMFILE || errno == ENFILE)))
        return weft_fail_errno("cannot look up \"%s\"", host);
    if (code != 0 || !found)
        return weft_fail(WEFT_ERR_INVALID, "cannot find the address of \"%s\": %s", host,
                         gai_strerror(code));
    const struct addrinfo *best = found;
    for (const struct addrinfo *each = found; each && best->ai_family != AF_INET;
         each = each->ai_next)
        best = each->ai_family == AF_INET ? each : best;
    memset(address, 0, sizeof *address);
    memcpy(address, best->ai_addr, best->ai_addrlen);
    *address = weft_sockaddr_at(*address, port);
    freeaddrinfo(found);
    return WEFT_OK;
}

weft_status weft_sockaddr_resolve(const char *host, int port, weft_sockaddr *address)
{
    return resolve(host, port, 0, address);
}

typedef struct lookup {
    const char *host;
    int port;
    weft_sockaddr *address;
    uint64_t pause_ms, next_try;
    weft_error outcome;
} lookup;

static weft_poll poll_lookup(void *context)
{
    lookup *self = context;

    if (weft_now() < self->next_try)
        return WEFT_POLL_IDLE;
    weft_error_keep(&self->outcome, resolve(self->host, self->port, 0, self->address));
    self->next_try = weft_after(weft_now(), self->pause_ms);
    self->pause_ms = weft_min(2 * self->pause_ms, LONGEST_PAUSE_MS);
    return self->outcome.status == WEFT_ERR_INVALID ? WEFT_POLL_IDLE : WEFT_POLL_DONE;
}

weft_status weft_sockaddr_await(const char *host, int port, uint64_t timeout_ms,
                                weft_sockaddr *address)
{
    lookup self = {host, port, address, LEAST_PAUSE_MS};
    const weft_status status = weft_wait(&(weft_waiter){
        .poll = poll_lookup, .context = &self, .timeout_ms = timeout_ms, .may_block = true});

    if (status == WEFT_ERR_TIMEOUT)
        return weft_fail(status, "%s (tried for %g s)", self.outcome.message,
                         (double)timeout_ms / 1000);
    return status != WEFT_OK ? status : weft_error_raise(&self.outcome);
}

weft_status weft_sockaddr_split(const char *text, char host[NI_MAXHOST], int *port)
{
    const char *colon = strrchr(text, ':');
    char *end = NULL;
    const long number = colon ? strtol(colon + 1, &end, 10) : 0;
    const int brackets = colon && text[0] == '[' && colon[-1] == ']';

    if (number < 1 || number > UINT16_MAX || *end != '\0' || colon - text == 2L * brackets)
        return weft_fail(WEFT_ERR_INVALID,
                         "\"%s\" must be a host, a colon and a port from 1 to 65535", text);
    snprintf(host, NI_MAXHOST, "%.*s", (int)(colon - text) - 2 * brackets, text + brackets);
    *port = (int)number;
    return WEFT_OK;
}

weft_status weft_sockaddr_parse(const char *text, weft_sockaddr *address)
{
    char host[NI_MAXHOST];
    int port;

    WEFT_TRY(weft_sockaddr_split(text, host, &port));
    return resolve(host, port, AI_NUMERICHOST, address);
}

weft_text weft_sockaddr_text(const weft_sockaddr *address)
{
    const bool v4 = address->any.sa_family == AF_INET;
    char host[INET6_ADDRSTRLEN] = "";

    inet_ntop(address->any.sa_family,
              v4 ? (const void *)&address->v4.sin_addr : &address->v6.sin6_addr, host, sizeof host);
    return weft_format(v4 ? "%s:%d" : "[%s]:%d", host, weft_sockaddr_port(address));
}

bool weft_sockaddr_is_loopback(const weft_sockaddr *address)
{
    if (address->any.sa_family == AF_INET)
        return ntohl(address->v4.sin_addr.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
    return IN6_IS_ADDR_LOOPBACK(&address->v6.sin6_addr);
}

static int open_socket(const weft_sockaddr *address)
{
    weft_process_lock();
    const int fd = weft_fd_adopt(
        socket(address->any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    weft_process_unlock();
    /* Accepted connections inherit this. */
    if (fd >= 0)
        setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    return fd;
}

int weft_discard(int fd)
{
    const int code = errno;
    weft_fd_close(fd);
    errno = code;
    return -1;
}

weft_status weft_tcp_listen(weft_sockaddr *address, int *fd)
{
    const weft_text name = weft_sockaddr_text(address);
    socklen_t size = weft_sockaddr_size(address);

    *fd = open_socket(address);
    /* A fixed port may still have the closed connections of the last run. */
    if (*fd >= 0 && weft_sockaddr_port(address) != 0)
        setsockopt(*fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    /* A peer's first message is then there when it is accepted, and sets it apart from a flood. */
    if (*fd >= 0)
        setsockopt(*fd, IPPROTO_TCP, TCP_DEFER_ACCEPT, &(int){DEFER_SECONDS}, sizeof(int));
    if (*fd >= 0 && bind(*fd, &address->any, size) == 0 && listen(*fd, SOMAXCONN) == 0 &&
        getsockname(*fd, &address->any, &size) == 0)
        return WEFT_OK;
    *fd = weft_discard(*fd);
    const int code = errno;
    const weft_status status = weft_fail_errno("cannot listen at %s", name.chars);
    errno = code;
    return status;
}

int weft_accept(int listener)
{
    weft_process_lock();
    const int fd = weft_fd_adopt(accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC));
    weft_process_unlock();
    return fd;
}

int weft_tcp_connect(const weft_sockaddr *address)
{
    const int fd = open_socket(address);
    socklen_t size = weft_sockaddr_size(address);
    weft_sockaddr own;

    if (fd < 0 || (connect(fd, &address->any, size) != 0 && errno != EINPROGRESS))
        return weft_discard(fd);
    /* If nobody listens and the kernel picks the server's port, the socket connects to itself. */
    if (getsockname(fd, &own.any, &size) == 0 && memcmp(&own, address, size) == 0) {
        errno = ECONNREFUSED;
        return weft_discard(fd);
    }
    return fd;
}

static weft_io move(int fd, char *data, size_t bytes, size_t *done, bool writes)
{
    while (*done < bytes) {
        const ssize_t moved = writes ? send(fd, data + *done, bytes - *done, MSG_NOSIGNAL)
                                     : recv(fd, data + *done, bytes - *done, 0);
        if (moved == 0)
            errno = ECONNRESET;
        if (moved <= 0)
            return errno == EAGAIN || errno == EINTR ? WEFT_IO_PENDING : WEFT_IO_CLOSED;
        *done += (size_t)moved;
    }
    return WEFT_IO_DONE;
}

weft_io weft_tcp_read(int fd, void *data, size_t bytes, size_t *done)
{
    return move(fd, data, bytes, done, false);
}

weft_io weft_tcp_write(int fd, const void *data, size_t bytes, size_t *done)
{
    return move(fd, (char *)data, bytes, done, true);
}

typedef struct transfer {
    const weft_tcp_wait *wait;
    char *data;
    size_t bytes, done;
    bool writes;
    int error; /* an errno */
} transfer;

static weft_poll poll_transfer(void *context)
{
    transfer *self = context;
    const weft_io result = move(self->wait->fd, self->data, self->bytes, &self->done, self->writes);

    self->error = result == WEFT_IO_CLOSED ? errno : 0;
    return result == WEFT_IO_PENDING ? WEFT_POLL_IDLE : WEFT_POLL_DONE;
}

static weft_status watch_transfer(void *context)
{
    const weft_tcp_wait *wait = ((transfer *)context)->wait;
    return wait->watch ? wait->watch(wait->context) : WEFT_OK;
}

static weft_status await_transfer(transfer *self)
{
    struct pollfd polled = {self->wait->fd, self->writes ? POLLOUT : POLLIN, 0};

    WEFT_TRY(weft_wait(&(weft_waiter){.poll = poll_transfer,
                                      .watch = watch_transfer,
                                      .context = self,
                                      .fds = &polled,
                                      .fd_count = 1,
                                      .timeout_ms = weft_timeout_until(self->wait->deadline)}));
    return self->error == 0 ? WEFT_OK : weft_fail(WEFT_ERR_PEER_LOST, "%s", strerror(self->error));
}

weft_status weft_tcp_send(const weft_tcp_wait *wait, const void *data, size_t bytes)
{
    return await_transfer(&(transfer){wait, (char *)data, bytes, .writes = true});
}

weft_status weft_tcp_receive(const weft_tcp_wait *wait, void *data, size_t bytes)
{
    return await_transfer(&(transfer){wait, data, bytes, .writes = false});
}
