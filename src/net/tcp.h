/* TCP sockets for the bootstrap and the monitor. All are adopted descriptors that never block. */
#ifndef WEFT_NET_TCP_H
#define WEFT_NET_TCP_H

#include "base/error.h"

#include <netdb.h>
#include <netinet/in.h>

typedef union weft_sockaddr {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
} weft_sockaddr;

/* `host` is a name or a number. IPv4 is preferred. */
weft_status weft_sockaddr_resolve(const char *host, int port, weft_sockaddr *address);

/* Likewise, but a name may appear late, as a container's does, so it tries until the timeout. */
weft_status weft_sockaddr_await(const char *host, int port, uint64_t timeout_ms,
                                weft_sockaddr *address);

/* These take and give "host:port", with brackets around an IPv6 address. */
weft_status weft_sockaddr_split(const char *text, char host[NI_MAXHOST], int *port);
weft_status weft_sockaddr_parse(const char *text, weft_sockaddr *address); /* no names */
weft_text weft_sockaddr_text(const weft_sockaddr *address);

bool weft_sockaddr_is_loopback(const weft_sockaddr *address);

/* The port lies at the same offset in IPv4 and IPv6. */
static inline int weft_sockaddr_port(const weft_sockaddr *address)
{
    return ntohs(address->v4.sin_port);
}

static inline weft_sockaddr weft_sockaddr_at(weft_sockaddr address, int port)
{
    address.v4.sin_port = htons((uint16_t)port);
    return address;
}

static inline socklen_t weft_sockaddr_size(const weft_sockaddr *address)
{
    return address->any.sa_family == AF_INET ? sizeof address->v4 : sizeof address->v6;
}

/* Listens on that address alone. Port 0 is replaced with a free one. */
weft_status weft_tcp_listen(weft_sockaddr *address, int *fd);

/* Both give -1 and errno on failure. A connection that fails later does so in a read or write. */
int weft_accept(int listener);
int weft_tcp_connect(const weft_sockaddr *address);

/* Closes `fd`, and returns -1 with errno unchanged. */
int weft_discard(int fd);

typedef enum weft_io { WEFT_IO_PENDING, WEFT_IO_DONE, WEFT_IO_CLOSED } weft_io;

/* Each moves what it can of the `bytes` past `*done`, and advances it. A close sets errno. */
weft_io weft_tcp_read(int fd, void *data, size_t bytes, size_t *done);
weft_io weft_tcp_write(int fd, const void *data, size_t bytes, size_t *done);

/* How to wait for all of a message. A closed connection fails with WEFT_ERR_PEER_LOST. */
typedef struct weft_tcp_wait {
    int fd;
    uint64_t deadline;
    weft_status (*watch)(void *context); /* optional, as a weft_waiter's */
    void *context;
} weft_tcp_wait;

weft_status weft_tcp_send(const weft_tcp_wait *wait, const void *data, size_t bytes);
weft_status weft_tcp_receive(const weft_tcp_wait *wait, void *data, size_t bytes);

#endif
