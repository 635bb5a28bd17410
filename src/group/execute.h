/* Running a collective that has its group's turn, in the order on which the ranks agree. */
#ifndef WEFT_GROUP_EXECUTE_H
#define WEFT_GROUP_EXECUTE_H

#include "group/order.h"
#include "group/pairing.h"
#include "group/staging.h"

typedef struct weft_queued_call {
    weft_queued_op base;
    weft_call call;
    weft_staging staging;
    weft_serial_entry entry;
    uint64_t record;
    weft_call *original; /* if its caller waits for it: gets its final number */
    int64_t copies[];    /* of the tables, the blocks, the routine or the refusal */
} weft_queued_call;

/* Gives a call the number of its turn on the group's `stream`, which is the same on all ranks. That
 * is the number that it was made with, unless the order has changed since. */
static inline void weft_assign_sequence(weft_stream *stream, weft_call *call, uint64_t record)
{
    if (++stream->last_sequence != call->sequence)
        weft_record_renumber(record, call->sequence = stream->last_sequence);
}

/* Runs a numbered call on the thread that has made it. `status` is a failure with which to refuse
 * it, or WEFT_UNPAIRED if it has been tried, or WEFT_OK. */
weft_status weft_execute_here(weft_group *group, weft_stream *stream, weft_call *call,
                              uint64_t record, weft_status status);

/* Queues a call. On failure it is still the caller's. */
weft_status weft_execute_later(weft_queued_call *self, weft_stream *stream, const weft_uses *deps);

/* Publishes a refusal on the claimed `stream`, if that takes no waiting. */
bool weft_execute_try_refuse(weft_group *group, weft_stream *stream, const weft_call *refusal);

/* The call that refuses `call` for the reason in `error`. */
weft_call weft_refusal_of(const weft_call *call, const weft_error *error);

/* Closes a call's record, and writes the trace if it failed. Passes on `status`. */
weft_status weft_close_record(uint64_t record, weft_status status);

#endif
