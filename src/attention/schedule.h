/* Which team needs which keys, for one window and team size. Each rank computes this alone. */
#ifndef WEFT_ATTENTION_SCHEDULE_H
#define WEFT_ATTENTION_SCHEDULE_H

#include "attention/layout.h"
#include "attention/local.h"

typedef struct weft_schedule {
    weft_mask mask;         /* the plan's, with the window */
    weft_key_range *ranges; /* of each run of the layout; NULL: the schedule is unused */

    size_t team_size;     /* 0: the fields below are not yet computed */
    weft_queries queries; /* the team's */
    /* Step i receives keys from the team i back, and sends to the team i ahead. Step 0 is local. */
    weft_selection *recv_keys, *send_keys;
    weft_arena arena;
} weft_schedule;

/* Both replace what the schedule held. Setting the same team size again costs nothing. */
weft_status weft_schedule_set_mask(weft_schedule *schedule, const weft_shards *shards,
                                   const weft_mask *mask);
weft_status weft_schedule_set_team(weft_schedule *schedule, const weft_shards *shards, size_t rank,
                                   size_t team_size);

void weft_schedule_close(weft_schedule *schedule);

#endif
