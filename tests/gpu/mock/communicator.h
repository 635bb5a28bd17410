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

/* A call adds its transfers to the kernel from begin_call, and returns the result of end_call. */
kernel *begin_call(ncclComm_t comm, CUstream stream);
ncclResult_t end_call(ncclResult_t result);

/* Keeps the reason for ncclGetLastError. */
ncclResult_t warn(ncclResult_t result, const char *reason);

#endif
