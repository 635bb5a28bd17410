/* Point-to-point sends and receives.
 *
 * They are independent of collectives and match in order per peer and tag; an unmatched message
 * never holds up a later one. They start in call order, each after the work on its buffers'
 * streams. `work` has the same meaning as in collectives.h.
 *
 * A send ends when its buffer may be reused, which may or may not be before it is received. If a
 * receive's count or type differs from its message's, the receive fails, drops the message and
 * leaves the buffer alone; the group stays usable. A call with a bad argument starts nothing.
 *
 * The group's timeout applies to a transfer that makes no progress. While nobody waits for the
 * transfer, each of the rank's other calls on the group restarts its timer. An unmatched receive
 * without a timeout of its own is timed only while a thread or a stream waits for it, so it may
 * stay posted for ever. If its sender leaves before anyone has waited, the receive fails without
 * breaking the group. */
#ifndef WEFT_P2P_H
#define WEFT_P2P_H

#include <weft/group.h>

/* As the peer of a receive: any rank. It is not -1, which `rank - 1` yields by accident. */
#define WEFT_ANY_RANK INT32_MIN

/* The most unfinished sends and receives on one rank of a group. */
#define WEFT_MAX_TRANSFERS 65536

typedef enum weft_p2p_kind { WEFT_SEND = 0, WEFT_RECV } weft_p2p_kind;

typedef struct weft_p2p_op {
    weft_p2p_kind kind;
    weft_buffer buffer;
    int peer; /* may be this rank */
    int tag;
} weft_p2p_op;

WEFT_API weft_status weft_send(weft_group *group, weft_buffer data, int peer, int tag,
                               weft_work **work);

/* To learn who sent to WEFT_ANY_RANK, pass `work` and ask weft_work_sender. */
WEFT_API weft_status weft_recv(weft_group *group, weft_buffer data, int peer, int tag,
                               weft_work **work);

/* Starts all of `ops` together, so their order cannot deadlock, and ends when all have. The peers
 * may use batches or single calls. The list is copied. No other buffer in it may overlap that of a
 * receive, unless a rank sends a buffer to itself. */
WEFT_API weft_status weft_batch_send_recv(weft_group *group, const weft_p2p_op *ops, size_t count,
                                          weft_work **work);

#endif
