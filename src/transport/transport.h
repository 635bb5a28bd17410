/* Messages between ranks, as UCX's active messages. Nothing else in weft knows UCX.
 *
 * A wire takes one thread at a time, and nothing here waits except closing it. */
#ifndef WEFT_TRANSPORT_TRANSPORT_H
#define WEFT_TRANSPORT_TRANSPORT_H

#include "net/host_id.h"

enum {
    /* A message of up to this many bytes may travel at once, in one of UCX's TCP segments. */
    WEFT_TRANSPORT_EAGER_BYTES = 256 << 10,
    WEFT_TRANSPORT_HEAD_BYTES = 32,
    WEFT_TRANSPORT_ADDRESS_BYTES = 16 << 10, /* at most */
};

typedef struct weft_transport weft_transport;

/* How a send or a fetch ends: during the call, or during a later weft_transport_progress. */
typedef struct weft_completion {
    void (*end)(struct weft_completion *completion, bool well);
} weft_completion;

/* Called during weft_transport_progress, in which it may not use the wire. If `offered`, the bytes
 * are still with their sender, and `data` is the claim to fetch or drop them with. */
typedef void weft_transport_handler(void *context, const void *head, void *data, size_t bytes,
                                    bool offered);

/* Loads UCX, once, or says what to install. */
weft_status weft_transport_load(const char **version);

/* It uses `interface`, and any InfiniBand or RoCE port unless that is loopback. Anyone may connect
 * to UCX, so the wire drops every message whose head does not begin with the group's `token`. */
weft_status weft_transport_open(const weft_interface *interface, int rank, int peers,
                                uint64_t token, weft_transport_handler *handler, void *context,
                                weft_transport **transport);

/* What a peer needs to connect. */
const void *weft_transport_address(const weft_transport *transport, size_t *bytes);

/* Starts to connect, unless that has begun at either end. It goes on as both make progress. */
void weft_transport_connect(weft_transport *transport, int peer, const void *address);

/* Whether connecting is over, for better or worse. Only then may the peer be sent to. */
bool weft_transport_is_connected(const weft_transport *transport, int peer);

/* Why the connection to `peer` has failed, or NULL. */
const char *weft_transport_fault(const weft_transport *transport, int peer);

/* `head` and `data` must last until the end, and `head` gets the token. An `offered` message ends
 * once it is fetched or dropped, and any other once the transport has taken it. */
void weft_transport_send(weft_transport *transport, int peer, void *head, const void *data,
                         size_t bytes, bool offered, weft_completion *completion);
void weft_transport_fetch(weft_transport *transport, int peer, void *claim, void *data,
                          size_t bytes, weft_completion *completion);
void weft_transport_drop(weft_transport *transport, int peer, void *claim);

/* Says whether anything moved. */
bool weft_transport_progress(weft_transport *transport);

/* If arming succeeds, the descriptor becomes readable when there is progress to make. */
bool weft_transport_arm(weft_transport *transport);
int weft_transport_descriptor(const weft_transport *transport);

/* Starts to flush the links that have carried anything. One is flushed once
 * the peer's UCX has confirmed all of that, or the link has failed. */
void weft_transport_flush(weft_transport *transport);
bool weft_transport_is_flushed(weft_transport *transport, int peer);

/* Afterwards no buffer is touched. Unfinished errands may or may not have been ended. */
void weft_transport_close(weft_transport *transport);

#endif
