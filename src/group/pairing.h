/* Pairing the ranks' collectives when callbacks make some of them.
 *
 * Callbacks race with each other and with the caller's threads, so ranks may queue the same
 * collectives in different orders. Each header therefore carries its call's origin
 * (stream/serial_order.h). Calls with equal origins pair at once, at no cost. Otherwise no buffer
 * has changed, and the ranks exchange proposals until one of two things holds:
 *
 * - All propose the same origin, and no rank can still make an earlier call from that origin.
 * - No rank can still make any earlier call, so each proposes the next of its serial order.
 *
 * A pending callback thus holds up a call only when the ranks disagree. */
#ifndef WEFT_GROUP_PAIRING_H
#define WEFT_GROUP_PAIRING_H

#include "call/header.h"
#include "group/group.h"
#include "stream/serial_order.h"

/* Equal for calls that could pair with each other. */
uint64_t weft_pairing_signature(const weft_call *call);

/* Whether every rank is sure to make this call next, so that no comparison is needed. */
bool weft_pairing_is_certain(const weft_group *group, const weft_serial_entry *entry);

static inline weft_status weft_group_run(weft_group *group, const weft_call *call)
{
    return call->compound_op ? call->compound_op->run(call)
                             : group->backend->run(group->state, call);
}

/* Runs `call` if the ranks' origins are equal, and else fails with WEFT_UNPAIRED on all ranks. */
weft_status weft_pairing_try(weft_group *group, weft_call *call, const weft_serial_entry *entry);

/* Follows WEFT_UNPAIRED. `*chosen` becomes the entry of the call that all ranks run now, without an
 * origin: `entry`, or an entry further back in the queue. A failure breaks the group. */
weft_status weft_pairing_agree(weft_group *group, const weft_call *call, weft_serial_entry *entry,
                               weft_serial_entry **chosen);

#endif
