/* What one rank reports of one group, for `weft status`. A collective stores one word here. The
 * rest is written when the group opens, or by waits that have lasted 50 ms. Any thread may write.
 */
#ifndef WEFT_CALL_REPORT_H
#define WEFT_CALL_REPORT_H

#include "base/rank_set.h"
#include "call/report_file.h"
#include "call/wait_chain.h"

/* A group has one wait of each kind at a time. Start-up counts as a collective. */
typedef enum weft_wait_kind {
    WEFT_IN_COLLECTIVE,
    WEFT_IN_TRANSFER,
    WEFT_WAIT_KINDS,
    /* These wait for an accelerator's kernels, and not for any rank. */
    WEFT_IN_DEVICE_COLLECTIVE = WEFT_WAIT_KINDS,
    WEFT_IN_DEVICE_TRANSFER,
    WEFT_IN_REPLAY,
    WEFT_REPORTED_WAIT_KINDS
} weft_wait_kind;

typedef struct weft_reported_wait {
    weft_hop hop;
    uint64_t since, renewed_at; /* a `since` of 0: there is no wait */
    int32_t stopped;            /* a job rank that the wait has found stopped, or -1 */
} weft_reported_wait;

typedef struct weft_group_report {
    weft_report head;
    _Atomic uint64_t last_collective; /* as weft_last_call packs it */
    _Atomic uint64_t
        last_on_device; /* the last collective whose inputs an accelerator has had ready */
    uint64_t group;     /* an id that is the same on all of its ranks */
    uint64_t owner;     /* as in weft_node_setup */
    int32_t rank, size, pid;
    int32_t first, stride;       /* of the members' job ranks; a stride of 0: `words` lists them */
    _Atomic int32_t admitted_by; /* in start-up across hosts: one more than the root's rank */
    uint8_t is_open, spans_hosts;
    weft_reported_wait waits[WEFT_REPORTED_WAIT_KINDS];
    char host[64];
    char failure[WEFT_MESSAGE_BYTES];
    uint64_t words[]; /* for each of WEFT_WAIT_KINDS the set of awaited members; then any list */
} weft_group_report;

/* NULL without memory. */
weft_group_report *weft_group_report_create(int rank, int size, const int *job_ranks);

/* A copy from another process as a group's report, or NULL if it is none or is malformed. */
const weft_group_report *weft_group_report_parse(const weft_report *report);

/* A group's id and its owner change during start-up. */
void weft_group_report_identify(weft_group_report *self, uint64_t group, uint64_t owner);
void weft_group_report_open(weft_group_report *self, uint64_t group, uint64_t owner,
                            bool spans_hosts);

/* Records a wait that has lasted 50 ms, or renews it. */
void weft_group_report_wait(weft_group_report *self, weft_wait_kind kind, weft_hop hop);

/* Adds to a wait whom it needs. `stopped` is as in weft_reported_wait. */
void weft_group_report_awaited(weft_group_report *self, weft_wait_kind kind,
                               const weft_rank_set *awaited, int stopped);

void weft_group_report_end_wait(weft_group_report *self, weft_wait_kind kind);
void weft_group_report_failure(weft_group_report *self, const char *cause);

static inline bool weft_group_report_awaits(const weft_group_report *self, weft_wait_kind kind,
                                            int rank)
{
    return weft_ranks_have(self->words + kind * weft_rank_words(self->size), rank);
}

static inline int weft_group_report_job_rank(const weft_group_report *self, int rank)
{
    const int32_t *list =
        (const void *)(self->words + WEFT_WAIT_KINDS * weft_rank_words(self->size));
    return self->stride != 0 ? self->first + rank * self->stride : list[rank];
}

#endif
