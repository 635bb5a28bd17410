/* The two kinds of step from which collectives across hosts are made: a collective among the ranks
 * of one host, and a set of sends and receives. */
#ifndef WEFT_COLL_HIER_STEP_H
#define WEFT_COLL_HIER_STEP_H

#include "coll/hier/hier_group.h"

/* Runs `step` among the ranks of this host, whose leader is their rank 0. */
weft_status weft_local_step(weft_hier_group *hier, weft_call step);

/* Fragments to and from other hosts, and optionally a batch with ranks of this host. All ranks post
 * their steps in the same order, which is how local transfers match. */
typedef struct weft_step {
    uint32_t part; /* tells the step's fragments from those of the call's other steps */
    weft_fragment *fragments;
    size_t count;
    weft_batch *local;
} weft_step;

/* Empties a step for reuse. */
void weft_step_reset(weft_step *step, uint32_t part);

/* The step must have room. No transfer is added for 0 bytes. */
void weft_step_add(const weft_hier_group *hier, weft_step *step, weft_p2p_kind direction, int peer,
                   const void *data, size_t bytes);

void weft_step_post(weft_hier_group *hier, const weft_step *step);

/* After a failure, weft_hier_release_buffers must come before the step's memory is freed. */
weft_status weft_step_wait(weft_hier_group *hier, const weft_step *step);

/* Returns `status`. If the group is broken, no step touches its buffers afterwards. */
weft_status weft_hier_release_buffers(weft_hier_group *hier, weft_status status);

#endif
