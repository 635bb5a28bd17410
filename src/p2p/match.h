/* Matching: a rank's unfinished batches, its posted receives and its unexpected messages. One
 * matcher serves shared memory and the network. Everything here needs the lock of weft_p2p.
 *
 * A small message is eager: it travels at once, and waits on the receiver's heap if it is
 * unexpected. A large one takes the rendezvous protocol: an RTS travels, and the data follows when
 * a receive has matched. So a rank can always take what arrives, and an unmatched message blocks no
 * other. A sender without credits uses rendezvous for small messages too, which bounds the heap. */
#ifndef WEFT_P2P_MATCH_H
#define WEFT_P2P_MATCH_H

#include "base/inlining.h"
#include "monitor/monitor.h"

enum {
    /* The credits for each peer in a group across hosts. A message uses its size plus 64 bytes. */
    WEFT_CREDIT_BYTES = 4 << 20,
    WEFT_ENVELOPE_CREDIT = 64,
};

typedef enum weft_message_kind {
    /* These three are envelopes, and match a receive. */
    WEFT_MESSAGE_EAGER,
    WEFT_MESSAGE_REFUSAL,   /* the payload says why the sender has no message */
    WEFT_MESSAGE_RTS,       /* in shared memory, the payload may be the data's address */
    WEFT_MESSAGE_DATA,      /* of a rendezvous */
    WEFT_MESSAGE_CTS,       /* the answer to an RTS */
    WEFT_MESSAGE_FIN,       /* the receiver has the data, or rejects it */
    WEFT_MESSAGE_CREDIT,    /* network only */
    WEFT_MESSAGE_COLLECTIVE /* network only: a fragment of a collective */
} weft_message_kind;

typedef struct weft_envelope {
    weft_message_kind kind;
    weft_channel channel;
    int sender, tag;
    weft_dtype dtype;
    uint64_t count, rndv_id;
    size_t bytes; /* of the payload */
} weft_envelope;

typedef struct weft_unexpected {
    weft_link link;
    weft_envelope envelope;
    char payload[];
} weft_unexpected;

typedef struct weft_matcher {
    weft_monitor *monitor;
    weft_eventcount *eventcount; /* on which this rank's waiters sleep */
    /* Unfinished, newest first. The collectives' are apart, since they do their own watching. */
    weft_list batches, collective_batches;
    size_t transfers; /* in `batches` */
    /* Of `batches`, how many need each progress thread. Readable without the lock. */
    _Atomic size_t asynchronous_local, asynchronous_remote;
    weft_list posted, unexpected;
} weft_matcher;

/* Waiters count themselves as sleepers and then poll under the lock, so this needs no fence. */
static inline void weft_match_wake_waiters(const weft_matcher *self)
{
    if (atomic_load_explicit(&self->eventcount->sleepers, memory_order_relaxed) > 0)
        weft_eventcount_notify(self->eventcount);
}

static inline bool weft_matches(const weft_transfer *receive, const weft_envelope *envelope)
{
    return (receive->op.peer == WEFT_ANY_RANK || receive->op.peer == envelope->sender) &&
           receive->op.tag == envelope->tag && receive->batch->channel == envelope->channel;
}

/* Removes and returns the oldest posted receive that matches, or NULL. */
static inline weft_transfer *weft_match_posted(weft_matcher *self, const weft_envelope *envelope)
{
    WEFT_FOR_EACH (weft_transfer, receive, &self->posted) {
        if (weft_matches(receive, envelope)) {
            weft_list_remove(&self->posted, &receive->link);
            return receive;
        }
    }
    return NULL;
}

/* Removes and returns the oldest unexpected message that matches. Without one it posts `receive`.
 */
static inline weft_unexpected *weft_match_or_post(weft_matcher *self, weft_transfer *receive)
{
    WEFT_FOR_EACH (weft_unexpected, message, &self->unexpected) {
        if (weft_matches(receive, &message->envelope)) {
            weft_list_remove(&self->unexpected, &message->link);
            return message;
        }
    }
    weft_list_append(&self->posted, &receive->link);
    return NULL;
}

/* Makes a message, in no list and with room for its payload. On failure it breaks the group. */
weft_unexpected *weft_match_create_unexpected(weft_matcher *self, const weft_envelope *envelope);

/* Gives a matched receive its sender, and returns whether it takes the data. A wrong count or type,
 * or a refusal in `payload`, fails the batch. */
bool weft_match_accept(const weft_matcher *self, weft_transfer *receive,
                       const weft_envelope *envelope, const char *payload);

/* Completes a receive with an eager message or a refusal. */
void weft_match_deliver(weft_matcher *self, weft_transfer *receive, const weft_envelope *envelope,
                        const char *payload);

/* Points the transfers to their batch, and sets its `has_` fields. */
void weft_match_classify(const weft_matcher *self, weft_batch *batch);

/* Adds a classified batch. It counts one extra transfer as unfinished, which keeps it alive while
 * its transfers are started. weft_match_release drops that count. */
void weft_match_add(weft_matcher *self, weft_batch *batch);
void weft_match_release(weft_matcher *self, weft_batch *batch);

static inline void weft_match_finish(weft_matcher *self, weft_transfer *transfer)
{
    transfer->finished = true;
    transfer->batch->idle_since = 0;
    weft_match_release(self, transfer->batch);
}

/* These three fail a posted receive, all batches, and a batch that was never added, with this
 * thread's last error. After the second, no list of transfers may be used. */
void weft_match_cancel(weft_matcher *self, weft_transfer *receive, weft_status status);
void weft_match_fail_all(weft_matcher *self, weft_status status);
void weft_batch_reject(weft_batch *batch, weft_status status);

#endif
