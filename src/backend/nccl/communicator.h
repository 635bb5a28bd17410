/* A NCCL communicator that cannot hang: it is non-blocking, and a thread guards it. */
#ifndef WEFT_BACKEND_NCCL_COMMUNICATOR_H
#define WEFT_BACKEND_NCCL_COMMUNICATOR_H

#include "backend/gpu.h"
#include "backend/nccl/library.h"
#include "base/wait.h"

#include <pthread.h>

typedef enum weft_guard_stage {
    WEFT_GUARD_WATCHING,
    WEFT_GUARD_RELEASING, /* from here on it leaves the group alone */
    WEFT_GUARD_FINISHED
} weft_guard_stage;

struct weft_communicator {
    weft_communicator_setup setup;
    pthread_mutex_t lock;     /* NCCL allows one thread at a time */
    _Atomic(ncclComm_t) comm; /* NULL once it is being aborted */
    atomic_bool leaving;
    _Atomic weft_guard_stage stage;
    atomic_int references; /* the guard's and the group's */
    weft_bell bell;
};

/* These are the back end's functions of the same names. */
weft_status weft_communicator_make_id(int device, weft_communicator_id *id);
weft_status weft_communicator_open(const weft_communicator_setup *setup, uint64_t timeout_ms,
                                   weft_communicator **made);
weft_status weft_communicator_check(weft_communicator *self);
void weft_communicator_leave(weft_communicator *self);
void weft_communicator_await_end(weft_communicator *self);
void weft_communicator_close(weft_communicator *self);

/* Makes the calls of `issue` one NCCL group, closes that whatever happens, and returns when their
 * kernels are on their stream. */
weft_status weft_communicator_launch(weft_communicator *self,
                                     weft_status (*issue)(ncclComm_t comm, const void *context),
                                     const void *context, uint64_t timeout_ms);

#endif
