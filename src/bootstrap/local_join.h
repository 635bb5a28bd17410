/* Start-up. The first rank to arrive listens at the group's address and makes the shared
 * memory. Each later one greets that host, and gets the memory or the reason why not. So every rank
 * that has arrived is watched, whichever is late, and two claims to one rank meet. */
#ifndef WEFT_BOOTSTRAP_LOCAL_JOIN_H
#define WEFT_BOOTSTRAP_LOCAL_JOIN_H

#include "bootstrap/join_request.h"
#include "monitor/local.h"

/* Returns when all ranks have entered `monitor`. On failure the caller still departs from it. */
weft_status weft_meet(const weft_group_config *config, weft_local_monitor *monitor);

/* The rest is between meeting.c and host.c. The answer to a greeting is a weft_error. A guest that
 * then cannot attach greets again, with its failure. */

/* Hosts the meeting, unless another rank has just begun to: then `*hosted` stays false. */
weft_status weft_host_meeting(const weft_group_config *config, weft_local_monitor *monitor,
                              bool *hosted);

/* Makes the group's memory, with a new secret in it. */
weft_status weft_meeting_create_segment(const weft_group_config *config, weft_segment **segment);

/* Breaks the group if a rank that has arrived is gone. */
weft_status weft_meeting_watch(weft_local_monitor *monitor);

/* Breaks the group because the wait for the others failed with `status`. */
weft_status weft_meeting_give_up(const weft_group_config *config, weft_local_monitor *monitor,
                                 weft_status status);

#endif
