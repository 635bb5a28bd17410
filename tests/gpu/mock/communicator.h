/* Between NCCL's communicators and groups, and the calls in them. */
#ifndef WEFT_GPU_MOCK_COMMUNICATOR_H
#define WEFT_GPU_MOCK_COMMUNICATOR_H

#include "kernel.h"

/* Never freed, so that a use after the abort is seen. */
struct ncclComm {
    int rank, size, device;
    bool blocking;
    fabric *fabric;
    _Atomic ncclResult_t state;
    atomic_bool busy, revoked, freed;
    activity activity;
    kernel *launching;
    CUstream stream;
    ncclComm_t next;
};

/* A call adds to the kernel that the first gives, and returns what the second makes of `result`. */
kernel *begin_call(ncclComm_t comm, CUstream stream);
ncclResult_t end_call(ncclResult_t result);

/* Notes the reason for ncclGetLastError. */
ncclResult_t warn(ncclResult_t result, const char *reason);

#endif
