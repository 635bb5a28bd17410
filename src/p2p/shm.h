/* The eager and rendezvous protocols between the ranks of one host, over their FIFOs. Nothing here
 * waits, and everything needs the lock of weft_p2p. */
#ifndef WEFT_P2P_SHM_H
#define WEFT_P2P_SHM_H

#include "p2p/match.h"
#include "transport/shm/copier.h"

typedef struct weft_shm_p2p {
    weft_matcher *matcher;
    weft_local_monitor *monitor;
    weft_copier copier;
    weft_tuning tuning;
    size_t credits;                  /* for each peer */
    struct weft_shm_peer *peers;     /* by local rank; each is set up on first use */
    uint64_t *used;                  /* the set of those */
    const _Atomic uint64_t *senders; /* the set of peers that have written to this rank */
    bool is_stalled;                 /* during a pass: a full FIFO needs another look soon */
} weft_shm_p2p;

weft_status weft_shm_p2p_open(weft_shm_p2p *self, weft_matcher *matcher);
void weft_shm_p2p_close(weft_shm_p2p *self);

void weft_shm_p2p_send(weft_shm_p2p *self, weft_transfer *send);

/* Starts a receive that has matched this message. */
void weft_shm_p2p_receive(weft_shm_p2p *self, weft_transfer *receive, const weft_envelope *envelope,
                          const char *payload);

/* Returns whether anything moved. */
bool weft_shm_p2p_progress(weft_shm_p2p *self);

/* Whether every send has put its envelope in a FIFO. */
bool weft_shm_p2p_has_sent_all_envelopes(const weft_shm_p2p *self);

#endif
