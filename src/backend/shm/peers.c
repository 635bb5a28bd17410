#include "backend/shm/peers.h"

#include "base/process.h"

#include <inttypes.h>
#include <string.h>

/* Leaves room in a message for the count of those not named. */
enum { LONGEST_LIST = WEFT_MESSAGE_BYTES - 128 };

void weft_peers_enter(weft_peers *peers, weft_segment *segment)
{
    weft_member *self = &segment->commons->members[peers->rank];

    peers->segment = segment;
    peers->commons = segment->commons;
    if (sched_getaffinity(0, sizeof self->cores, &self->cores) != 0)
        memset(&self->cores, 0xff, sizeof self->cores); /* more cores than the set holds */
    atomic_store(&self->presence, WEFT_PRESENT);
}

void weft_peers_depart(weft_peers *peers)
{
    if (!peers->segment)
        return;
    atomic_store(&peers->commons->members[peers->rank].presence, WEFT_DEPARTED);
    weft_segment_release(peers->segment);
    peers->segment = NULL;
    peers->commons = NULL;
}

weft_status weft_peers_check(const weft_peers *peers)
{
    const int breaker = atomic_load(&peers->commons->breaker);
    return breaker == 0 ? WEFT_OK : weft_error_raise(&peers->commons->members[breaker - 1].cause);
}

weft_status weft_peers_break(weft_peers *peers, weft_status status)
{
    weft_commons *commons = peers->commons;
    int nobody = 0;

    /* The cause is whole before anyone is pointed to it, even if this process dies in between. */
    weft_process_lock();
    if (!peers->has_cause)
        weft_error_keep(&commons->members[peers->rank].cause, status);
    peers->has_cause = true;
    weft_process_unlock();
    if (atomic_compare_exchange_strong(&commons->breaker, &nobody, peers->rank + 1)) {
        weft_bell_ring(&commons->bell);
        for (int rank = 0; rank < peers->size; rank++)
            weft_bell_ring(&commons->members[rank].doorbell);
    }
    return weft_peers_check(peers);
}

bool weft_peers_is_gone(const weft_peers *peers, int rank)
{
    const weft_presence presence = atomic_load(&peers->commons->members[rank].presence);
    return presence == WEFT_DEPARTED ||
           (presence == WEFT_PRESENT && !weft_segment_is_held(peers->segment, rank));
}

void weft_peers_name(const weft_peers *peers, int rank, weft_text *text)
{
    weft_text_add(text, "rank %d", rank);
    if (peers->job_ranks[rank] != rank)
        weft_text_add(text, " (rank %d of the job)", peers->job_ranks[rank]);
}

static void add_last_call(const weft_peers *peers, int rank, weft_text *text)
{
    const uint64_t call = atomic_load(&peers->commons->members[rank].last_call);

    weft_text_add(text, " (last call: %s", weft_call_shapes[call & 0xff].name);
    if (call >> 8 != 0)
        weft_text_add(text, " #%" PRIu64, call >> 8);
    weft_text_add(text, ")");
}

weft_status weft_peers_lose(weft_peers *peers, int rank, const char *during)
{
    const bool departed = atomic_load(&peers->commons->members[rank].presence) == WEFT_DEPARTED;
    weft_text text = {""};

    weft_peers_name(peers, rank, &text);
    weft_text_add(&text, " %s, but ", departed ? "destroyed its group" : "died or exited");
    weft_peers_name(peers, peers->rank, &text);
    weft_text_add(&text, " needed it in %s", during);
    return weft_peers_break(peers, weft_fail(WEFT_ERR_PEER_LOST, "%s", text.chars));
}

weft_status weft_peers_give_up(weft_peers *peers, weft_status status, const char *during,
                               uint64_t timeout_ms, bool (*is_late)(const void *context, int rank),
                               const void *context)
{
    weft_text text = {""};
    int named = 0, unnamed = 0;

    if (weft_peers_broken(peers) && status != WEFT_ERR_INTERRUPTED)
        return weft_peers_check(peers);
    weft_peers_name(peers, peers->rank, &text);
    if (status == WEFT_ERR_INTERRUPTED) {
        weft_text_add(&text, " was interrupted in %s", during);
        weft_peers_break(peers, weft_fail(WEFT_ERR_ABORTED, "%s", text.chars));
        return weft_fail(status, "%s", text.chars);
    }
    weft_text_add(&text, " timed out in %s (its timeout is %g s), waiting for", during,
                  (double)timeout_ms / 1000);
    for (int rank = 0; rank < peers->size; rank++) {
        if (!is_late(context, rank))
            continue;
        if (strlen(text.chars) > LONGEST_LIST) {
            unnamed++;
            continue;
        }
        weft_text_add(&text, named++ > 0 ? ", " : " ");
        weft_peers_name(peers, rank, &text);
        if (atomic_load(&peers->commons->members[rank].presence) == WEFT_ABSENT)
            weft_text_add(&text, " (never arrived)");
        else
            add_last_call(peers, rank, &text);
    }
    if (named == 0)
        weft_text_add(&text, " a rank that arrived just too late");
    if (unnamed > 0)
        weft_text_add(&text, " and %d more", unnamed);
    return weft_peers_break(peers, weft_fail(status, "%s", text.chars));
}
