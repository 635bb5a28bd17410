/* A rank's unfinished sends and receives, and the protocol that advances them. Nothing here
 * waits or locks: courier.c does both. */
#ifndef WEFT_P2P_SHM_H
#define WEFT_P2P_SHM_H

#include "monitor/local.h"
#include "transport/shm/fifo.h"

typedef struct weft_transfer_list {
    weft_transfer *first, *last;
} weft_transfer_list;

/* The traffic with one peer. An unfinished transfer is in one of these lists, or in `posted`. */
typedef struct weft_shm_peer {
    weft_fifo_pair pair;
    weft_transfer_list unsent;         /* sends to announce, and receives that owe an answer */
    weft_transfer_list offered;        /* sends that wait for an answer */
    weft_transfer_list streaming;      /* sends that were accepted */
    weft_transfer_list filling;        /* receives that have accepted */
    uint64_t tickets;                  /* offers made */
    uint64_t eager_bytes, eager_limit; /* sent, and allowed */
    uint64_t matched_bytes;            /* received */
    uint64_t seen_alive;
} weft_shm_peer;

typedef struct weft_mailbox {
    weft_local_monitor *monitor;
    weft_copier copier;
    weft_batch *batches;                           /* unfinished, newest first */
    size_t transfers;                              /* of those */
    weft_transfer_list posted;                     /* receives without a message */
    struct weft_early_message *early, **early_end; /* messages without a receive */
    uint64_t used[WEFT_RANK_WORDS];                /* the peers that this rank has written to */
    weft_shm_peer *links;
} weft_mailbox;

weft_status weft_mailbox_open(weft_mailbox *box, weft_local_monitor *monitor);
void weft_mailbox_close(weft_mailbox *box);

void weft_mailbox_post(weft_mailbox *box, weft_batch *batch);

/* Moves what can be moved, and says whether that was anything. */
bool weft_mailbox_advance(weft_mailbox *box);

/* Ends a receive that has no message with this thread's last error. */
void weft_mailbox_cancel(weft_mailbox *box, weft_transfer *receive, weft_status status);

/* Whether every send has put its message or its offer in a queue. */
bool weft_mailbox_has_announced_all(const weft_mailbox *box);

/* Finds an offer that has no receive. */
bool weft_mailbox_find_offer(const weft_mailbox *box, int *sender, int *tag);

/* Ends every unfinished batch with this thread's last error. */
void weft_mailbox_fail_all(weft_mailbox *box, weft_status status);

#endif
