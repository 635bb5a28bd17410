/* What a rank has asked of a group, and what that has cost the network. */
#ifndef WEFT_COUNTERS_H
#define WEFT_COUNTERS_H

#include <weft/group.h>

/* Totals since the group was made, the algorithms' own calls included. Append only. */
typedef struct weft_counters {
    size_t size;          /* sizeof(weft_counters), set by the caller */
    uint64_t collectives; /* refused ones too, and the one that opens an attention pass */
    uint64_t exchanges;   /* sends, receives and batches of them; a batch counts once */
    /* Of the buffers, for and from other ranks, whichever way the back end then moves them. */
    uint64_t bytes_sent, bytes_received;
    /* What this rank has really sent to other hosts, headers included. */
    uint64_t network_messages, network_bytes;
} weft_counters;

/* A call counts from the moment it is made; its network traffic, as that leaves. */
WEFT_API weft_status weft_group_counters(const weft_group *group, weft_counters *counters);

#endif
