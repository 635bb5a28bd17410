/* Counts of this rank's calls on a group, and of their network traffic. */
#ifndef WEFT_COUNTERS_H
#define WEFT_COUNTERS_H

#include <weft/group.h>

/* Totals since the group was made, the algorithms' own calls included. Append only. */
typedef struct weft_counters {
    size_t size;          /* sizeof(weft_counters), set by the caller */
    uint64_t collectives; /* includes refused calls, and one for each attention pass */
    uint64_t exchanges;   /* sends, receives and batches of them; a batch counts once */
    /* Buffer bytes for and from other ranks, however the back end moves them. */
    uint64_t bytes_sent, bytes_received;
    /* What this rank has really sent to other hosts, headers included. */
    uint64_t network_messages, network_bytes;
} weft_counters;

/* A call is counted when it is made, and its network traffic when that is sent. */
WEFT_API weft_status weft_group_counters(const weft_group *group, weft_counters *counters);

#endif
