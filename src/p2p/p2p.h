/* The entry points of the progress engine, for the back ends. They take its lock. */
#ifndef WEFT_P2P_P2P_H
#define WEFT_P2P_P2P_H

#include "p2p/wait.h"

/* The stages of opening, in their order. One host skips the second. The engine can be stopped and
 * closed after any stage. */
void weft_p2p_init(weft_p2p *self, weft_monitor *monitor);
weft_status weft_p2p_open_net(weft_p2p *self, weft_transport_context *context, uint64_t token);
weft_status weft_p2p_open_shm(weft_p2p *self); /* once the local monitor is open */
void weft_p2p_tune(weft_p2p *self, const weft_kernels *kernels, const weft_tuning *tuning);

/* After weft_p2p_stop. */
void weft_p2p_close(weft_p2p *self);

/* As in weft_backend. */
void weft_p2p_post(weft_p2p *self, weft_batch *batch);
weft_status weft_p2p_exchange(weft_p2p *self, weft_batch *batch);
void weft_p2p_poll(weft_p2p *self);
weft_status weft_p2p_finalize(weft_p2p *self, uint64_t deadline, uint64_t timeout_ms);

#endif
