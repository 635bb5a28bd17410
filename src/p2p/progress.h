/* The progress engine: one rank's sends and receives in one group, over shared memory and the
 * network. Each peer has one transport at every size.
 *
 * One lock guards the matcher and both protocols. A blocking caller makes progress itself (wait.h),
 * and two threads do so for asynchronous batches. The functions here need the lock. */
#ifndef WEFT_P2P_PROGRESS_H
#define WEFT_P2P_PROGRESS_H

#include "p2p/net.h"
#include "p2p/shm.h"

typedef struct weft_p2p {
    weft_monitor *monitor;
    pthread_mutex_t lock;
    weft_rank_state *own; /* this rank's, in shared memory */
    weft_matcher matcher;
    weft_shm_p2p shm;
    weft_net_p2p net;       /* zero on one host */
    atomic_bool is_stopped; /* all batches have failed, and no buffer is touched any more */

    /* For wait.c. */
    bool has_shm_thread, has_net_thread;
    pthread_t shm_thread, net_thread;
    bool is_oversubscribed;
    int wake_fd;                   /* the net thread's eventfd, or -1 */
    _Atomic uint64_t caller_polls; /* of the transport */
    atomic_bool is_backing_off;
} weft_p2p;

/* Fails if the group is broken, or this rank is leaving it. It needs no lock. */
weft_status weft_p2p_check(const weft_p2p *self);

/* Starts the transfers of a classified batch. A progress must follow. */
void weft_p2p_start(weft_p2p *self, weft_batch *batch);

/* One pass, which returns whether anything moved. Polling the network costs a system call, so it is
 * optional. If the check fails, the pass stops the engine. */
bool weft_p2p_progress(weft_p2p *self, bool polls_net);

/* Whether nothing more can come from `rank`. If so, it adds the reason to `exit_reason`. What the
 * rank sent last may still need a progress. */
bool weft_p2p_is_lost(weft_p2p *self, int rank, weft_text *exit_reason);

/* Whether `rank` is finalizing its group, and has delivered all its envelopes. */
bool weft_p2p_is_closing(const weft_p2p *self, int rank);

/* The periodic check. It breaks the group if a batch is late or cannot complete. The next progress
 * then fails them all. */
void weft_p2p_watch(weft_p2p *self);

/* Breaks the group because a wait for `batch` failed with `status`. See weft_monitor_give_up. */
weft_status weft_p2p_give_up(weft_p2p *self, const weft_batch *batch, weft_status status);

/* Whether an asynchronous batch has an unfinished send, or a receive that has matched. */
bool weft_p2p_has_data_in_flight(const weft_p2p *self);

#endif
