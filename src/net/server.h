/* A listener and its connections, for the store, the bootstrap's root and the monitor. Anyone may
 * connect, so no client is waited for, and unverified clients are evicted when there are many. */
#ifndef WEFT_NET_SERVER_H
#define WEFT_NET_SERVER_H

#include "base/list.h"
#include "net/handshake.h"

#include <pthread.h>

/* The owner's state for a connection begins with this, and starts as zeros. */
typedef struct weft_socket {
    weft_link link;
    int fd;
    bool is_pinned;  /* never evicted */
    bool wants_room; /* it is served when it can be written too */
    weft_handshake handshake;
} weft_socket;

typedef struct weft_server {
    int listener; /* which the owner closes */
    int (*accept)(int listener);
    size_t socket_bytes; /* of the owner's state */
    int max_sockets;     /* beyond which the longest idle is evicted; 0: no limit */
    /* Called when the socket is new or ready, and returns false to close it. */
    bool (*serve)(void *context, weft_socket *socket);
    void (*on_close)(weft_socket *socket); /* optional */
    void *context;
    weft_secret secret; /* for the clients' handshakes */

    /* The rest starts as zeros. The thread holds the lock while it serves. */
    pthread_mutex_t lock;
    weft_list sockets; /* the pinned ones, and then the others, the longest idle first */
    int socket_count;
    int epoll, stop;
    pthread_t thread;
} weft_server;

/* Without a `thread_name` the owner calls weft_server_progress whenever `epoll` is readable. */
weft_status weft_server_start(weft_server *self, const char *thread_name);
void weft_server_stop(weft_server *self);

/* The rest needs the lock if there is a thread. */

/* Serves what is ready. Returns 0, or the errno with which accepting failed. */
int weft_server_progress(weft_server *self);

/* Adds an outgoing connection, and closes `fd` on failure, which gives NULL and errno. */
weft_socket *weft_server_add(weft_server *self, int fd, weft_handshake handshake);

void weft_server_want_room(weft_server *self, weft_socket *socket, bool wants_room);

/* Not for use within `serve`. */
void weft_server_close(weft_server *self, weft_socket *socket);

#endif
