#include "group/group.h"

#include "base/settings.h"

#include <weft/counters.h>

static uint64_t get(const _Atomic uint64_t *counter)
{
    return atomic_load_explicit(counter, memory_order_relaxed);
}

static void add(weft_tally_writer writer, _Atomic uint64_t *counter, uint64_t amount)
{
    if (writer != WEFT_ANY_THREAD)
        atomic_store_explicit(counter, get(counter) + amount, memory_order_relaxed);
    else if (amount > 0)
        atomic_fetch_add_explicit(counter, amount, memory_order_relaxed);
}

static size_t others_in(weft_participants participants, const weft_group *group,
                        const weft_call *call)
{
    if (participants == WEFT_EVERYONE)
        return (size_t)group->size - 1;
    return participants == WEFT_THE_ROOT && call->root != group->rank;
}

uint64_t weft_count_call(weft_group *group, weft_tally_writer writer, const weft_call *call)
{
    weft_tally *tally = &group->tallies[writer];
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
    add(writer, &tally->bytes_sent, sent * width);
    add(writer, &tally->bytes_received, received * width);
    add(writer, &tally->collectives, 1);
    return get(&group->tallies[WEFT_ANY_THREAD].collectives) +
           get(&group->tallies[WEFT_STREAM_HOLDER].collectives);
}

void weft_count_ops(weft_group *group, weft_tally_writer writer, const weft_p2p_op *ops,
                    size_t count)
{
    weft_tally *tally = &group->tallies[writer];

    add(writer, &tally->exchanges, 1);
    for (const weft_p2p_op *op = ops; op < ops + count; op++)
        if (op->peer != group->rank)
            add(writer, op->kind == WEFT_SEND ? &tally->bytes_sent : &tally->bytes_received,
                weft_buffer_bytes(op->buffer));
}

weft_status weft_group_counters(const weft_group *group, weft_counters *counters)
{
    WEFT_TRY(weft_group_check(group, "group_counters"));
    WEFT_TRY(weft_in("group_counters", weft_check_results(counters, "counters")));

    weft_counters now = {0};
    for (const weft_tally *each = group->tallies; each < group->tallies + WEFT_TALLY_WRITERS;
         each++) {
        now.collectives += get(&each->collectives);
        now.exchanges += get(&each->exchanges);
        now.bytes_sent += get(&each->bytes_sent);
        now.bytes_received += get(&each->bytes_received);
    }
    if (group->backend->count_network)
        group->backend->count_network(group->state, &now.network_messages, &now.network_bytes);
    weft_write_results(counters, &now, sizeof now);
    return WEFT_OK;
}
