/* Running a collective in the order on which the ranks agree. Except for weft_execute_later, the
 * caller holds the group's stream: it is the stream's thread, or has claimed the stream. */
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
    weft_call *original; /* set if the caller waits; gets the final sequence number */
    int64_t copies[];    /* of the tables, the blocks, the compound operation or the refusal */
} weft_queued_call;

/* Gives a call its final sequence number, which is the same on all ranks. The number differs from
 * the number at submission only if callbacks have changed the order. */
static inline void weft_assign_sequence(weft_stream *stream, weft_call *call, uint64_t record)
{
    if (++stream->last_sequence != call->sequence)
        weft_record_renumber(record, call->sequence = stream->last_sequence);
}

/* Runs a numbered call on the calling thread. `status` is WEFT_OK, or WEFT_UNPAIRED if the call has
 * been tried, or a failure with which to refuse the call. */
weft_status weft_execute_here(weft_group *group, weft_stream *stream, weft_call *call,
                              uint64_t record, weft_status status);

/* Queues a call. After a failure the caller still owns `self`. */
weft_status weft_execute_later(weft_queued_call *self, weft_stream *stream,
                               const weft_stream_deps *deps);

/* Publishes a refusal on the claimed `stream`, if that takes no waiting. */
bool weft_execute_try_refuse(weft_group *group, weft_stream *stream, const weft_call *refusal);

/* The call that refuses `call` for the reason in `error`. */
weft_call weft_refusal_of(const weft_call *call, const weft_error *error);

/* Closes a call's record, and writes the trace if the call failed. Returns `status`. */
weft_status weft_close_record(uint64_t record, weft_status status);

#endif
