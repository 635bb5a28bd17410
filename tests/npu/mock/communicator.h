/* HCCL's communicators, and the host's part of a call. */
#ifndef WEFT_NPU_MOCK_COMMUNICATOR_H
#define WEFT_NPU_MOCK_COMMUNICATOR_H

#include "gpu/mock/common/ring.h"
#include "stream.h"

typedef enum call_kind {
    BROADCAST,
    REDUCE,
    ALL_REDUCE,
    REDUCE_SCATTER,
    REDUCE_SCATTER_V,
    ALL_GATHER,
    ALL_GATHER_V,
    SCATTER,
    ALL_TO_ALL,
    ALL_TO_ALL_V,
    ALL_TO_ALL_VC,
    SEND,
    RECEIVE,
    BATCH,
    CALL_KINDS
} call_kind;

/* Calls meet only those of their own channel. */
typedef enum channel { COLLECTIVES, PLAIN_TRANSFERS, BATCHES, CHANNELS } channel;

/* What two ranks compare when they connect. */
typedef struct signature {
    uint64_t count, type, op, root;
} signature;

/* What the ranks of a communicator share. */
typedef struct fabric {
    HcclRootInfo root_info;
    struct member {
        atomic_bool is_taken, has_arrived;
        int size, host, device;
    } members[DEVICES];
    struct greeting {
        atomic_bool is_made;
        signature signature;
    } greetings[CALL_KINDS][DEVICES][DEVICES]; /* from, to */
    byte_ring rings[CHANNELS][DEVICES][DEVICES];
} fabric;

/* An HcclComm. It is never freed, so that a use after its destruction is seen. */
typedef struct communicator {
    int rank, size;
    npu *device;
    int64_t buffer_bytes;
    fabric *fabric;
    enum { IDLE, IN_A_CALL, CONNECTING, DESTROYED } state;
    bool has_eager_calls, has_captured_calls, is_running;
    atomic_bool is_stalled; /* its kernels hang, after it was destroyed or one of them dropped */
    struct communicator *next;
} communicator;

/* Bracket a call. If the first fails, the second is not called. */
HcclResult begin_call(HcclComm comm);
void end_call(communicator *self);

/* Blocks until each rank in the mask `peers` has made a call that meets this one. Only the first
 * such call waits, and is compared. */
HcclResult connect_call(communicator *self, call_kind kind, unsigned peers, signature mine);

#endif
