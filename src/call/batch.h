/* Sends and receives whose arguments have been checked, as a back end gets them. */
#ifndef WEFT_CALL_BATCH_H
#define WEFT_CALL_BATCH_H

#include "base/dtype.h"
#include "base/list.h"
#include "base/rank_set.h"
#include "call/wait_graph.h"

#include <weft/p2p.h>

/* Messages match only within a channel, so a user's receive cannot take an algorithm's message. */
typedef enum weft_channel {
    WEFT_CHANNEL_USER,
    WEFT_CHANNEL_PRIVATE,
    WEFT_CHANNEL_COLLECTIVE /* the data of a collective across hosts, between local ranks */
} weft_channel;

typedef struct weft_transfer {
    weft_p2p_op op; /* a receive from any rank gets its peer when it matches */

    /* The back end's fields, which start as zero. */
    struct weft_batch *batch;
    weft_link link;
    uint64_t rndv_id;
    uint64_t source; /* of a receive: where it may read in the sender's process, or 0 */
    size_t moved;    /* bytes */
    bool is_matched, is_rejected, finished;
} weft_transfer;

typedef struct weft_batch {
    weft_call_kind kind;
    weft_channel channel;
    weft_transfer *transfers;
    size_t count;
    uint64_t timeout_ms;
    /* Optional: why the buffers cannot be used. Sends then carry this text, and receives discard.
     */
    const char *refusal;
    /* Optional: called once, by the posting thread, under the back end's lock. */
    void (*on_post)(struct weft_batch *batch);
    /* Called once, from any thread, and may free the batch. NULL for a blocking batch. */
    void (*on_done)(struct weft_batch *batch);
    /* For an asynchronous batch: until this is true, the rank's other calls restart its timeout. */
    const atomic_bool *awaited;
    /* Optional, as in weft_work: unmatched receives are then timed only during a wait. */
    const _Atomic uint64_t *waiting_since;
    weft_error error; /* the first failure */

    /* The back end's fields, which start as zero. */
    weft_link link;
    size_t unfinished;
    uint64_t idle_since;
    weft_node *node;            /* once its wait has been published there */
    bool has_local, has_remote; /* peers on this host, and on others */
    bool has_receive;
    atomic_bool done;
} weft_batch;

static inline size_t weft_transfer_bytes(const weft_transfer *transfer)
{
    return weft_buffer_bytes(transfer->op.buffer);
}

/* Adds the ranks that the batch still waits for. It is rank `self`'s, in a group of `size`. */
static inline void weft_batch_find_awaited(const weft_batch *batch, int self, int size,
                                           weft_rank_set *awaited)
{
    bool awaits_any = false;

    for (const weft_transfer *each = batch->transfers; each < batch->transfers + batch->count;
         each++) {
        if (!each->finished && each->op.peer != WEFT_ANY_RANK)
            weft_ranks_add(awaited->words, each->op.peer);
        awaits_any |= !each->finished && each->op.peer == WEFT_ANY_RANK;
    }
    for (int rank = 0; awaits_any && rank < size; rank++)
        if (rank != self)
            weft_ranks_add(awaited->words, rank);
}

#endif
