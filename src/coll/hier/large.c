/* The data of a large collective, once the ranks agree on the call.
 *
 * Every rank owns a block, and has a deputy on each other host. Three phases make all calls:
 *
 *   sum     Each host reduces a block at its owner's deputy, which sends that to the owner.
 *   spread  Each owner sends its block to its deputies, which share it within their hosts.
 *   deal    Ranks send blocks straight to each other, since each has one receiver anyway.
 *
 * So a block crosses to or from a host once, which is what a ring moves, and all of a host's ranks
 * share that work. Blocks move piece by piece, and a call's second phase starts on a piece while
 * its first works on the next:
 *
 *   all-reduce  sum, spread     reduce-scatter  sum
 *   reduce      sum, deal       all-gather      spread
 *   broadcast   deal, spread    all others      deal */
#include "coll/hier/collectives.h"

#include "base/machine.h"
#include "coll/hier/partial.h"

#include <stdlib.h>
#include <string.h>

enum {
    /* A piece has a lane's worth of each block. */
    PIECE_BYTES = 8 << 20,
    LEAST_LANE_BYTES = 32 << 10,
    MOST_LANE_BYTES = 1 << 20,
    /* The parts that records.c uses come first. */
    FIRST_PART = 32,
};

/* What one phase needs for one piece. Each phase has two, and fills them in turn. */
typedef struct bay {
    weft_fragment *fragments;
    size_t receives, count;
    uint32_t part;
    char *pack;      /* a lane for each rank: the windows of the blocks, deputy by deputy */
    char *inbox;     /* a lane for each host */
    const char *own; /* this host's term of the sum */
} bay;

/* A group's working space, kept from call to call. */
typedef struct workshop {
    bay bays[2][2]; /* by phase, then by the piece's parity */
    size_t pair_buffer_bytes;
    size_t cache_bytes; /* this rank's share */
    weft_span blocks[WEFT_MAX_RANKS];
    size_t places[WEFT_MAX_RANKS]; /* in a pack, by rank */
} workshop;

typedef struct job {
    weft_hier_group *hier;
    const weft_call *call;
    workshop *shop;
    weft_partial form;
    size_t width;            /* of the call's elements */
    size_t lane, pieces;     /* bytes of a block in a piece, and their number */
    const weft_span *blocks; /* by owner: in src for a sum, in dst for a spread */
    const char *own;         /* this rank's block, to spread */
    char *result;            /* of its block's sum; NULL: it is only passed on */
    int informed_host;       /* has a broadcast's root, so it needs no blocks; or -1 */
} job;

typedef struct phase {
    weft_status (*start)(const job *self, bay *at, size_t piece);
    weft_status (*finish)(const job *self, bay *at, size_t piece); /* optional */
} phase;

static weft_span window(const job *self, weft_span block, size_t piece)
{
    return weft_span_window(block, piece * self->lane, self->lane);
}

/* The bytes that a piece of the rank's block has on its way. */
static size_t bytes_of(const job *self, const weft_partial *form, int rank, size_t piece)
{
    return window(self, self->blocks[rank], piece).count / self->width *
           (form ? form->width : self->width);
}

static void copy_to_dst(const job *self, weft_span part, const char *from)
{
    char *to = self->call->dst + part.start;

    if (part.count == 0 || to == from)
        return;
    if (self->pieces * self->lane * (size_t)self->hier->size > self->shop->cache_bytes)
        self->hier->kernels->copy_non_temporal(to, from, part.count);
    else
        memcpy(to, from, part.count);
}

/* Receives must be added before sends. */
static void add_send(bay *at, int peer, const char *data, size_t bytes)
{
    if (bytes > 0)
        at->fragments[at->count++] = (weft_fragment){
            .label.part = at->part, .peer = peer, .data = (char *)data, .bytes = bytes};
}

static void add_receive(bay *at, int peer, char *data, size_t bytes)
{
    add_send(at, peer, data, bytes);
    at->receives = at->count;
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

static bool acts_for(const weft_hier_group *hier, int rank)
{
    return weft_topology_rail_peer(&hier->topology, hier->host, rank) == hier->rank;
}

/* Sets the places in a pack, and the bytes of each deputy's part of it in the turn's counts.
 * Returns where this rank's part starts. */
static size_t lay_out_pack(const job *self, const weft_partial *form, size_t piece)
{
    weft_hier_group *hier = self->hier;
    size_t starts[WEFT_MAX_RANKS], end = 0;

    memset(hier->turn.counts, 0, (size_t)hier->local_size * sizeof *hier->turn.counts);
    for (int rank = 0; rank < hier->size; rank++) {
        int64_t *count = &hier->turn.counts[hier->topology.local_rank[rank] % hier->local_size];
        self->shop->places[rank] = (size_t)*count;
        *count += (int64_t)bytes_of(self, form, rank, piece);
    }
    for (int i = 0; i < hier->local_size; end += (size_t)hier->turn.counts[i++])
        starts[i] = end;
    for (int rank = 0; rank < hier->size; rank++)
        self->shop->places[rank] += starts[hier->topology.local_rank[rank] % hier->local_size];
    return starts[hier->topology.local_rank[hier->rank]];
}

/* ---- Sum */

static weft_status sum_within_host(const job *self, bay *at, size_t piece)
{
    weft_hier_group *hier = self->hier;
    const weft_partial *form = &self->form;
    char *mine = at->pack + lay_out_pack(self, form, piece);

    for (int rank = 0; rank < hier->size; rank++) {
        const weft_span part = window(self, self->blocks[rank], piece);
        weft_partial_make(form, at->pack + self->shop->places[rank], self->call->src + part.start,
                          part.count / self->width);
    }
    if (hier->local_size == 1)
        return WEFT_OK;
    for (int i = 0; i < hier->local_size; i++)
        hier->turn.counts[i] /= (int64_t)weft_dtype_size(form->dtype);
    return weft_host_step(hier,
                          (weft_call){WEFT_CALL_REDUCE_SCATTER_V, form->dtype, form->op,
                                      .src = at->pack, .dst = mine, .table = hier->turn.counts,
                                      .table_count = (size_t)hier->local_size});
}

static weft_status start_sum(const job *self, bay *at, size_t piece)
{
    weft_hier_group *hier = self->hier;
    const bool packs = hier->local_size > 1 || !self->form.is_plain;

    if (packs)
        WEFT_TRY(sum_within_host(self, at, piece));
    for (int i = 1; i < hier->topology.hosts; i++)
        add_receive(at, weft_topology_rail_peer(&hier->topology, host_after(hier, i), hier->rank),
                    at->inbox + (size_t)host_after(hier, i) * self->shop->pair_buffer_bytes,
                    bytes_of(self, &self->form, hier->rank, piece));
    for (int i = 0; i < hier->size; i++) {
        const int owner = rank_after(hier, i);
        const char *term = packs ? at->pack + self->shop->places[owner]
                                 : self->call->src + window(self, self->blocks[owner], piece).start;
        if (owner == hier->rank)
            at->own = term;
        else if (acts_for(hier, owner))
            add_send(at, owner, term, bytes_of(self, &self->form, owner, piece));
    }
    return WEFT_OK;
}

/* A result that is only passed on waits in the second phase's bay. */
static char *result_of(const job *self, size_t piece)
{
    return self->result ? self->result + piece * self->lane : self->shop->bays[1][piece % 2].pack;
}

static weft_status finish_sum(const job *self, bay *at, size_t piece)
{
    weft_hier_group *hier = self->hier;
    const size_t count = bytes_of(self, NULL, hier->rank, piece) / self->width;

    for (int host = 0; host < hier->topology.hosts; host++)
        hier->turn.terms[host] =
            host == hier->host ? at->own : at->inbox + (size_t)host * self->shop->pair_buffer_bytes;
    if (count > 0)
        weft_partial_finish(&self->form, result_of(self, piece), hier->turn.terms,
                            (size_t)hier->topology.hosts, count);
    return WEFT_OK;
}

/* ---- Spread */

static weft_status start_spread(const job *self, bay *at, size_t piece)
{
    weft_hier_group *hier = self->hier;
    const size_t own_bytes = bytes_of(self, NULL, hier->rank, piece);
    const char *own = own_bytes > 0 ? self->own + piece * self->lane : NULL;

    if (hier->host == self->informed_host)
        return WEFT_OK;
    if (hier->local_size > 1)
        lay_out_pack(self, NULL, piece);
    for (int owner = 0; owner < hier->size; owner++) {
        const weft_span part = window(self, self->blocks[owner], piece);
        char *place = hier->local_size > 1 ? at->pack + self->shop->places[owner]
                                           : self->call->dst + part.start;
        if (owner != hier->rank && acts_for(hier, owner))
            add_receive(at, owner, place, part.count);
    }
    for (int i = 1; i < hier->topology.hosts; i++)
        if (host_after(hier, i) != self->informed_host)
            add_send(at, weft_topology_rail_peer(&hier->topology, host_after(hier, i), hier->rank),
                     own, own_bytes);
    if (own && hier->local_size > 1)
        memcpy(at->pack + self->shop->places[hier->rank], own, own_bytes);
    else if (own)
        copy_to_dst(self, window(self, self->blocks[hier->rank], piece), own);
    return WEFT_OK;
}

/* On the root's host, a broadcast keeps pace with the pieces that leave it. */
static weft_status broadcast_within_host(const job *self, size_t piece)
{
    const weft_call *call = self->call;
    const weft_span part = weft_span_part((weft_span){0, call->count}, piece, self->pieces);
    char *data = call->dst + part.start * self->width;

    return weft_host_step(self->hier,
                          (weft_call){WEFT_CALL_BROADCAST, call->dtype,
                                      .root = self->hier->topology.local_rank[call->root],
                                      .src = data, .dst = data, .count = part.count});
}

static weft_status finish_spread(const job *self, bay *at, size_t piece)
{
    weft_hier_group *hier = self->hier;

    if (hier->local_size == 1)
        return WEFT_OK;
    if (hier->host == self->informed_host)
        return broadcast_within_host(self, piece);
    const char *mine = at->pack + lay_out_pack(self, NULL, piece);
    WEFT_TRY(weft_host_step(hier, (weft_call){WEFT_CALL_ALL_GATHER_V, WEFT_BYTES, .src = mine,
                                              .dst = at->pack, .table = hier->turn.counts,
                                              .table_count = (size_t)hier->local_size}));
    for (int owner = 0; owner < hier->size; owner++)
        copy_to_dst(self, window(self, self->blocks[owner], piece),
                    at->pack + self->shop->places[owner]);
    return WEFT_OK;
}

/* ---- Deal: the turn's spans, or for `reduce`, each sum to the root */

static weft_status start_deal(const job *self, bay *at, size_t piece)
{
    const weft_hier_group *hier = self->hier;
    const weft_call *call = self->call;

    for (int i = 1; i < hier->size; i++) {
        const int peer = rank_after(hier, hier->size - i);
        const weft_span part = window(self, hier->turn.received[peer], piece);
        add_receive(at, peer, call->dst + part.start, part.count);
    }
    for (int i = 1; i < hier->size; i++) {
        const weft_span part = window(self, hier->turn.sent[rank_after(hier, i)], piece);
        add_send(at, rank_after(hier, i), call->src + part.start, part.count);
    }
    return WEFT_OK;
}

static weft_status finish_deal(const job *self, bay *at, size_t piece)
{
    const weft_hier_group *hier = self->hier;
    const weft_span from = window(self, hier->turn.sent[hier->rank], piece),
                    to = window(self, hier->turn.received[hier->rank], piece);

    (void)at;
    copy_to_dst(self, to, self->call->src + from.start);
    return WEFT_OK;
}

static weft_status start_hand_in(const job *self, bay *at, size_t piece)
{
    const weft_hier_group *hier = self->hier;
    const int root = self->call->root;

    if (hier->rank != root)
        add_send(at, root, result_of(self, piece), bytes_of(self, NULL, hier->rank, piece));
    for (int owner = 0; hier->rank == root && owner < hier->size; owner++) {
        const weft_span part = window(self, self->blocks[owner], piece);
        if (owner != root)
            add_receive(at, owner, self->call->dst + part.start, part.count);
    }
    return WEFT_OK;
}

static const phase sum = {start_sum, finish_sum}, spread = {start_spread, finish_spread},
                   deal = {start_deal, finish_deal}, hand_in = {start_hand_in, NULL};

/* ---- The pipeline */

static weft_status start(const job *self, const phase *const *phases, size_t which, size_t piece)
{
    bay *at = &self->shop->bays[which][piece % 2];

    if (!phases[which] || piece >= self->pieces)
        return WEFT_OK;
    at->receives = at->count = 0;
    at->part = (uint32_t)(FIRST_PART + 2 * piece + which);
    WEFT_TRY(phases[which]->start(self, at, piece));
    weft_turn_post(self->hier, at->fragments, at->receives, at->count);
    return WEFT_OK;
}

static weft_status finish(const job *self, const phase *const *phases, size_t which, size_t piece)
{
    bay *at = &self->shop->bays[which][piece % 2];

    if (!phases[which] || piece >= self->pieces)
        return WEFT_OK;
    WEFT_TRY(weft_net_await(self->hier, at->fragments, at->count));
    return phases[which]->finish ? phases[which]->finish(self, at, piece) : WEFT_OK;
}

/* A piece before the first wraps around, and so lies past the last. */
static weft_status run(const job *self, const phase *first, const phase *second)
{
    const phase *const phases[] = {first, second};

    for (size_t piece = 0; piece < self->pieces + 2; piece++) {
        WEFT_TRY(start(self, phases, 0, piece));
        WEFT_TRY(finish(self, phases, 0, piece - 1));
        WEFT_TRY(start(self, phases, 1, piece - 1));
        WEFT_TRY(finish(self, phases, 1, piece - 2));
    }
    return WEFT_OK;
}

/* ---- From a call to its phases */

static size_t count_pieces(const job *self, const weft_span *blocks)
{
    size_t longest = 0;

    for (int rank = 0; rank < self->hier->size; rank++)
        longest = weft_max(longest, blocks[rank].count);
    return weft_divide_up(longest, self->lane);
}

/* For a call with one block: splits that among the ranks, except those of the informed host. */
static const weft_span *split(const job *self)
{
    const weft_hier_group *hier = self->hier;
    const int informed = self->informed_host < 0
                             ? 0
                             : weft_topology_local_size(&hier->topology, self->informed_host);
    size_t index = 0;

    for (int rank = 0; rank < hier->size; rank++) {
        const weft_span part = hier->topology.host_of[rank] == self->informed_host
                                   ? (weft_span){0, 0}
                                   : weft_span_part((weft_span){0, self->call->count}, index++,
                                                    (size_t)(hier->size - informed));
        self->shop->blocks[rank] = (weft_span){part.start * self->width, part.count * self->width};
    }
    return self->shop->blocks;
}

static weft_status run_broadcast(job *self)
{
    weft_hier_group *hier = self->hier;
    const int root = self->call->root;

    for (int rank = 0; rank < hier->size; rank++) {
        hier->turn.sent[rank] = hier->rank == root ? self->blocks[rank] : (weft_span){0, 0};
        hier->turn.received[rank] = rank == root ? self->blocks[hier->rank] : (weft_span){0, 0};
    }
    return run(self, &deal, &spread);
}

/* One allocation, whose pages cost nothing until a call needs them. */
static workshop *build_workshop(const weft_hier_group *hier)
{
    const size_t size = (size_t)hier->size, fragments = 2 * size * sizeof(weft_fragment);
    const size_t lane = weft_min(weft_max(PIECE_BYTES / size, LEAST_LANE_BYTES), MOST_LANE_BYTES) /
                        WEFT_CACHE_LINE * WEFT_CACHE_LINE;
    const size_t head = weft_round_up(sizeof(workshop) + 4 * fragments, WEFT_CACHE_LINE);
    workshop *shop = weft_calloc(head + (4 * size + 2 * (size_t)hier->topology.hosts) * lane,
                                 "a large collective's pieces");

    if (!shop)
        return NULL;
    char *packs = (char *)shop + head, *inboxes = packs + 4 * size * lane;
    shop->pair_buffer_bytes = lane;
    shop->cache_bytes = weft_machine_cache_bytes() / (size_t)hier->local_size;
    for (size_t i = 0; i < 4; i++)
        shop->bays[i / 2][i % 2] =
            (bay){.fragments = (weft_fragment *)(shop + 1) + i * 2 * size,
                  .pack = packs + i * size * lane,
                  .inbox = inboxes + i % 2 * (size_t)hier->topology.hosts * lane};
    return shop;
}

static weft_status move(weft_hier_group *hier, const weft_call *call)
{
    const weft_call_shape *shape = weft_shape_of(call);
    job self = {hier,
                call,
                hier->turn.workshop,
                weft_partial_of(hier, call),
                weft_dtype_size(call->dtype),
                .informed_host = -1};
    const weft_span *sent = hier->turn.sent, *received = hier->turn.received;

    self.lane = self.shop->pair_buffer_bytes / self.form.width * self.width;
    if (!shape->reduces && (shape->scatters || shape->receivers == WEFT_THE_ROOT)) {
        self.lane = WEFT_FRAGMENT_BYTES;
        self.pieces = weft_max(count_pieces(&self, sent), count_pieces(&self, received));
        return run(&self, &deal, NULL);
    }
    if (shape->senders == WEFT_THE_ROOT)
        self.informed_host = hier->topology.host_of[call->root];
    self.blocks = shape->scatters ? sent : shape->gathers ? received : split(&self);
    self.pieces = count_pieces(&self, self.blocks);
    if (shape->gathers) {
        self.own = call->src;
        return run(&self, &spread, NULL);
    }
    if (weft_participants_include(shape->receivers, call, hier->rank))
        self.own = self.result = call->dst + (shape->scatters ? 0 : self.blocks[hier->rank].start);
    if (!shape->reduces)
        return run_broadcast(&self);
    return run(&self, &sum,
               shape->scatters                     ? NULL
               : shape->receivers == WEFT_THE_ROOT ? &hand_in
                                                   : &spread);
}

weft_status weft_bulk_move(weft_hier_group *hier, const weft_call *call)
{
    if (!hier->turn.workshop && !(hier->turn.workshop = build_workshop(hier)))
        return weft_net_fail(hier, WEFT_ERR_RESOURCE);
    return move(hier, call);
}
