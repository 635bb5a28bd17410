/* After a timeout across hosts: asking the other ranks for their last calls, to name the late. */
#ifndef WEFT_MONITOR_STATUS_QUERY_H
#define WEFT_MONITOR_STATUS_QUERY_H

#include "call/diagnostics.h"
#include "monitor/remote.h"

typedef struct weft_failed_wait {
    weft_text during;
    uint64_t timeout_ms;
    uint64_t sequence; /* of a collective; else 0 */
    bool awaited[WEFT_MAX_RANKS];
} weft_failed_wait;

/* As weft_diagnose_wait. It waits up to half a second for the answers. */
weft_status weft_status_query_diagnose(weft_remote_monitor *monitor, weft_rank_names names,
                                       weft_status status, const weft_failed_wait *wait);

#endif
