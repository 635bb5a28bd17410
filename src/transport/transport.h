/* Messages between ranks, as UCX's active messages. Nothing else in weft knows UCX.
 *
 * A wire takes one thread at a time, and nothing here waits except closing it. */
#ifndef WEFT_TRANSPORT_TRANSPORT_H
#define WEFT_TRANSPORT_TRANSPORT_H

#include "net/host_id.h"

enum {
    /* A message of up to this many bytes may travel at once, in one of UCX's TCP segments. */
    WEFT_WIRE_EAGER_BYTES = 256 << 10,
    WEFT_WIRE_HEAD_BYTES = 32,
    WEFT_WIRE_ADDRESS_BYTES = 16 << 10, /* at most */
};

typedef struct weft_wire weft_wire;

/* How a send or a fetch ends: during the call, or during a later weft_wire_progress. */
typedef struct weft_errand {
    void (*end)(struct weft_errand *errand, bool well);
} weft_errand;

/* Called during weft_wire_progress, in which it may not use the wire. If `offered`, the bytes are
 * still with their sender, and `data` is the claim to fetch or drop them with. */
typedef void weft_wire_handler(void *context, const void *head, void *data, size_t bytes,
                               bool offered);

/* Loads UCX, once, or says what to install. */
weft_status weft_wire_load(const char **version);

/* It uses `interface`, and any InfiniBand or RoCE port unless that is loopback. Anyone may connect
 * to UCX, so the wire drops every message whose head does not begin with the group's `token`. */
weft_status weft_wire_open(const weft_interface *interface, int rank, int peers, uint64_t token,
                           weft_wire_handler *handler, void *context, weft_wire **wire);

/* What a peer needs to connect. */
const void *weft_wire_address(const weft_wire *wire, size_t *bytes);

/* Starts to connect, unless that has begun at either end. It goes on as both make progress. */
void weft_wire_connect(weft_wire *wire, int peer, const void *address);

/* Whether connecting is over, for better or worse. Only then may the peer be sent to. */
bool weft_wire_is_connected(const weft_wire *wire, int peer);

/* Why the connection to `peer` has failed, or NULL. */
const char *weft_wire_fault(const weft_wire *wire, int peer);

/* `head` and `data` must last until the end, and `head` gets the token. An `offered` message ends
 * once it is fetched or dropped, and any other once the transport has taken it. */
void weft_wire_send(weft_wire *wire, int peer, void *head, const void *data, size_t bytes,
                    bool offered, weft_errand *errand);
void weft_wire_fetch(weft_wire *wire, int peer, void *claim, void *data, size_t bytes,
                     weft_errand *errand);
void weft_wire_drop(weft_wire *wire, int peer, void *claim);

/* Says whether anything moved. */
bool weft_wire_progress(weft_wire *wire);

/* If arming succeeds, the descriptor becomes readable when there is progress to make. */
bool weft_wire_arm(weft_wire *wire);
int weft_wire_descriptor(const weft_wire *wire);

/* Starts to flush the links that have carried anything. One is flushed once
 * the peer's UCX has confirmed all of that, or the link has failed. */
void weft_wire_flush(weft_wire *wire);
bool weft_wire_is_flushed(weft_wire *wire, int peer);

/* Afterwards no buffer is touched. Unfinished errands may or may not have been ended. */
void weft_wire_close(weft_wire *wire);

#endif
