/* The monitor's TCP listener, its connections, and the thread weft-monitor that serves them. Anyone
 * may connect to the port, so a connection carries messages only after a handshake. Nothing here
 * waits for a peer. */
#ifndef WEFT_MONITOR_CONNECTION_H
#define WEFT_MONITOR_CONNECTION_H

#include "base/list.h"
#include "monitor/message.h"
#include "net/handshake.h"

#include <pthread.h>

typedef struct weft_connection {
    weft_link link;
    int fd;
    uint32_t events; /* that epoll watches */
    weft_handshake handshake;
    char *send_queue; /* the bytes that the socket has not taken yet */
    size_t queued, received;
    int write_error; /* an errno */
    weft_monitor_msg msg;
    char *payload;

    /* The router's. */
    int peer; /* -1: none */
    bool is_established, is_lookup;
    uint64_t lookup_address;
} weft_connection;

typedef struct weft_connections {
    weft_secret secret;
    int listener;
    /* Called with the lock held. The connection is freed after `on_close`, which gets an errno. */
    void (*on_connect)(void *context, weft_connection *connection);
    void (*on_message)(void *context, weft_connection *connection);
    void (*on_close)(void *context, weft_connection *connection, int code);
    void *context;

    /* Set by weft_connections_start. */
    weft_secret listener_secret;
    pthread_mutex_t lock;
    weft_list list;
    int epoll, stop;
    bool has_thread;
    pthread_t thread;
} weft_connections;

/* `address` is the listener's. Call weft_connections_stop after a failure too. */
weft_status weft_connections_start(weft_connections *self, const weft_sockaddr *address);
void weft_connections_stop(weft_connections *self);

/* Does the thread's work once, without waiting. False if descriptors have run out. */
bool weft_connections_progress(weft_connections *self);

/* These two need the lock. Opening gives NULL and errno on failure. */
weft_connection *weft_connection_open(weft_connections *self, const weft_sockaddr *address);
void weft_connection_send(weft_connections *self, weft_connection *connection, weft_monitor_msg msg,
                          const void *payload);

#endif
