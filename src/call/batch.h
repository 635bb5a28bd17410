/* Sends and receives whose arguments have been checked, as a back end gets them. */
#ifndef WEFT_CALL_BATCH_H
#define WEFT_CALL_BATCH_H

#include "base/dtype.h"
#include "base/error.h"
#include "call/wait_graph.h"

#include <weft/p2p.h>

#include <stdatomic.h>

/* Messages match only within a channel, so no user's receive can take an algorithm's. */
typedef enum weft_channel { WEFT_CHANNEL_USER, WEFT_CHANNEL_PRIVATE } weft_channel;

typedef struct weft_transfer {
    weft_p2p_op op; /* a receive from any rank gets its peer when it matches */

    /* The back end's; they start as zero. */
    struct weft_batch *batch;
    struct weft_transfer *next;
    uint64_t rndv_id;
    size_t moved; /* bytes */
    bool declined, finished;
} weft_transfer;

typedef struct weft_batch {
    weft_call_kind kind;
    weft_channel channel;
    weft_transfer *transfers;
    size_t count;
    uint64_t timeout_ms;
    /* Why the buffers cannot be used, if so. Sends then carry this text, and receives drop. */
    const char *refusal;
    /* Called once, from any thread; it may free the batch. NULL for a blocking one. */
    void (*on_done)(struct weft_batch *batch);
    /* For an asynchronous one: until this is true, the rank's other calls restart its clock. */
    const atomic_bool *awaited;
    /* Optional, as in weft_work: receives without a message are then timed only during a wait. */
    const _Atomic uint64_t *waiting_since;
    weft_error error; /* the first failure */

    /* The back end's; they start as zero. */
    struct weft_batch *next, **link;
    size_t unfinished;
    uint64_t idle_since;
    weft_node *node; /* once its wait has been published there */
    atomic_bool done;
} weft_batch;

/* The rest serves the back ends, which hold their own lock. */

static inline size_t weft_transfer_bytes(const weft_transfer *transfer)
{
    return weft_buffer_bytes(transfer->op.buffer);
}

static inline bool weft_receive_matches(const weft_transfer *receive, int sender,
                                        weft_channel channel, int tag)
{
    return (receive->op.peer == sender || receive->op.peer == WEFT_ANY_RANK) &&
           receive->op.tag == tag && receive->batch->channel == channel;
}

/* Whether a message is what its receive expects. If not, the receive's batch fails. */
bool weft_receive_fits(weft_transfer *receive, uint64_t count, weft_dtype dtype,
                       const int *job_ranks);

/* Fails if the batch would take the rank's `unfinished` transfers past the limit. */
weft_status weft_batch_check_room(const weft_batch *batch, size_t unfinished);

/* Puts the batch first in `list`. It counts one transfer more than it has as unfinished, which
 * keeps it alive until all of it is posted. */
void weft_batch_enlist(weft_batch *batch, weft_batch **list);

/* Keeps this thread's last error, unless the batch has one. */
void weft_batch_fail(weft_batch *batch, weft_status status);

/* Ends a batch that is in no list. */
void weft_batch_end(weft_batch *batch);

const weft_transfer *weft_batch_first_unfinished(const weft_batch *batch);

/* Whether the batch, which is rank `self`'s, still waits for `rank`. */
bool weft_batch_awaits(const weft_batch *batch, int rank, int self);

typedef struct weft_losses {
    int rank, size; /* of the rank that asks */
    bool (*is_lost)(void *context, int rank);
    /* Whether it is finalizing its group, and all that it has sent or offered is here. */
    bool (*is_closing)(void *context, int rank);
    void *context;
} weft_losses;

/* A transfer in `list` that no remaining rank can finish, and the rank to name for that; or NULL.
 */
const weft_transfer *weft_batches_find_unreachable(const weft_batch *list,
                                                   const weft_losses *losses, int *lost);

/* A user's receive in `list` for which no message will come, and that fails alone: its sender may
 * still have messages to deliver, or nobody has waited for it. Otherwise as above. */
weft_transfer *weft_batches_find_orphan(const weft_batch *list, const weft_losses *losses,
                                        int *lost);

/* Whether an asynchronous batch in `list` has a send, or a receive that has met its message. */
bool weft_batches_have_data(const weft_batch *list);

/* Runs the clocks of the batches in `list`, and returns one that has timed out, or NULL.
 * `has_called`: the rank has made a call since the last time. */
weft_batch *weft_batches_find_late(weft_batch *list, bool has_called);

/* Publishes the wait for the oldest batch in `list` that somebody waits for. A receive that was
 * only posted may stand for ever, and holds nobody up. */
void weft_batches_publish_wait(weft_batch *list, weft_node *node);

#endif
