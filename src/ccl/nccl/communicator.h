/* An NCCL communicator. It is non-blocking, and a thread of its own makes the calls that may block
 * even so: the first and the last. */
#ifndef WEFT_CCL_NCCL_COMMUNICATOR_H
#define WEFT_CCL_NCCL_COMMUNICATOR_H

#include "base/wait.h"
#include "ccl/ccl.h"
#include "ccl/nccl/library.h"

#include <pthread.h>

struct weft_communicator {
    weft_communicator_setup setup;
    pthread_mutex_t lock; /* NCCL allows one thread at a time */
    ncclComm_t comm;      /* NULL once it is being aborted */

    /* `is_open` publishes `comm` and these two. */
    weft_error open_failure;
    bool is_blocking; /* NCCL_COMM_BLOCKING overrides what weft asks for */
    atomic_bool is_open;

    _Atomic uint64_t lost_peer_at; /* when NCCL first reported a remote error */

    bool flushes; /* published by `is_leaving` */
    atomic_bool is_leaving, has_ended;
    atomic_int references; /* its thread's and the group's */
    weft_eventcount eventcount;
};

/* These are the back end's functions of the same names. */
weft_status weft_communicator_make_id(int device, weft_communicator_id *id);
weft_status weft_communicator_open(const weft_communicator_setup *setup, weft_communicator **made);
weft_status weft_communicator_query(weft_communicator *self, bool *is_ready);
weft_status weft_communicator_await(weft_communicator *self, uint64_t timeout_ms);
bool weft_communicator_launches_overlap(const weft_communicator *self);
void weft_communicator_leave(weft_communicator *self, bool flushes);
bool weft_communicator_is_ending(const weft_communicator *self);
void weft_communicator_close(weft_communicator *self);

/* Makes the calls of `issue` one NCCL group, and closes that whatever happens. The stream has their
 * kernels once the communicator is ready again, which is usually so on return. */
weft_status weft_communicator_launch(weft_communicator *self,
                                     weft_status (*issue)(ncclComm_t comm, const void *context),
                                     const void *context);

#endif
