#include "group/pairing.h"

#include "base/scratch.h"
#include "call/diagnostics.h"
#include "group/order.h"

#include <inttypes.h>
#include <stdlib.h>

/* A rank that waits for a callback proposes again after a pause, in case its peers' proposals have
 * changed. The longest pause lets weft_wait check for an interrupt. */
enum { LONGEST_PAUSE_MS = 64 };

uint64_t weft_pairing_signature(const weft_call *call)
{
    const uint64_t parts[] = {call->kind, call->dtype | call->type_name, call->op,
                              (uint64_t)call->root, call->count};
    uint64_t hash = 0;

    for (size_t i = 0; i < WEFT_COUNT_OF(parts); i++)
        hash = weft_hash(hash, parts[i]);
    return hash;
}

/* Outside callbacks, every later call is also queued later, on every rank. */
bool weft_pairing_is_certain(const weft_group *group, const weft_serial_entry *entry)
{
    return group->size == 1 || (entry->origin.depth == 0 && weft_serial_locate(entry).is_first);
}

weft_status weft_pairing_try(weft_group *group, weft_call *call, const weft_serial_entry *entry)
{
    const uint64_t unique_origin = (uint64_t)group->rank + 1;

    /* A refusal reads no headers, so it cannot detect a wrong pairing, and a compound operation may
     * become a refusal. Both therefore make the ranks agree first. */
    if ((call->refusal || call->compound_op) && !weft_pairing_is_certain(group, entry))
        return group->backend->run(
            group->state, &(weft_call){.kind = call->compound_op ? call->kind : WEFT_CALL_BARRIER,
                                       .origin = unique_origin,
                                       .sequence = call->sequence,
                                       .timeout_ms = call->timeout_ms,
                                       .awaited = call->awaited});
    if (group->size > 1 && entry->origin.depth > 0) {
        const weft_serial_position position = weft_serial_locate(entry);
        call->origin = position.is_first_of_origin ? position.origin : unique_origin;
    }
    const weft_status status = weft_group_run(group, call);
    call->origin = 0;
    return status;
}

typedef struct proposal {
    uint64_t origin, signature;
    uint16_t is_first_of_origin, is_first, is_overtaken, unused;
} proposal;

/* `entry` belongs to `call`, or to a queued call. */
static weft_status exchange_proposals(weft_group *group, const weft_call *call,
                                      const weft_serial_entry *entry, proposal *proposals)
{
    const weft_serial_position position = weft_serial_locate(entry);
    const proposal own = {position.origin,
                          entry->is_listed ? entry->signature : weft_pairing_signature(call),
                          position.is_first_of_origin,
                          position.is_first,
                          position.is_overtaken,
                          0};

    return group->backend->run(group->state, &(weft_call){.kind = WEFT_CALL_ALL_GATHER,
                                                          .dtype = WEFT_BYTES,
                                                          .src = (const char *)&own,
                                                          .dst = (char *)proposals,
                                                          .count = sizeof own,
                                                          .sequence = call->sequence,
                                                          .timeout_ms = call->timeout_ms,
                                                          .awaited = call->awaited});
}

typedef struct summary {
    bool same_origin, same_signature;
    int not_first, overtaken, not_overtaken; /* each the lowest such rank, or -1 */
} summary;

static summary summarize(const proposal *proposals, int size)
{
    summary found = {true, true, -1, -1, -1};

    for (int rank = size - 1; rank >= 0; rank--) {
        found.same_origin &=
            proposals[rank].is_first_of_origin && proposals[rank].origin == proposals[0].origin;
        found.same_signature &= proposals[rank].signature == proposals[0].signature;
        if (!proposals[rank].is_first)
            found.not_first = rank;
        *(proposals[rank].is_overtaken ? &found.overtaken : &found.not_overtaken) = rank;
    }
    return found;
}

/* If a call overtook the callback on some ranks only, that call may have paired with the callback's
 * call on the others. Its result has been delivered, so the group must break. Calls with different
 * signatures fail by themselves. */
static weft_status check_overtaking(weft_group *group, const weft_call *call, summary found)
{
    if (found.overtaken < 0 || found.not_overtaken < 0 || !found.same_signature)
        return WEFT_OK;
    return group->backend->abort(
        group->state,
        weft_fail(WEFT_ERR_MISMATCH,
                  "collective #%" PRIu64 " cannot be ordered: %s made it from a callback that a "
                  "later collective of the same size had overtaken, and %s did not, so earlier "
                  "results may be wrong; make it from the same function on every rank, or wait "
                  "for the callback before the next collective",
                  call->sequence, weft_group_name(group, found.overtaken).chars,
                  weft_group_name(group, found.not_overtaken).chars));
}

static weft_status time_out(weft_group *group, const weft_call *call, int late)
{
    weft_describe("%s timed out in %s (its timeout is %g s), waiting for a callback of %s's that "
                  "was attached before that call and may still make a collective; let it return "
                  "first, or make the call on every rank from one function that no such callback "
                  "uses",
                  weft_group_name(group, group->rank).chars, weft_name_call(call).chars,
                  (double)call->timeout_ms / 1000, weft_group_name(group, late).chars);
    group->backend->explain(group->state, WEFT_ERR_TIMEOUT);
    return group->backend->abort(group->state, WEFT_ERR_TIMEOUT);
}

static bool awaits_callback(const void *proposals, int rank)
{
    return !((const proposal *)proposals)[rank].is_first;
}

/* No exchange of proposals lasts long enough to publish its wait, so a chain of waits would end at
 * this rank. The wait for a peer's callback therefore gets a node of its own, on first use. */
static void publish_wait(weft_group *group, const weft_call *call, const proposal *proposals,
                         weft_node **node)
{
    if (!proposals[group->rank].is_first) {
        if (*node)
            weft_node_end_wait(*node, WEFT_IN_COLLECTIVE);
        return;
    }
    if (!*node) {
        if (!(*node = calloc(1, sizeof **node)))
            return;
        weft_node_add(*node, &(weft_node_setup){.owner = &group->owner,
                                                .group = group->report->group,
                                                .rank = group->rank,
                                                .size = group->size,
                                                .job_ranks = group->job_ranks,
                                                .report = group->report,
                                                .machine_ranks = group->size});
    }
    weft_node_publish_wait(*node, WEFT_IN_COLLECTIVE, weft_hop_of(call), awaits_callback,
                           proposals);
}

/* Gives the earlier callbacks time to call or to return. */
static weft_status pause_for_callbacks(weft_group *group, const weft_call *call, uint64_t changes,
                                       uint64_t pause_ms)
{
    const char *operation = weft_shape_of(call)->name;
    const weft_status open =
        weft_stream_check_open(atomic_load(&group->streams[WEFT_FOR_COLLECTIVES]));

    if (open != WEFT_OK)
        return weft_group_break(group, operation, open);
    weft_serial_yield(group);
    if (weft_serial_await_change(changes, pause_ms) != WEFT_ERR_INTERRUPTED)
        return WEFT_OK;
    return weft_group_fail_call(group, operation, WEFT_ERR_INTERRUPTED);
}

static weft_status agree(weft_group *group, const weft_call *call, weft_serial_entry *entry,
                         proposal *proposals, weft_node **node, weft_serial_entry **chosen)
{
    const uint64_t deadline = weft_after(weft_now(), call->timeout_ms);

    for (uint64_t pause_ms = 1;; pause_ms = weft_min(2 * pause_ms, LONGEST_PAUSE_MS)) {
        const uint64_t changes = weft_serial_changes();
        WEFT_TRY(exchange_proposals(group, call, *chosen, proposals));

        const summary found = summarize(proposals, group->size);
        if (found.same_origin)
            return WEFT_OK;
        if (found.not_first < 0)
            return check_overtaking(group, call, found);
        if (pause_ms == LONGEST_PAUSE_MS)
            publish_wait(group, call, proposals, node);
        if (weft_now() >= deadline)
            return time_out(group, call, found.not_first);
        if (!proposals[group->rank].is_first && weft_serial_find_earliest(entry) == *chosen)
            WEFT_TRY(pause_for_callbacks(group, call, changes, pause_ms));
        *chosen = weft_serial_find_earliest(entry);
    }
}

weft_status weft_pairing_agree(weft_group *group, const weft_call *call, weft_serial_entry *entry,
                               weft_serial_entry **chosen)
{
    weft_node *node = NULL;
    weft_scratch scratch;
    proposal *proposals =
        weft_scratch_take(&scratch, (size_t)group->size * sizeof *proposals, "ordering calls");

    /* The current call is proposed first, so that the queue's order changes only if it must. */
    *chosen = entry;
    if (!proposals)
        return weft_group_break(group, weft_shape_of(call)->name, WEFT_ERR_RESOURCE);
    const weft_status status = agree(group, call, entry, proposals, &node, chosen);
    if (node)
        weft_node_remove(node);
    free(node);
    return weft_scratch_free(&scratch, status);
}
