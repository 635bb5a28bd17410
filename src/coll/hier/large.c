/* Every rank owns a block, and has a rail peer on each other host. Three phases make all calls:
 *
 *   reduce-scatter  Each host reduces a block at the owner's rail peer, which sends it on.
 *   all-gather      Each owner sends its block to its rail peers, which share it locally.
 *   direct          Ranks send blocks straight to their receivers, if each block has only one.
 *
 * So a block crosses to or from a host once, as in a ring, and all of a host's ranks share that
 * work. Blocks move chunk by chunk, and a call's second phase works on a chunk while its first
 * works on the next:
 *
 *   all_reduce  reduce-scatter, all-gather     reduce_scatter  reduce-scatter
 *   reduce      reduce-scatter, direct         all_gather      all-gather
 *   broadcast   direct, all-gather             all others      direct */
#include "coll/hier/algorithms.h"

#include "base/arena.h"
#include "base/machine.h"
#include "coll/hier/partial.h"
#include "coll/hier/step.h"

#include <stdlib.h>
#include <string.h>

enum {
    /* A chunk has one slice of each block. */
    CHUNK_BYTES = 8 << 20,
    MIN_SLICE_BYTES = 32 << 10,
    /* A receiver keeps on its heap what arrives early. Together its peers may lead by this. */
    AHEAD_BYTES = 32 << 20,
    /* The header exchange uses the parts below this. */
    FIRST_PART = 32,
};

/* The state of one phase for one chunk. Each phase alternates between two of these. */
typedef struct stage_buffers {
    weft_step step;
    weft_batch local;
    char *pack;      /* a slice for each rank, ordered by the local rank that handles it */
    char *incoming;  /* a slice for each host */
    const char *own; /* this host's input to the reduction */
} stage_buffers;

/* Kept from call to call. */
typedef struct large_workspace {
    stage_buffers stages[2][2]; /* by phase, then by the chunk's parity */
    size_t slice_bytes;
    size_t cache_bytes;       /* this rank's share */
    weft_span *blocks;        /* by rank */
    size_t *offsets, *starts; /* in a pack: by rank, and by the local rank that handles a part */
} large_workspace;

typedef struct transfer_plan {
    weft_hier_group *hier;
    const weft_call *call;
    large_workspace *workspace;
    weft_partial form;
    size_t width;               /* of the call's elements */
    size_t slice_bytes, chunks; /* of a block in one chunk; and the number of chunks */
    const weft_span *blocks;    /* by owner: in src to reduce, in dst to gather */
    const char *own;            /* this rank's block, for the all-gather */
    char *result;               /* of reducing that block; NULL: only the root gets it */
    int root_host;              /* of a broadcast, which needs no blocks; or -1 */
    bool has_sent_ahead;        /* the first chunk, during the header exchange */
} transfer_plan;

typedef struct phase {
    weft_status (*start)(const transfer_plan *self, stage_buffers *stage, size_t chunk);
    weft_status (*finish)(const transfer_plan *self, stage_buffers *stage,
                          size_t chunk); /* optional */
} phase;

static weft_span window(const transfer_plan *self, weft_span block, size_t chunk)
{
    return weft_span_window(block, chunk * self->slice_bytes, self->slice_bytes);
}

/* The bytes of a slice of the rank's block on the network. */
static size_t bytes_of(const transfer_plan *self, const weft_partial *form, int rank, size_t chunk)
{
    return window(self, self->blocks[rank], chunk).count / self->width *
           (form ? form->width : self->width);
}

static void copy_to_dst(const transfer_plan *self, weft_span part, const char *from)
{
    char *to = self->call->dst + part.start;

    if (part.count == 0 || to == from)
        return;
    if (self->chunks * self->slice_bytes * (size_t)self->hier->size > self->workspace->cache_bytes)
        self->hier->local_group->kernels->copy_non_temporal(to, from, part.count);
    else
        memcpy(to, from, part.count);
}

/* Each rank starts after itself, so that they do not all send to one peer at once. */
static int rank_after(const weft_hier_group *hier, int distance)
{
    return (hier->rank + distance) % hier->size;
}

static int host_after(const weft_hier_group *hier, int distance)
{
    return (hier->host + distance) % hier->topology.hosts;
}

static bool is_rail_peer_of(const weft_hier_group *hier, int rank)
{
    return weft_topology_rail_peer(&hier->topology, hier->host, rank) == hier->rank;
}

/* Sets the blocks' offsets in a pack, and in `counts` the bytes that each local rank handles.
 * Returns the offset of this rank's part. */
static size_t lay_out_pack(const transfer_plan *self, const weft_partial *form, size_t chunk)
{
    weft_hier_group *hier = self->hier;
    size_t *starts = self->workspace->starts, end = 0;

    memset(hier->counts, 0, (size_t)hier->local_size * sizeof *hier->counts);
    for (int rank = 0; rank < hier->size; rank++) {
        int64_t *count = &hier->counts[hier->topology.local_rank[rank] % hier->local_size];
        self->workspace->offsets[rank] = (size_t)*count;
        *count += (int64_t)bytes_of(self, form, rank, chunk);
    }
    for (int i = 0; i < hier->local_size; end += (size_t)hier->counts[i++])
        starts[i] = end;
    for (int rank = 0; rank < hier->size; rank++)
        self->workspace->offsets[rank] +=
            starts[hier->topology.local_rank[rank] % hier->local_size];
    return starts[hier->topology.local_rank[hier->rank]];
}

/* ---- Reduce-scatter */

static weft_status reduce_within_host(const transfer_plan *self, stage_buffers *stage, size_t chunk)
{
    weft_hier_group *hier = self->hier;
    const weft_partial *form = &self->form;
    char *mine = stage->pack + lay_out_pack(self, form, chunk);

    for (int rank = 0; rank < hier->size; rank++) {
        const weft_span part = window(self, self->blocks[rank], chunk);
        weft_partial_make(form, stage->pack + self->workspace->offsets[rank],
                          self->call->src + part.start, part.count / self->width);
    }
    if (hier->local_size == 1)
        return WEFT_OK;
    for (int i = 0; i < hier->local_size; i++)
        hier->counts[i] /= (int64_t)weft_dtype_size(form->dtype);
    return weft_local_step(hier, (weft_call){WEFT_CALL_REDUCE_SCATTER_V, form->dtype, form->op,
                                             .src = stage->pack, .dst = mine, .table = hier->counts,
                                             .table_count = (size_t)hier->local_size});
}

static weft_status start_reduce_scatter(const transfer_plan *self, stage_buffers *stage,
                                        size_t chunk)
{
    weft_hier_group *hier = self->hier;
    const bool packs = hier->local_size > 1 || !self->form.is_plain;

    if (packs)
        WEFT_TRY(reduce_within_host(self, stage, chunk));
    for (int i = 1; i < hier->topology.hosts; i++)
        weft_step_add(hier, &stage->step, WEFT_RECV,
                      weft_topology_rail_peer(&hier->topology, host_after(hier, i), hier->rank),
                      stage->incoming + (size_t)host_after(hier, i) * self->workspace->slice_bytes,
                      bytes_of(self, &self->form, hier->rank, chunk));
    for (int i = 0; i < hier->size; i++) {
        const int owner = rank_after(hier, i);
        const char *input = packs
                                ? stage->pack + self->workspace->offsets[owner]
                                : self->call->src + window(self, self->blocks[owner], chunk).start;
        if (owner == hier->rank)
            stage->own = input;
        else if (is_rail_peer_of(hier, owner))
            weft_step_add(hier, &stage->step, WEFT_SEND, owner, input,
                          bytes_of(self, &self->form, owner, chunk));
    }
    return WEFT_OK;
}

/* A result that only goes to the root waits in the second phase's buffers. */
static char *result_of(const transfer_plan *self, size_t chunk)
{
    return self->result ? self->result + chunk * self->slice_bytes
                        : self->workspace->stages[1][chunk % 2].pack;
}

static weft_status finish_reduce_scatter(const transfer_plan *self, stage_buffers *stage,
                                         size_t chunk)
{
    weft_hier_group *hier = self->hier;
    const size_t count = bytes_of(self, NULL, hier->rank, chunk) / self->width;

    for (int host = 0; host < hier->topology.hosts; host++)
        hier->inputs[host] = host == hier->host
                                 ? stage->own
                                 : stage->incoming + (size_t)host * self->workspace->slice_bytes;
    if (count > 0)
        weft_partial_finish(&self->form, result_of(self, chunk), hier->inputs,
                            (size_t)hier->topology.hosts, count);
    return WEFT_OK;
}

/* ---- All-gather */

static weft_status start_all_gather(const transfer_plan *self, stage_buffers *stage, size_t chunk)
{
    weft_hier_group *hier = self->hier;
    const size_t own_bytes = bytes_of(self, NULL, hier->rank, chunk);
    const char *own = own_bytes > 0 ? self->own + chunk * self->slice_bytes : NULL;

    if (hier->host == self->root_host)
        return WEFT_OK;
    if (hier->local_size > 1)
        lay_out_pack(self, NULL, chunk);
    for (int owner = 0; owner < hier->size; owner++) {
        const weft_span part = window(self, self->blocks[owner], chunk);
        char *to = hier->local_size > 1 ? stage->pack + self->workspace->offsets[owner]
                                        : self->call->dst + part.start;
        if (owner != hier->rank && is_rail_peer_of(hier, owner))
            weft_step_add(hier, &stage->step, WEFT_RECV, owner, to, part.count);
    }
    for (int i = 1; i < hier->topology.hosts; i++)
        if (host_after(hier, i) != self->root_host)
            weft_step_add(hier, &stage->step, WEFT_SEND,
                          weft_topology_rail_peer(&hier->topology, host_after(hier, i), hier->rank),
                          own, own_bytes);
    if (own && hier->local_size > 1)
        memcpy(stage->pack + self->workspace->offsets[hier->rank], own, own_bytes);
    else if (own)
        copy_to_dst(self, window(self, self->blocks[hier->rank], chunk), own);
    return WEFT_OK;
}

/* On the root's host, a local broadcast keeps pace with the chunks that leave it. */
static weft_status broadcast_within_host(const transfer_plan *self, size_t chunk)
{
    const weft_call *call = self->call;
    const weft_span part = weft_span_part((weft_span){0, call->count}, chunk, self->chunks);
    char *data = call->dst + part.start * self->width;

    return weft_local_step(self->hier,
                           (weft_call){WEFT_CALL_BROADCAST, call->dtype,
                                       .root = self->hier->topology.local_rank[call->root],
                                       .src = data, .dst = data, .count = part.count});
}

static weft_status finish_all_gather(const transfer_plan *self, stage_buffers *stage, size_t chunk)
{
    weft_hier_group *hier = self->hier;

    if (hier->local_size == 1)
        return WEFT_OK;
    if (hier->host == self->root_host)
        return broadcast_within_host(self, chunk);
    const char *mine = stage->pack + lay_out_pack(self, NULL, chunk);
    WEFT_TRY(weft_local_step(hier, (weft_call){WEFT_CALL_ALL_GATHER_V, WEFT_BYTES, .src = mine,
                                               .dst = stage->pack, .table = hier->counts,
                                               .table_count = (size_t)hier->local_size}));
    for (int owner = 0; owner < hier->size; owner++)
        copy_to_dst(self, window(self, self->blocks[owner], chunk),
                    stage->pack + self->workspace->offsets[owner]);
    return WEFT_OK;
}

/* ---- Direct: the spans of `sent` and `received`, or for `reduce` each result to the root */

static weft_status start_direct(const transfer_plan *self, stage_buffers *stage, size_t chunk)
{
    const weft_hier_group *hier = self->hier;
    const weft_call *call = self->call;

    for (int i = 1; i < hier->size; i++) {
        const int peer = rank_after(hier, hier->size - i);
        const weft_span part = window(self, hier->received[peer], chunk);
        weft_step_add(hier, &stage->step, WEFT_RECV, peer, call->dst + part.start, part.count);
    }
    for (int i = 1; i < hier->size; i++) {
        const weft_span part = window(self, hier->sent[rank_after(hier, i)], chunk);
        weft_step_add(hier, &stage->step, WEFT_SEND, rank_after(hier, i), call->src + part.start,
                      part.count);
    }
    return WEFT_OK;
}

static weft_status finish_direct(const transfer_plan *self, stage_buffers *stage, size_t chunk)
{
    const weft_hier_group *hier = self->hier;
    const weft_span from = window(self, hier->sent[hier->rank], chunk),
                    to = window(self, hier->received[hier->rank], chunk);

    (void)stage;
    copy_to_dst(self, to, self->call->src + from.start);
    return WEFT_OK;
}

static weft_status start_gather(const transfer_plan *self, stage_buffers *stage, size_t chunk)
{
    const weft_hier_group *hier = self->hier;
    const int root = self->call->root;

    if (hier->rank != root)
        weft_step_add(hier, &stage->step, WEFT_SEND, root, result_of(self, chunk),
                      bytes_of(self, NULL, hier->rank, chunk));
    for (int owner = 0; hier->rank == root && owner < hier->size; owner++) {
        const weft_span part = window(self, self->blocks[owner], chunk);
        if (owner != root)
            weft_step_add(hier, &stage->step, WEFT_RECV, owner, self->call->dst + part.start,
                          part.count);
    }
    return WEFT_OK;
}

static const phase reduce_scatter = {start_reduce_scatter, finish_reduce_scatter},
                   all_gather = {start_all_gather, finish_all_gather},
                   direct = {start_direct, finish_direct}, gather_to_root = {start_gather, NULL};

/* ---- The pipeline */

/* Eager sends need no answer, so a rank that only sends would outrun its receivers. Every few
 * chunks it therefore waits for them. */
static bool is_synchronous(const transfer_plan *self, size_t chunk)
{
    const size_t period = weft_divide_up(AHEAD_BYTES, self->slice_bytes * (size_t)self->hier->size);
    return chunk > 0 && chunk % period == 0;
}

static weft_status start(const transfer_plan *self, const phase *const *phases, size_t which,
                         size_t chunk)
{
    stage_buffers *stage = &self->workspace->stages[which][chunk % 2];

    if (!phases[which] || chunk >= self->chunks)
        return WEFT_OK;
    weft_step_reset(&stage->step, (uint32_t)(FIRST_PART + 2 * chunk + which));
    if (self->has_sent_ahead && which == 0 && chunk == 0)
        return WEFT_OK;
    WEFT_TRY(phases[which]->start(self, stage, chunk));
    for (size_t i = 0; i < stage->step.count; i++)
        stage->step.fragments[i].is_synchronous = is_synchronous(self, chunk);
    weft_step_post(self->hier, &stage->step);
    return WEFT_OK;
}

static weft_status finish(const transfer_plan *self, const phase *const *phases, size_t which,
                          size_t chunk)
{
    stage_buffers *stage = &self->workspace->stages[which][chunk % 2];

    if (!phases[which] || chunk >= self->chunks)
        return WEFT_OK;
    WEFT_TRY(weft_step_wait(self->hier, &stage->step));
    return phases[which]->finish ? phases[which]->finish(self, stage, chunk) : WEFT_OK;
}

/* A chunk index before the first wraps around, and so lies past the last. */
static weft_status run(const transfer_plan *self, const phase *first, const phase *second)
{
    const phase *const phases[] = {first, second};

    for (size_t chunk = 0; chunk < self->chunks + 2; chunk++) {
        WEFT_TRY(start(self, phases, 0, chunk));
        WEFT_TRY(finish(self, phases, 0, chunk - 1));
        WEFT_TRY(start(self, phases, 1, chunk - 1));
        WEFT_TRY(finish(self, phases, 1, chunk - 2));
    }
    return WEFT_OK;
}

/* ---- From a call to its phases */

static size_t count_chunks(const transfer_plan *self, const weft_span *blocks)
{
    size_t longest = 0;

    for (int rank = 0; rank < self->hier->size; rank++)
        longest = weft_max(longest, blocks[rank].count);
    return weft_divide_up(longest, self->slice_bytes);
}

/* For a call with one block: splits it among the ranks, except those of a broadcast's root host. */
static const weft_span *split(const transfer_plan *self)
{
    const weft_hier_group *hier = self->hier;
    const int root_host_size =
        self->root_host < 0 ? 0 : weft_topology_local_size(&hier->topology, self->root_host);
    size_t index = 0;

    for (int rank = 0; rank < hier->size; rank++) {
        const weft_span part = hier->topology.host_of[rank] == self->root_host
                                   ? (weft_span){0, 0}
                                   : weft_span_part((weft_span){0, self->call->count}, index++,
                                                    (size_t)(hier->size - root_host_size));
        self->workspace->blocks[rank] =
            (weft_span){part.start * self->width, part.count * self->width};
    }
    return self->workspace->blocks;
}

static bool is_broadcast(const weft_call_shape *shape)
{
    return shape->senders == WEFT_THE_ROOT && !shape->scatters;
}

static void plan_broadcast(transfer_plan *self)
{
    weft_hier_group *hier = self->hier;
    const int root = self->call->root;

    self->root_host = hier->topology.host_of[root];
    self->blocks = split(self);
    self->chunks = count_chunks(self, self->blocks);
    self->own = self->call->dst + self->blocks[hier->rank].start;
    for (int rank = 0; rank < hier->size; rank++) {
        hier->sent[rank] = hier->rank == root ? self->blocks[rank] : (weft_span){0, 0};
        hier->received[rank] = rank == root ? self->blocks[hier->rank] : (weft_span){0, 0};
    }
}

/* Only an eager send may precede the check, since a peer that disagrees posts no receive. With
 * several ranks a host, the root need not be a leader, and most receivers are not. */
static bool sends_ahead(const weft_hier_group *hier, const weft_call *call)
{
    return is_broadcast(weft_shape_of(call)) && call->root == hier->rank && hier->is_flat &&
           hier->p2p->net.fragments.eager_bytes >= WEFT_FRAGMENT_BYTES;
}

static large_workspace *lay_out(const weft_hier_group *hier, weft_arena *arena)
{
    const size_t size = (size_t)hier->size, hosts = (size_t)hier->topology.hosts;
    const size_t slice_bytes =
        weft_min(weft_max(CHUNK_BYTES / size, MIN_SLICE_BYTES), WEFT_FRAGMENT_BYTES) /
        WEFT_CACHE_LINE * WEFT_CACHE_LINE;
    large_workspace measured, *self = weft_arena_take(arena, sizeof *self);
    large_workspace *into = self ? self : &measured;

    into->slice_bytes = slice_bytes;
    into->cache_bytes = weft_machine_cache_bytes() / (size_t)hier->local_size;
    into->blocks = weft_arena_take(arena, size * sizeof *into->blocks);
    into->offsets = weft_arena_take(arena, size * sizeof *into->offsets);
    into->starts = weft_arena_take(arena, (size_t)hier->local_size * sizeof *into->starts);
    for (size_t i = 0; i < 4; i++) {
        stage_buffers *stage = &into->stages[i / 2][i % 2];
        stage->step.fragments = weft_arena_take(arena, 2 * size * sizeof(weft_fragment));
        stage->step.local = &stage->local;
        stage->local.transfers =
            weft_arena_take(arena, 2 * (size_t)hier->local_size * sizeof(weft_transfer));
        stage->pack = weft_arena_take(arena, size * slice_bytes);
        /* Only a first phase reduces. */
        stage->incoming = weft_arena_take(arena, i < 2 ? hosts * slice_bytes : 0);
    }
    return self;
}

/* One allocation, whose pages cost nothing until a call needs them. */
static large_workspace *create_workspace(const weft_hier_group *hier)
{
    weft_arena arena = {0};

    lay_out(hier, &arena);
    return weft_arena_reserve_zeros(&arena, "a large collective's pieces") == WEFT_OK
               ? lay_out(hier, &arena)
               : NULL;
}

static weft_status ensure_workspace(weft_hier_group *hier)
{
    if (!hier->workspace && !(hier->workspace = create_workspace(hier)))
        return weft_monitor_fail(hier->monitor, WEFT_ERR_RESOURCE);
    return WEFT_OK;
}

static transfer_plan begin_plan(weft_hier_group *hier, const weft_call *call)
{
    transfer_plan self = {hier,
                          call,
                          hier->workspace,
                          weft_partial_of(hier, call),
                          weft_dtype_size(call->dtype),
                          .root_host = -1};

    self.slice_bytes = self.workspace->slice_bytes / self.form.width * self.width;
    return self;
}

weft_status weft_large_send_ahead(weft_hier_group *hier, const weft_call *call)
{
    if (!sends_ahead(hier, call))
        return WEFT_OK;
    WEFT_TRY(ensure_workspace(hier));

    transfer_plan self = begin_plan(hier, call);
    stage_buffers *stage = &self.workspace->stages[0][0];

    plan_broadcast(&self);
    weft_step_reset(&stage->step, FIRST_PART);
    WEFT_TRY(start_direct(&self, stage, 0));
    for (size_t i = 0; i < stage->step.count; i++)
        stage->step.fragments[i].may_fail = true; /* a rank that has refused may leave */
    weft_step_post(hier, &stage->step);
    return weft_step_wait(hier, &stage->step);
}

weft_status weft_large_run(weft_hier_group *hier, const weft_call *call)
{
    WEFT_TRY(ensure_workspace(hier));

    const weft_call_shape *shape = weft_shape_of(call);
    const weft_span *sent = hier->sent, *received = hier->received;
    transfer_plan self = begin_plan(hier, call);

    if (is_broadcast(shape)) {
        plan_broadcast(&self);
        self.has_sent_ahead = sends_ahead(hier, call);
        return run(&self, &direct, &all_gather);
    }
    if (!shape->reduces && (shape->scatters || shape->receivers == WEFT_THE_ROOT)) {
        self.slice_bytes = WEFT_FRAGMENT_BYTES;
        self.chunks = weft_max(count_chunks(&self, sent), count_chunks(&self, received));
        return run(&self, &direct, NULL);
    }
    self.blocks = shape->scatters ? sent : shape->gathers ? received : split(&self);
    self.chunks = count_chunks(&self, self.blocks);
    if (shape->gathers) {
        self.own = call->src;
        return run(&self, &all_gather, NULL);
    }
    if (weft_participants_include(shape->receivers, call, hier->rank))
        self.own = self.result = call->dst + (shape->scatters ? 0 : self.blocks[hier->rank].start);
    return run(&self, &reduce_scatter,
               shape->scatters                     ? NULL
               : shape->receivers == WEFT_THE_ROOT ? &gather_to_root
                                                   : &all_gather);
}
