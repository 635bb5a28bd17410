#include "coll/shm/rounds.h"

#include "base/inlining.h"
#include "call/diagnostics.h"

#include <stdio.h>

static bool is_missing(const void *context, int rank)
{
    const weft_board *board = context;
    const uint64_t round = board->round - board->ahead;
    weft_slot *slot = weft_segment_slot(board->peers->segment, rank, round);
    return atomic_load_explicit(&slot->round, memory_order_acquire) < round;
}

bool weft_board_is_settled(weft_board *board)
{
    while (board->arrived < board->size &&
           (board->arrived == board->rank || !is_missing(board, board->arrived)))
        board->arrived++;
    return board->arrived == board->size;
}

static weft_poll poll_round(void *context)
{
    weft_board *board = context;
    const bool over = weft_board_is_settled(board) || weft_peers_stopping(board->peers);
    return over ? WEFT_POLL_DONE : WEFT_POLL_IDLE;
}

/* A part's call is a step of its whole's. */
static weft_hop hop_of(const weft_board *board)
{
    const weft_whole *whole = board->peers->whole;
    const uint64_t running = whole ? atomic_load(whole->running) : 0;
    weft_hop hop = weft_hop_of(board->call);

    hop.kind = running != 0 ? running & 0xff : hop.kind;
    return hop;
}

/* The flag is read after the death is seen, so a rank may exit right after its last call. */
static weft_status watch_round(void *context)
{
    const weft_board *board = context;

    for (int rank = board->arrived; rank < board->size; rank++) {
        if (is_missing(board, rank) &&
            (weft_peers_is_closing(board->peers, rank) || weft_peers_is_gone(board->peers, rank)) &&
            is_missing(board, rank)) {
            const weft_text call = weft_name_call(board->call);
            return weft_peers_lose(board->peers, rank, call.chars);
        }
    }
    weft_node_publish_wait(board->peers->node, WEFT_IN_COLLECTIVE, hop_of(board), is_missing,
                           board);
    return WEFT_OK;
}

static weft_status abandon_round(weft_board *board, weft_status status)
{
    const weft_text call = weft_name_call(board->call);

    if (status != WEFT_OK)
        return weft_peers_give_up(board->peers, status, call.chars, board->call->timeout_ms,
                                  is_missing, board);
    const weft_text self = weft_peers_name(board->peers, board->rank);
    /* The wait was stopped. Unless the group is broken already, this rank is leaving it. */
    weft_describe("%s destroyed its group during %s", self.chars, call.chars);
    weft_blame_self(board->peers->node, WEFT_ERR_PEER_LOST);
    return weft_peers_break(board->peers, WEFT_ERR_PEER_LOST);
}

WEFT_SLOW_PATH static weft_status await_stragglers(weft_board *board)
{
    weft_status status = weft_wait(&(weft_waiter){.poll = poll_round,
                                                  .watch = watch_round,
                                                  .context = board,
                                                  .bell = &board->peers->commons->bell,
                                                  .timeout_ms = board->call->timeout_ms,
                                                  .for_peer = true});
    if (status != WEFT_OK || !weft_board_is_settled(board))
        status = abandon_round(board, status);
    weft_node_end_wait(board->peers->node, WEFT_IN_COLLECTIVE);
    return status;
}

static weft_status await_round(weft_board *board)
{
    return weft_board_is_settled(board) ? WEFT_OK : await_stragglers(board);
}

static weft_header *next_header(const weft_board *board)
{
    return &weft_segment_slot(board->peers->segment, board->rank, board->round + 1)->header;
}

static void publish(weft_board *board)
{
    weft_slot *slot = weft_segment_slot(board->peers->segment, board->rank, ++board->round);
    atomic_store_explicit(&slot->round, board->round, memory_order_release);
    board->arrived = 0;
}

/* Only a rank that sees the round complete rings the bell. Sleepers need no earlier call, and the
 * fence in ringing would hold up the reading of the other flags. */
static weft_status take_part(weft_board *board)
{
    publish(board);
    WEFT_TRY(await_round(board));
    weft_bell_ring(&board->peers->commons->bell);
    return WEFT_OK;
}

weft_status weft_board_begin(weft_board *board, const weft_call *call)
{
    board->call = call;
    board->compared = false;
    WEFT_TRY(weft_peers_check(board->peers));
    weft_peers_note_call(board->peers, call->kind, call->sequence);
    return board->arrived == board->size ? WEFT_OK : await_stragglers(board);
}

WEFT_SLOW_PATH void weft_board_refuse(weft_board *board, const char *refusal)
{
    snprintf(weft_board_outgoing(board, WEFT_MESSAGE_BYTES), WEFT_MESSAGE_BYTES, "%s", refusal);
    *next_header(board) = (weft_header){.kind = WEFT_CALL_REFUSED};
    publish(board);
    weft_bell_ring(&board->peers->commons->bell);
}

/* The usual case, in few instructions. The digests of all_to_all_v must cancel instead. */
static bool all_headers_are(const weft_board *board, const weft_header *header)
{
    for (int rank = 0; rank < board->size; rank++) {
        const weft_slot *slot = weft_segment_slot(board->peers->segment, rank, board->round);
        if (rank != board->rank && memcmp(&slot->header, header, sizeof *header) != 0)
            return false;
    }
    return header->kind != WEFT_CALL_ALL_TO_ALL_V;
}

weft_status weft_board_exchange(weft_board *board)
{
    if (board->compared) {
        WEFT_TRY(weft_peers_check(board->peers));
        return take_part(board);
    }
    board->compared = true;
    weft_header *header = next_header(board);
    *header = weft_header_of(board->call, board->rank, board->size);
    WEFT_TRY(take_part(board));
    return all_headers_are(board, header) ? WEFT_OK : weft_board_compare(board);
}

weft_status weft_board_run_ahead(weft_board *board)
{
    WEFT_TRY(weft_peers_check(board->peers));
    publish(board);
    weft_bell_ring(&board->peers->commons->bell);
    board->ahead = true;
    const weft_status status = await_round(board);
    board->ahead = false;
    board->arrived = 0;
    return status;
}

void weft_board_open(weft_board *board, weft_peers *peers, const weft_kernels *kernels)
{
    board->peers = peers;
    board->kernels = kernels;
    board->copier = weft_copier_for(kernels, peers->size);
    board->rank = peers->rank;
    board->size = peers->size;
}
