/* The periodic check of unfinished batches for lost peers and timeouts. These need the lock. */
#ifndef WEFT_P2P_WATCH_H
#define WEFT_P2P_WATCH_H

#include "p2p/progress.h"

/* Breaks the group if a batch is late or cannot complete. The next progress then fails them all. */
void weft_p2p_watch(weft_p2p *self);

/* Breaks the group because a wait for `batch` failed with `status`. See weft_monitor_give_up. */
weft_status weft_p2p_give_up(weft_p2p *self, const weft_batch *batch, weft_status status);

/* Whether an asynchronous batch has an unfinished send, or a receive that has matched. */
bool weft_p2p_has_data_in_flight(const weft_p2p *self);

#endif
