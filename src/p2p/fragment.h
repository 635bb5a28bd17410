/* Fragments: the single transfers to and from ranks on other hosts. Both ends know a fragment's id
 * in advance, so it is looked up exactly and never matched by tag. Nothing here waits, and
 * everything needs the lock of weft_p2p. */
#ifndef WEFT_P2P_FRAGMENT_H
#define WEFT_P2P_FRAGMENT_H

#include "p2p/match.h"
#include "transport/transport.h"

/* The largest fragment. A long transfer takes many, and so shows progress and does not time out. */
enum { WEFT_FRAGMENT_BYTES = WEFT_TRANSPORT_MESSAGE_BYTES };

/* A rank's last messages travel apart from the event of its exit, and may be slower. So the rank
 * counts as lost only this long after the event, or after its last message if that is later. */
enum { WEFT_GRACE_MS = 300 };

/* A CTS, DATA or COLLECTIVE fragment goes to the receive with the same peer, kind, `id` and `part`.
 * The other kinds go to `on_envelope`. */
typedef struct weft_fragment_header {
    uint64_t token;        /* the transport's */
    uint8_t kind, channel; /* a weft_message_kind and a weft_channel */
    int16_t sender;
    uint32_t dtype;
    int32_t tag;
    uint32_t part;
    union {
        uint64_t id;    /* a rendezvous' id, or the number of a collective's header exchange */
        uint64_t count; /* an envelope's elements, or credits */
    };
} weft_fragment_header;

/* A wait for a failed fragment goes on until it has detected why the peer is unreachable. */
typedef enum weft_fragment_state {
    WEFT_IN_FLIGHT,
    WEFT_DELIVERED,
    WEFT_FAILED
} weft_fragment_state;

typedef struct weft_fragment {
    weft_completion completion; /* private */
    weft_fragment_header header;
    weft_p2p_kind direction;
    int peer;
    char *data;   /* a receive without it discards */
    size_t bytes; /* of a receive: the limit, and then the size */
    void (*on_done)(struct weft_fragment *fragment); /* optional; called during progress */
    void *context;
    weft_fragment_state state;
    bool may_fail;       /* a send whose failure harms nobody */
    bool is_synchronous; /* a send that waits for its receive even if it could be eager */

    /* Private. */
    bool succeeded;
    struct weft_fragments *owner;
    weft_link link;
    void *rndv_desc;
} weft_fragment;

typedef struct weft_fragments {
    weft_monitor *monitor;
    /* `payload` lasts only during the call. */
    void (*on_envelope)(struct weft_fragments *self, const weft_fragment_header *header,
                        const char *payload, size_t bytes);
    weft_transport *transport;        /* NULL once closed */
    size_t eager_bytes;               /* the transport's; constant, so it needs no lock */
    bool has_completed;               /* a fragment or an envelope; the caller clears it */
    bool is_flushing;                 /* likewise cleared by the caller */
    _Atomic uint64_t messages, bytes; /* sent so far */

    uint64_t collective_id; /* fragments of earlier collectives are discarded */
    weft_list send_queue, completed;
    weft_list copies;
    struct weft_peer_queues *peers;
} weft_fragments;

/* The caller has set `monitor` and `on_envelope`. */
weft_status weft_fragments_open(weft_fragments *self, weft_transport_context *context,
                                uint64_t token);

/* Afterwards no fragment is touched or completed. A repeat does nothing. */
void weft_fragments_close(weft_fragments *self);

/* These take effect in the next progress, in their order for each peer. */
void weft_fragments_post(weft_fragments *self, weft_fragment *fragment);
void weft_fragments_send_copy(weft_fragments *self, int peer, weft_fragment_header header,
                              const void *data, size_t bytes);

/* Raises `collective_id`. */
void weft_fragments_next_collective(weft_fragments *self);

/* Returns whether anything moved. Only if it `polls` does it ask the transport for events. */
bool weft_fragments_progress(weft_fragments *self, bool polls);

/* Whether nothing more can come from `rank`. If so, it adds the reason to `exit_reason`. */
bool weft_fragments_is_lost(weft_fragments *self, int rank, weft_text *exit_reason);

/* Whether `rank` makes no more calls, and all that it has sent is here. */
bool weft_fragments_is_closing(const weft_fragments *self, int rank);

/* Starts a flush, unless `is_flushing`. Returns a live peer that has not confirmed it, or -1. */
int weft_fragments_find_unflushed(weft_fragments *self);

#endif
