/* Active messages between ranks on different hosts. UCX implements this table, and nothing else in
 * weft knows UCX.
 *
 * A transport serves one group and takes one thread at a time. Only `close` waits. */
#ifndef WEFT_TRANSPORT_TRANSPORT_H
#define WEFT_TRANSPORT_TRANSPORT_H

#include "net/interface.h"

#include <pthread.h>

enum {
    /* Every transport takes eager messages of this length. */
    WEFT_TRANSPORT_EAGER_BYTES = 256 << 10,
    /* The longest message. With its headers it fits eight of the 64 KiB packets that Linux makes of
     * a TCP stream. 512 KiB would need a ninth, and even a short packet costs microseconds. */
    WEFT_TRANSPORT_MESSAGE_BYTES = 504 << 10,
    WEFT_TRANSPORT_HEADER_BYTES = 32,
    WEFT_TRANSPORT_ADDRESS_BYTES = 16 << 10, /* at most */
};

/* An implementation's state begins with this. */
typedef struct weft_transport {
    const struct weft_transport_ops *ops;
    size_t eager_bytes; /* the longest eager message; at least WEFT_TRANSPORT_EAGER_BYTES */
} weft_transport;

/* What the transports of one job share. The first to open makes `handle`, and the last to close
 * frees it. */
typedef struct weft_transport_context {
    weft_interface interface; /* InfiniBand and RoCE ports are used too, unless it is loopback */
    pthread_mutex_t lock;     /* guards the rest */
    void *handle;
    int users;
} weft_transport_context;

/* Called when a send or `recv_data` ends: during that call, or during a later `progress`. */
typedef struct weft_completion {
    void (*on_done)(struct weft_completion *completion, bool succeeded);
} weft_completion;

/* Called during `progress`, and may not use the transport. `data` lasts only during the call. If
 * `is_rndv`, the bytes are still with their sender, and `data` is the rendezvous descriptor, which
 * lasts until `recv_data` or `release_data`. */
typedef void weft_transport_handler(void *argument, const void *header, void *data, size_t bytes,
                                    bool is_rndv);

typedef struct weft_transport_setup {
    weft_transport_context *context;
    int rank, size;
    /* Anyone may connect to a transport, so it drops messages that lack the group's token. */
    uint64_t token;
    weft_transport_handler *handler;
    void *argument;
} weft_transport_setup;

typedef struct weft_transport_ops {
    const char *name;
    /* Loads the library, once, or says what to install. `version` may be NULL. */
    weft_status (*load)(const char **version);
    weft_status (*open)(const weft_transport_setup *setup, weft_transport **transport);
    /* What a peer passes to `connect`. */
    const void *(*address)(const weft_transport *self, size_t *bytes);
    /* Starts to connect, unless either end has. Both ends must then make progress. */
    void (*connect)(weft_transport *self, int peer, const void *address);
    /* Whether connecting has succeeded or failed. Only then may `send` name the peer. */
    bool (*is_connected)(const weft_transport *self, int peer);
    /* Why the connection to `peer` has failed, or NULL. */
    const char *(*error)(const weft_transport *self, int peer);
    /* Writes the token into the header's first 8 bytes. `header` and `data` must last until the
     * completion. An eager send completes when the transport has taken it, and a rendezvous send
     * when the peer has received or released it. Messages to one peer arrive in order. */
    void (*send)(weft_transport *self, int peer, void *header, const void *data, size_t bytes,
                 bool is_rndv, weft_completion *completion);
    void (*recv_data)(weft_transport *self, int peer, void *rndv_desc, void *data, size_t bytes,
                      weft_completion *completion);
    void (*release_data)(weft_transport *self, int peer, void *rndv_desc);
    /* Returns whether anything moved. */
    bool (*progress)(weft_transport *self);
    /* Returns a descriptor that becomes readable at the next event, or -1 if one is pending. */
    int (*arm)(weft_transport *self);
    /* Starts to flush every endpoint that was used. An endpoint is flushed when the peer's
     * transport has confirmed everything, or the connection has failed. */
    void (*flush)(weft_transport *self);
    bool (*is_flushed)(weft_transport *self, int peer);
    /* Afterwards no buffer is touched. Pending completions may or may not have been called. */
    void (*close)(weft_transport *self);
} weft_transport_ops;

/* The transport of groups across hosts. A test may replace it before it opens a group. */
extern const weft_transport_ops *weft_network;

#endif
