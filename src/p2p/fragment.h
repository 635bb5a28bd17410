/* Parcels: runs of bytes that both ends know to expect, matched by their labels. They cross the
 * wire between hosts, and shared memory within one. Nothing here waits or locks. */
#ifndef WEFT_P2P_FRAGMENT_H
#define WEFT_P2P_FRAGMENT_H

#include "call/backend.h"
#include "monitor/remote.h"
#include "transport/transport.h"

/* The most that one parcel should hold, so that a long transfer shows progress. */
enum { WEFT_FRAGMENT_BYTES = 4 << 20 };

typedef enum weft_fragment_kind {
    /* These meet the receive with their peer, kind, `stream` and `part`. */
    WEFT_FRAGMENT_COLLECTIVE, /* of the collective that has the group's turn `stream` */
    WEFT_LABEL_PIECE,         /* of the offered message with the ticket `stream` */
    /* These are letters. They go to `on_letter`, and by the wire even within a host. */
    WEFT_LABEL_MESSAGE,
    WEFT_LABEL_OFFER,
    WEFT_LABEL_REFUSAL,
    WEFT_LABEL_CREDIT,
} weft_fragment_kind;

typedef struct weft_fragment_header {
    uint64_t token; /* the wire's */
    uint8_t kind, channel;
    int16_t sender;
    uint32_t dtype;
    int32_t tag;
    uint32_t part;
    union {
        uint64_t stream;
        uint64_t count; /* of a letter */
    };
} weft_fragment_header;

typedef enum weft_fragment_state {
    WEFT_IN_FLIGHT,
    WEFT_DELIVERED,
    WEFT_FAILED /* whoever needs it finds out why by watching its peer */
} weft_fragment_state;

typedef struct weft_fragment {
    weft_completion completion; /* the depot's */
    weft_fragment_header label;
    int peer;
    weft_call_kind call_kind;
    char *data;                                     /* a receive without any drops what comes */
    size_t bytes;                                   /* of a receive, the most; then what came */
    void (*on_end)(struct weft_fragment *fragment); /* optional; called from weft_depot_advance */
    weft_fragment_state state;
    bool is_expendable; /* a send that may fail without harm */

    /* The depot's. */
    bool went_well;
    struct weft_depot *depot;
    struct weft_fragment *next;
    void *claim;
} weft_fragment;

typedef struct weft_fragment_list {
    weft_fragment *first, *last;
} weft_fragment_list;

typedef struct weft_depot {
    int rank;
    const int *job_ranks;
    const weft_topology *topology;
    weft_remote_monitor *monitor;
    weft_transport *transport; /* NULL once shut */
    void *shm;                 /* the state of this host's group */
    /* `payload` lasts only during the call. */
    void (*on_letter)(void *context, const weft_fragment_header *label, const char *payload,
                      size_t bytes);
    /* Called from any thread when there is something to advance. */
    void (*on_work)(void *context);
    void *context;

    bool has_ended;                    /* a parcel or a letter; the caller clears it */
    uint64_t heard_at[WEFT_MAX_RANKS]; /* when something last came from each peer */
    _Atomic uint64_t messages, bytes;  /* sent to other hosts */

    uint64_t turn;                    /* parcels of earlier ones are dropped */
    weft_fragment_list outbox, ended; /* for the wire, and back from it */
    struct weft_shelf *shelves;       /* by peer */
    struct weft_copy *copies;         /* the depot's own parcels */
    size_t local_count;               /* parcels in shared memory */
    _Atomic(struct weft_local *) local_ended;
} weft_depot;

/* Opens the wire. The fields up to `context` are the caller's to set, the sentinel and the host's
 * group before the first parcel. */
weft_status weft_depot_open(weft_depot *depot, weft_transport_context *context, uint64_t token);

/* Afterwards no parcel is touched or ended. The host's group must be broken or left. */
void weft_depot_shut(weft_depot *depot);

/* These take effect in the next advance, in their order for each peer. */
void weft_depot_send(weft_depot *depot, weft_fragment *fragment);
void weft_depot_receive(weft_depot *depot, weft_fragment *fragment);
void weft_depot_send_copy(weft_depot *depot, int peer, weft_fragment_header label, const void *data,
                          size_t bytes);

/* Drops the parcels of turns before this one, now and as they come. */
void weft_depot_begin_turn(weft_depot *depot, uint64_t turn);

/* Moves what can be moved, and says whether that was anything. */
bool weft_depot_advance(weft_depot *depot);

/* Breaks the group with this thread's last error, which is this rank's own trouble. */
void weft_depot_fail(weft_depot *depot, weft_status status);

#endif
