/* Sends and receives whose arguments have been checked, as a back end gets them. */
#ifndef WEFT_BACKEND_BATCH_H
#define WEFT_BACKEND_BATCH_H

#include "backend/call.h"
#include "base/error.h"

#include <weft/p2p.h>

#include <stdatomic.h>

/* Messages match only within a channel, so no user's receive can take an algorithm's. */
typedef enum weft_channel { WEFT_CHANNEL_USER, WEFT_CHANNEL_PRIVATE } weft_channel;

typedef struct weft_transfer {
    weft_p2p_op op; /* a receive from any rank gets its peer when it matches */

    /* The back end's; they start as zero. */
    struct weft_batch *batch;
    struct weft_transfer *next;
    uint64_t ticket;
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
    weft_error error; /* the first failure */

    /* The back end's; they start as zero. */
    struct weft_batch *next, **link;
    size_t unfinished;
    uint64_t idle_since;
    atomic_bool done;
} weft_batch;

#endif
