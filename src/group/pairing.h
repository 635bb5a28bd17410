/* Pairing the ranks' collectives when callbacks make some of them.
 *
 * Callbacks race with each other and with the caller's threads, so ranks may queue the same
 * collectives in different orders. Each header therefore carries its call's origin
 * (stream/serial_order.h). Equal origins pair at once, which costs nothing. Otherwise no buffer has
 * changed, and the ranks exchange offers until one of two things holds:
 *
 * - All offer the same origin, and no rank can still make an earlier call from that origin.
 * - No rank can still make any earlier call, so each offers the next of its serial order.
 *
 * A pending callback thus holds up a call only when the ranks disagree. */
#ifndef WEFT_GROUP_PAIRING_H
#define WEFT_GROUP_PAIRING_H

#include "call/header.h"
#include "group/group.h"
#include "stream/serial_order.h"

/* Equal for calls that could pair with each other. */
uint64_t weft_pairing_signature(const weft_call *call);

/* Whether a call is sure to be the one that the other ranks make next, with no look at theirs. */
bool weft_pairing_is_certain(const weft_group *group, const weft_serial_entry *entry);

static inline weft_status weft_group_run(weft_group *group, const weft_call *call)
{
    return call->routine ? call->routine->run(call) : group->backend->run(group->state, call);
}

/* Runs `call`, which has the group's turn, if the ranks' origins are equal. If not, it fails with
 * WEFT_UNPAIRED on all of them. */
weft_status weft_pairing_try(weft_group *group, weft_call *call, const weft_serial_entry *entry);

/* Follows WEFT_UNPAIRED. `*chosen` becomes the place of the call that all ranks run now, without an
 * origin: `entry` itself, or that of a call further back in the queue. A failure breaks the group.
 */
weft_status weft_pairing_agree(weft_group *group, const weft_call *call, weft_serial_entry *entry,
                               weft_serial_entry **chosen);

#endif
