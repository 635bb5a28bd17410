/* One rank's communicator, for any library. A thread of its own makes the first and the last call,
 * which may block, and may outlive the group. A lock keeps all but one thread out of the library.
 *
 * A communicator is ready once it has connected, and again once the stream has its last launch.
 * Only a ready communicator takes a launch. */
#ifndef WEFT_CCL_COMMUNICATOR_H
#define WEFT_CCL_COMMUNICATOR_H

#include "call/backend.h"
#include "ccl/ccl.h"

typedef struct weft_communicator weft_communicator;

typedef struct weft_communicator_setup {
    const weft_ccl_ops *ccl;
    weft_ccl_comm comm; /* up to its handle */
    /* The group's back end, which a failing communicator breaks, and this rank in the group. */
    const weft_backend *host;
    void *host_state;
    int host_rank;
} weft_communicator_setup;

/* Copies `id`, and starts to connect. */
weft_status weft_communicator_open(const weft_communicator_setup *setup, const void *id,
                                   weft_communicator **made);

/* Both fail if the communicator or the group has failed. Only the second waits. */
weft_status weft_communicator_query(weft_communicator *self, bool *is_ready);
weft_status weft_communicator_await(weft_communicator *self, uint64_t timeout_ms);

/* Returns when the communicator is ready again. */
weft_status weft_communicator_launch(weft_communicator *self, const weft_call *call,
                                     weft_device_stream stream, uint64_t timeout_ms);

/* The table's launch_batch. On return the communicator is usually, but not always, ready again. */
weft_status weft_communicator_start_batch(weft_communicator *self, const weft_ccl_batch *batch);
bool weft_communicator_launches_overlap(const weft_communicator *self);

/* Starts the abort, after sending the last data if it `flushes`. A repeat does nothing. */
void weft_communicator_leave(weft_communicator *self, bool flushes);
bool weft_communicator_is_ending(const weft_communicator *self);
void weft_communicator_close(weft_communicator *self);

/* Words the timeout of a wait for a communicator, and returns `status`. */
weft_status weft_communicator_describe_wait(const weft_ccl_ops *ccl, weft_status status);

#endif
