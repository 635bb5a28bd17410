/* The error messages about a rank that is lost or late, for all back ends. */
#ifndef WEFT_CALL_DIAGNOSTICS_H
#define WEFT_CALL_DIAGNOSTICS_H

#include "call/batch.h"

/* The reporting rank, and the table that maps group ranks to job ranks in error messages. */
typedef struct weft_rank_names {
    int rank, size;
    const int *job_ranks;
    weft_node *node; /* optional: for asking what the late ranks wait for */
} weft_rank_names;

#define WEFT_DIED "died or exited"
#define WEFT_DESTROYED "destroyed its group"
#define WEFT_NEVER_ARRIVED "never arrived"

/* "rank 2", with its rank in the job if that differs. */
weft_text weft_rank_name(const int *job_ranks, int rank);

/* "all_reduce #2", and "a send with tag 7". */
weft_text weft_name_call(const weft_call *call);
weft_text weft_name_transfer(const weft_transfer *transfer);

/* Across hosts, start-up ends with a barrier that has no sequence number. */
static inline weft_text weft_name_hier_call(const weft_call *call)
{
    return call->sequence == 0 ? (weft_text){"start-up"} : weft_name_call(call);
}

/* A rank's last call, packed into one word so that peers can read it atomically. */
static inline uint64_t weft_last_call(weft_call_kind kind, uint64_t sequence)
{
    return sequence << 8 | kind;
}

void weft_describe_last_call(uint64_t last_call, weft_text *text);

static inline weft_hop weft_hop_of(const weft_call *call)
{
    return (weft_hop){.number = call->sequence,
                      .kind = call->kind,
                      .is_asynchronous = call->awaited && !atomic_load(call->awaited),
                      .on_gpu = call->on_gpu,
                      .main_wait = weft_main_thread_wait(call->awaited)};
}

/* As `explain` of weft_backend. */
void weft_diagnose_self(const weft_node *node, weft_status status);

/* Fails because `rank` is gone, for `exit_reason`. `during` names the call that needed it. */
weft_status weft_diagnose_loss(weft_rank_names names, int rank, const char *exit_reason,
                               const char *during);

/* For a rank that is finalizing its group: fails because `sender` waits for it in a send. */
weft_status weft_diagnose_unreceived(weft_rank_names names, int sender, int tag);

/* Whether `rank` is late. If so, it adds the rank's last known activity to `state`. */
typedef bool weft_is_late(const void *context, int rank, weft_text *state);

/* Describes a timeout or an interrupt in `during`, and returns the status for the other ranks. The
 * message lists the late ranks, and then what those are waiting for. */
weft_status weft_diagnose_wait(weft_rank_names names, weft_status status, const char *during,
                               uint64_t timeout_ms, weft_is_late *is_late, const void *context);

#endif
