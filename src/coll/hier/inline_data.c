#include "coll/hier/inline_data.h"

#include "coll/hier/collectives.h"

#include <string.h>

static size_t block_of(const weft_cargo *cargo, int rank)
{
    return cargo->shape->uneven ? (size_t)cargo->call->table[rank] : cargo->call->count;
}

static bool omits_own_block(const weft_cargo *cargo)
{
    return cargo->shape->scatters && cargo->hier->is_flat;
}

static size_t share_of(const weft_cargo *cargo, int rank)
{
    const size_t block = block_of(cargo, rank);

    if (!weft_participants_include(cargo->shape->senders, cargo->call, rank))
        return 0;
    if (!cargo->shape->scatters)
        return block * cargo->form.width;
    return (cargo->all_blocks - (omits_own_block(cargo) ? block : 0)) * cargo->form.width;
}

bool weft_cargo_plan(weft_cargo *cargo, weft_hier_group *hier, const weft_call *call)
{
    const weft_call_shape *shape = weft_shape_of(call);
    size_t bytes = 0;

    *cargo = (weft_cargo){hier, call, shape, weft_partial_of(hier, call)};
    /* The blocks of an uneven all-to-all could not be found by the receiver's number alone. */
    if (shape->uneven && shape->scatters && shape->gathers)
        return false;
    for (int rank = 0; rank < hier->size; rank++)
        cargo->all_blocks += block_of(cargo, rank);
    for (int rank = 0; rank < hier->size; rank++)
        if (!shape->reduces || hier->topology.local_rank[rank] == 0)
            bytes += share_of(cargo, rank);
    return bytes <= WEFT_CARGO_BYTES;
}

static void write_share(const weft_cargo *cargo, char *to)
{
    const weft_hier_group *hier = cargo->hier;
    const size_t width = weft_dtype_size(cargo->call->dtype);

    for (int peer = 0; peer < hier->size; peer++) {
        const weft_span block = hier->turn.sent[peer];
        if (block.count == 0 || (omits_own_block(cargo) && peer == hier->rank))
            continue;
        weft_partial_make(&cargo->form, to, cargo->call->src + block.start, block.count / width);
        if (!cargo->shape->scatters)
            return;
        to += block.count / width * cargo->form.width;
    }
}

weft_status weft_cargo_load(const weft_cargo *cargo, char *load, size_t *bytes)
{
    weft_hier_group *hier = cargo->hier;
    const int *local_size = weft_topology_ranks(&hier->topology, hier->host);
    const weft_partial *form = &cargo->form;
    char *mine = load;

    *bytes = 0;
    for (int i = 0; i < (cargo->shape->reduces ? 1 : hier->local_size); i++) {
        hier->turn.counts[i] = (int64_t)share_of(cargo, local_size[i]);
        mine = local_size[i] == hier->rank ? load + *bytes : mine;
        *bytes += (size_t)hier->turn.counts[i];
    }
    write_share(cargo, mine);
    if (hier->local_size == 1 || *bytes == 0)
        return WEFT_OK;
    if (cargo->shape->reduces)
        return weft_host_step(hier, (weft_call){WEFT_CALL_REDUCE, form->dtype, form->op,
                                                .src = load, .dst = load,
                                                .count = *bytes / form->width * form->words});
    return weft_host_step(hier, (weft_call){WEFT_CALL_ALL_GATHER_V, WEFT_BYTES, .src = mine,
                                            .dst = load, .table = hier->turn.counts,
                                            .table_count = (size_t)hier->local_size});
}

/* This rank's block in the `share` of `sender`. `before` counts the elements of lower ranks. */
static const char *find_block(const weft_cargo *cargo, const char *share, int sender, size_t before)
{
    const weft_hier_group *hier = cargo->hier;

    if (sender == hier->rank && (hier->is_flat || !cargo->shape->reduces))
        return cargo->call->src + hier->turn.sent[sender].start;
    if (omits_own_block(cargo) && sender < hier->rank)
        before -= block_of(cargo, sender);
    return share + before * cargo->form.width;
}

void weft_cargo_unload(const weft_cargo *cargo, const void **loads)
{
    const weft_hier_group *hier = cargo->hier;
    const weft_call *call = cargo->call;
    const weft_span *received = hier->turn.received;
    size_t before = 0;

    for (int rank = 0; cargo->shape->scatters && rank < hier->rank; rank++)
        before += block_of(cargo, rank);
    if (cargo->shape->reduces) {
        const size_t count = received[hier->rank].count / weft_dtype_size(call->dtype);
        for (int host = 0; count > 0 && host < hier->topology.hosts; host++)
            loads[host] =
                find_block(cargo, loads[host], *weft_topology_ranks(&hier->topology, host), before);
        weft_partial_finish(&cargo->form, call->dst, loads, (size_t)hier->topology.hosts, count);
        return;
    }
    /* Within a host the ranks come in order, as their shares do. */
    for (int sender = 0; sender < hier->size; sender++) {
        const char *share = loads[hier->topology.host_of[sender]];
        loads[hier->topology.host_of[sender]] = share + share_of(cargo, sender);
        if (received[sender].count == 0)
            continue;
        const char *block = find_block(cargo, share, sender, before);
        if (block != call->dst + received[sender].start)
            memcpy(call->dst + received[sender].start, block, received[sender].count);
    }
}
