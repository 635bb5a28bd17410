#include "group/group.h"

#include "base/settings.h"

#include <weft/counters.h>

static void add(_Atomic uint64_t *counter, uint64_t amount)
{
    if (amount > 0)
        atomic_fetch_add_explicit(counter, amount, memory_order_relaxed);
}

static size_t others_in(weft_participants participants, const weft_group *group,
                        const weft_call *call)
{
    if (participants == WEFT_EVERYONE)
        return (size_t)group->size - 1;
    return participants == WEFT_THE_ROOT && call->root != group->rank;
}

void weft_count_call(weft_group *group, const weft_call *call)
{
    const size_t width = weft_dtype_size(call->dtype);
    const weft_call_shape *shape = weft_shape_of(call);
    size_t sent = 0, received = 0;

    if (!shape->uneven) {
        if (weft_participants_include(shape->senders, call, group->rank))
            sent = call->count * others_in(shape->receivers, group, call);
        if (weft_participants_include(shape->receivers, call, group->rank))
            received = call->count * others_in(shape->senders, group, call);
    }
    for (int peer = 0; shape->uneven && peer < group->size; peer++) {
        if (peer == group->rank)
            continue;
        sent += weft_call_sends(call, group->rank, peer, group->size);
        received += weft_call_receives(call, group->rank, peer, group->size);
    }
    add(&group->bytes_sent, sent * width);
    add(&group->bytes_received, received * width);
}

void weft_count_ops(weft_group *group, const weft_p2p_op *ops, size_t count)
{
    add(&group->exchanges, 1);
    for (const weft_p2p_op *op = ops; op < ops + count; op++)
        if (op->peer != group->rank)
            add(op->kind == WEFT_SEND ? &group->bytes_sent : &group->bytes_received,
                weft_buffer_bytes(op->buffer));
}

weft_status weft_group_counters(const weft_group *group, weft_counters *counters)
{
    WEFT_TRY(weft_group_check(group, "group_counters"));
    WEFT_TRY(weft_in("group_counters", weft_check_results(counters, "counters")));

    weft_counters now = {.collectives = atomic_load(&group->sequence),
                         .exchanges = atomic_load(&group->exchanges),
                         .bytes_sent = atomic_load(&group->bytes_sent),
                         .bytes_received = atomic_load(&group->bytes_received)};
    if (group->backend->count_network)
        group->backend->count_network(group->state, &now.network_messages, &now.network_bytes);
    weft_write_results(counters, &now, sizeof now);
    return WEFT_OK;
}
