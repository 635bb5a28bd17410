#include "coll/hier/inline_data.h"

#include "coll/hier/step.h"

#include <string.h>

static size_t block_of(const weft_inline_data *plan, int rank)
{
    return plan->shape->uneven ? (size_t)plan->call->table[rank] : plan->call->count;
}

static bool omits_own_block(const weft_inline_data *plan)
{
    return plan->shape->scatters && plan->hier->is_flat;
}

static size_t share_of(const weft_inline_data *plan, int rank)
{
    const size_t block = block_of(plan, rank);

    if (!weft_participants_include(plan->shape->senders, plan->call, rank))
        return 0;
    if (!plan->shape->scatters)
        return block * plan->form.width;
    return (plan->all_blocks - (omits_own_block(plan) ? block : 0)) * plan->form.width;
}

bool weft_inline_plan(weft_inline_data *plan, weft_hier_group *hier, const weft_call *call,
                      size_t most_bytes)
{
    const weft_call_shape *shape = weft_shape_of(call);
    size_t bytes = 0;

    *plan = (weft_inline_data){hier, call, shape, weft_partial_of(hier, call)};
    /* The receiver could not locate its blocks of an uneven all-to-all from its rank alone. */
    if (shape->uneven && shape->scatters && shape->gathers)
        return false;
    for (int rank = 0; rank < hier->size; rank++)
        plan->all_blocks += block_of(plan, rank);
    for (int rank = 0; rank < hier->size; rank++)
        if (!shape->reduces || hier->topology.local_rank[rank] == 0)
            bytes += share_of(plan, rank);
    return bytes <= most_bytes;
}

static void write_share(const weft_inline_data *plan, char *to)
{
    const weft_hier_group *hier = plan->hier;
    const size_t width = weft_dtype_size(plan->call->dtype);

    for (int peer = 0; peer < hier->size; peer++) {
        const weft_span block = hier->sent[peer];
        if (block.count == 0 || (omits_own_block(plan) && peer == hier->rank))
            continue;
        weft_partial_make(&plan->form, to, plan->call->src + block.start, block.count / width);
        if (!plan->shape->scatters)
            return;
        to += block.count / width * plan->form.width;
    }
}

weft_status weft_inline_pack(const weft_inline_data *plan, char *payload, size_t *bytes)
{
    weft_hier_group *hier = plan->hier;
    const int *local_ranks = weft_topology_ranks(&hier->topology, hier->host);
    const weft_partial *form = &plan->form;
    char *mine = payload;

    *bytes = 0;
    for (int i = 0; i < (plan->shape->reduces ? 1 : hier->local_size); i++) {
        hier->counts[i] = (int64_t)share_of(plan, local_ranks[i]);
        mine = local_ranks[i] == hier->rank ? payload + *bytes : mine;
        *bytes += (size_t)hier->counts[i];
    }
    write_share(plan, mine);
    if (hier->local_size == 1 || *bytes == 0)
        return WEFT_OK;
    if (plan->shape->reduces)
        return weft_local_step(hier, (weft_call){WEFT_CALL_REDUCE, form->dtype, form->op,
                                                 .src = payload, .dst = payload,
                                                 .count = *bytes / form->width * form->components});
    return weft_local_step(hier, (weft_call){WEFT_CALL_ALL_GATHER_V, WEFT_BYTES, .src = mine,
                                             .dst = payload, .table = hier->counts,
                                             .table_count = (size_t)hier->local_size});
}

/* This rank's block in the `share` of `sender`. `before` counts the elements of lower ranks. */
static const char *find_block(const weft_inline_data *plan, const char *share, int sender,
                              size_t before)
{
    const weft_hier_group *hier = plan->hier;

    if (sender == hier->rank && (hier->is_flat || !plan->shape->reduces))
        return plan->call->src + hier->sent[sender].start;
    if (omits_own_block(plan) && sender < hier->rank)
        before -= block_of(plan, sender);
    return share + before * plan->form.width;
}

void weft_inline_unpack(const weft_inline_data *plan, const void **payloads)
{
    const weft_hier_group *hier = plan->hier;
    const weft_call *call = plan->call;
    const weft_span *received = hier->received;
    size_t before = 0;

    for (int rank = 0; plan->shape->scatters && rank < hier->rank; rank++)
        before += block_of(plan, rank);
    if (plan->shape->reduces) {
        const size_t count = received[hier->rank].count / weft_dtype_size(call->dtype);
        for (int host = 0; count > 0 && host < hier->topology.hosts; host++)
            payloads[host] = find_block(plan, payloads[host],
                                        *weft_topology_ranks(&hier->topology, host), before);
        weft_partial_finish(&plan->form, call->dst, payloads, (size_t)hier->topology.hosts, count);
        return;
    }
    /* Within a host the ranks come in order, as their shares do. */
    for (int sender = 0; sender < hier->size; sender++) {
        const char *share = payloads[hier->topology.host_of[sender]];
        payloads[hier->topology.host_of[sender]] = share + share_of(plan, sender);
        if (received[sender].count == 0)
            continue;
        const char *block = find_block(plan, share, sender, before);
        if (block != call->dst + received[sender].start)
            memcpy(call->dst + received[sender].start, block, received[sender].count);
    }
}
