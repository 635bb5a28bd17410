#include "call/call.h"

#define ALL_TO_ALL .senders = WEFT_EVERYONE, .receivers = WEFT_EVERYONE
#define ALL_TO_ROOT .senders = WEFT_EVERYONE, .receivers = WEFT_THE_ROOT
#define ROOT_TO_ALL .senders = WEFT_THE_ROOT, .receivers = WEFT_EVERYONE

static const char for_pytorchs_kernels[] = "as for tensors on an accelerator, or bfloat16 with AMX";

const weft_call_shape weft_call_shapes[WEFT_CALL_KINDS] = {
    [WEFT_CALL_NONE] = {.name = "none"},
    [WEFT_CALL_REFUSED] = {.name = "refusal"},
    [WEFT_CALL_BARRIER] = {.name = "barrier"},
    [WEFT_CALL_BROADCAST] = {"broadcast", ROOT_TO_ALL},
    [WEFT_CALL_ALL_REDUCE] = {"all_reduce", ALL_TO_ALL, .reduces = true},
    [WEFT_CALL_REDUCE] = {"reduce", ALL_TO_ROOT, .reduces = true},
    [WEFT_CALL_ALL_GATHER] = {"all_gather", ALL_TO_ALL, .gathers = true},
    [WEFT_CALL_ALL_GATHER_V] = {"all_gather_v", ALL_TO_ALL, .gathers = true, .uneven = true},
    [WEFT_CALL_GATHER] = {"gather", ALL_TO_ROOT, .gathers = true},
    [WEFT_CALL_GATHER_V] = {"gather_v", ALL_TO_ROOT, .gathers = true, .uneven = true},
    [WEFT_CALL_SCATTER] = {"scatter", ROOT_TO_ALL, .scatters = true},
    [WEFT_CALL_SCATTER_V] = {"scatter_v", ROOT_TO_ALL, .scatters = true, .uneven = true},
    [WEFT_CALL_REDUCE_SCATTER] = {"reduce_scatter", ALL_TO_ALL, .scatters = true, .reduces = true},
    [WEFT_CALL_REDUCE_SCATTER_V] = {"reduce_scatter_v", ALL_TO_ALL, .scatters = true,
                                    .reduces = true, .uneven = true},
    [WEFT_CALL_ALL_TO_ALL] = {"all_to_all", ALL_TO_ALL, .scatters = true, .gathers = true},
    [WEFT_CALL_ALL_TO_ALL_V] = {"all_to_all_v", ALL_TO_ALL, .scatters = true, .gathers = true,
                                .uneven = true},
    [WEFT_CALL_ALL_TO_ALL_VC] = {"all_to_all_vc", ALL_TO_ALL, .scatters = true, .gathers = true,
                                 .uneven = true},
    [WEFT_CALL_SPLIT] = {"group_split", ALL_TO_ALL, .gathers = true},
    [WEFT_CALL_ALLOC] = {.name = "alloc"},
    [WEFT_CALL_PROBE] = {.name = "start-up"},
    [WEFT_CALL_ATTENTION_DECODE] = {"attention_decode", ALL_TO_ALL, .gathers = true},
    [WEFT_CALL_ROUTE] = {"route_create", ALL_TO_ALL, .gathers = true},
    [WEFT_CALL_MESH] = {.name = "mesh_create"},
    [WEFT_CALL_ATTENTION_PLAN] = {.name = "attention_plan_create"},
    [WEFT_CALL_ATTENTION_FORWARD] = {.name = "attention_forward"},
    [WEFT_CALL_ATTENTION_BACKWARD] = {.name = "attention_backward"},
    [WEFT_CALL_ATTENTION_CHOOSE] = {.name = "attention_choose", .hint = for_pytorchs_kernels},
    [WEFT_CALL_DELTA_RULE] = {.name = "gated_delta_rule"},
    [WEFT_CALL_DELTA_RULE_BACKWARD] = {.name = "delta_rule_backward"},
    [WEFT_CALL_SCAN] = {.name = "state_space_scan"},
    [WEFT_CALL_SCAN_BACKWARD] = {.name = "scan_backward"},
    [WEFT_CALL_RECOMPUTE] = {.name = "recompute_agree"},
    [WEFT_CALL_MATMUL_ALL_REDUCE] = {"matmul_all_reduce", .item = "group"},
    [WEFT_CALL_MATMUL_REDUCE_SCATTER] = {"matmul_reduce_scatter", .item = "group"},
    [WEFT_CALL_MATMUL_AGREE] = {"matmul_agree", .item = "group", .hint = for_pytorchs_kernels},
    [WEFT_CALL_DISPATCH] = {.name = "dispatch"},
    [WEFT_CALL_COMBINE] = {.name = "combine"},
    [WEFT_CALL_COMBINE_BACKWARD] = {.name = "combine_backward"},
    [WEFT_CALL_SEND] = {.name = "send"},
    [WEFT_CALL_RECV] = {.name = "recv"},
    [WEFT_CALL_BATCH] = {.name = "batch_send_recv"},
    [WEFT_CALL_CONNECT_GPU] = {.name = "connecting the devices"},
    [WEFT_CALL_CONNECT_PAIR] = {.name = "connecting to a peer"},
};

const weft_field *weft_call_field(const weft_call *call, size_t index, weft_text *name)
{
    const char *item = weft_shape_of(call)->item;

    if (!call->fields)
        return NULL;
    const weft_field *field = &call->fields[item ? index / call->count : index];
    weft_text_add(name, "%s", field->name);
    if (item)
        weft_text_add(name, " of %s %zu", item, index % call->count);
    return field;
}

size_t weft_call_sends(const weft_call *call, int from, int to, int size)
{
    const weft_call_shape *shape = weft_shape_of(call);

    if (!weft_participants_include(shape->senders, call, from) ||
        !weft_participants_include(shape->receivers, call, to))
        return 0;
    if (!shape->uneven)
        return call->count;
    if (call->kind == WEFT_CALL_ALL_TO_ALL_VC)
        return (size_t)call->table[from * size + to];
    return (size_t)call->table[shape->scatters ? to : from];
}

size_t weft_call_receives(const weft_call *call, int rank, int peer, int size)
{
    return call->recv_counts ? (size_t)call->recv_counts[peer]
                             : weft_call_sends(call, peer, rank, size);
}

/* An empty block may have any address. */
static size_t offset_of(weft_buffer block, const char *lowest)
{
    return block.count > 0 ? (uintptr_t)block.data - (uintptr_t)lowest : 0;
}

void weft_call_spans(const weft_call *call, int rank, int size, weft_span *sent,
                     weft_span *received)
{
    const weft_call_shape *shape = weft_shape_of(call);
    const size_t width = weft_dtype_size(call->dtype);
    const weft_buffer *src_blocks = shape->scatters ? call->blocks : NULL;
    const weft_buffer *dst_blocks = shape->scatters ? call->recv_blocks : call->blocks;
    size_t src_at = 0, dst_at = 0;

    for (int peer = 0; peer < size; peer++) {
        if (src_blocks)
            src_at = offset_of(src_blocks[peer], call->src);
        if (dst_blocks)
            dst_at = offset_of(dst_blocks[peer], call->dst);
        sent[peer] = (weft_span){src_at, width * weft_call_sends(call, rank, peer, size)};
        received[peer] = (weft_span){dst_at, width * weft_call_receives(call, rank, peer, size)};
        src_at += shape->scatters ? sent[peer].count : 0;
        dst_at += shape->gathers ? received[peer].count : 0;
    }
}
