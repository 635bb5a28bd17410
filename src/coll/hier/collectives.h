/* Collectives across hosts. Each takes a turn: the ranks compare headers, with which a small call's
 * data travels (records.c). A large call's data follows (bulk.c). If they disagree, further turns
 * find the values for the message (mismatch.c). */
#ifndef WEFT_COLL_HIER_COLLECTIVES_H
#define WEFT_COLL_HIER_COLLECTIVES_H

#include "coll/hier/hier_group.h"

/* For the call that the thread has entered, or for a step of it. */
weft_status weft_net_collective(weft_hier_group *hier, const weft_call *call);

/* Takes a turn as refused. Unless it `may_wait`, it says whether it could. */
bool weft_net_refuse(weft_hier_group *hier, const weft_call *call, bool may_wait);

/* The rest is between the collectives' files. */

/* Runs `step` among the ranks of this host, where the leader is rank 0. */
weft_status weft_local_step(weft_hier_group *hier, weft_call step);

/* Starts parcels of the turn: first `receives` of them to come in, then the rest to go out. */
void weft_turn_post(weft_hier_group *hier, weft_fragment *fragments, size_t receives, size_t count);

size_t weft_header_exchange_bytes(const weft_topology *topology);

/* Fails with WEFT_ERR_MISMATCH, and no message, if the ranks disagree. `*is_done`: the call's data
 * came along. */
weft_status weft_header_exchange(weft_hier_group *hier, const weft_call *call, bool *is_done);

/* Tells the other hosts, without waiting, that the turn is refused in these words. */
void weft_header_exchange_refuse(weft_hier_group *hier, const char *text, int first_step);

weft_status weft_large_run(weft_hier_group *hier, const weft_call *call);

weft_status weft_discord_explain(weft_hier_group *hier, const weft_call *call);

#endif
