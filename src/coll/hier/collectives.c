#include "coll/hier/collectives.h"

#include "base/arena.h"
#include "coll/hier/algorithms.h"
#include "coll/hier/step.h"
#include "coll/mismatch.h"
#include "coll/shm/collectives.h"

#include <weft/memory.h>

static void lay_out(weft_hier_group *hier, weft_arena *arena)
{
    const size_t size = (size_t)hier->size, local_size = (size_t)hier->local_size;

    hier->records = weft_arena_take(arena, weft_header_exchange_bytes(&hier->topology));
    hier->headers = weft_arena_take(arena, local_size * sizeof *hier->headers);
    hier->counts = weft_arena_take(arena, local_size * sizeof *hier->counts);
    hier->sent = weft_arena_take(arena, size * sizeof *hier->sent);
    hier->received = weft_arena_take(arena, size * sizeof *hier->received);
    hier->inputs = weft_arena_take(arena, (size_t)hier->topology.hosts * sizeof *hier->inputs);
    hier->scratch = arena->memory;
}

weft_status weft_hier_open(weft_hier_group *hier, const weft_peer_info *infos, bool is_flat)
{
    weft_arena arena = {0};

    WEFT_TRY(weft_topology_open(&hier->topology, infos, hier->size, is_flat));
    hier->host = hier->topology.host_of[hier->rank];
    hier->local_size = weft_topology_local_size(&hier->topology, hier->host);
    hier->is_flat = hier->topology.hosts == hier->size;
    lay_out(hier, &arena);
    WEFT_TRY(weft_arena_reserve_zeros(&arena, "a group"));
    lay_out(hier, &arena);
    return WEFT_OK;
}

void weft_hier_close(weft_hier_group *hier)
{
    free(hier->scratch);
    free(hier->workspace);
    weft_topology_close(&hier->topology);
}

/* `refusal` is "<operation>: <reason>". */
static void announce_refusal(weft_hier_group *hier, const char *refusal)
{
    const weft_text self = weft_rank_name(hier->monitor->names.job_ranks, hier->rank);
    weft_header_exchange_refuse(hier, weft_format("%s refused %s", self.chars, refusal).chars);
}

/* Each host allocates for its own ranks. A second exchange makes that fail on all hosts or none. */
static weft_status allocate(weft_hier_group *hier, const weft_call *call)
{
    bool is_done;
    weft_error failure = weft_error_capture(weft_local_step(hier, *call));
    if (failure.status == WEFT_ERR_REFUSED) { /* by a local rank, which the message names */
        weft_header_exchange_refuse(hier, failure.message);
    } else if (failure.status != WEFT_OK) {
        announce_refusal(hier, failure.message);
    } else {
        weft_error_keep(&failure, weft_header_exchange(hier, call, &is_done));
        if (failure.status != WEFT_OK) {
            weft_free(*call->allocated);
            *call->allocated = NULL;
        }
    }
    return weft_error_raise(&failure);
}

static weft_status run_collective(void *hier, const weft_call *call)
{
    bool is_done;

    WEFT_TRY(weft_header_exchange(hier, call, &is_done));
    if (call->kind == WEFT_CALL_ALLOC)
        return allocate(hier, call);
    return is_done ? WEFT_OK : weft_large_run(hier, call);
}

static void begin_call(weft_hier_group *hier, const weft_call *call)
{
    hier->monitor->call = call;
    weft_monitor_note_call(hier->monitor, call->kind, call->sequence);
    /* A refusal waits for nobody, so a rank that leaves during one breaks nothing. */
    if (call->kind != WEFT_CALL_REFUSED)
        atomic_store(&hier->running, weft_last_call(call->kind, call->sequence));
}

static void end_call(weft_hier_group *hier)
{
    hier->monitor->call = NULL;
    atomic_store(&hier->running, 0);
}

weft_status weft_hier_run(weft_hier_group *hier, const weft_call *call)
{
    begin_call(hier, call);
    if (atomic_load(&hier->monitor->local.leaving))
        weft_hier_break_if_running(hier);
    weft_status status = weft_monitor_check(hier->monitor);
    if (status == WEFT_OK && call->kind == WEFT_CALL_REFUSED) {
        if (hier->local_size > 1)
            weft_shm_run(hier->local_group, call);
        announce_refusal(hier, call->refusal);
    } else if (status == WEFT_OK) {
        status = run_collective(hier, call);
        if (status == WEFT_DISAGREED)
            status = weft_mismatch_explain(
                &(weft_mismatch_search){hier->monitor, run_collective, hier}, call);
        status = weft_hier_release_buffers(hier, status);
    }
    end_call(hier);
    return status;
}

bool weft_hier_try_refuse(weft_hier_group *hier, const weft_call *call)
{
    begin_call(hier, call);
    const bool refused = hier->local_size == 1 || weft_shm_try_refuse(hier->local_group, call);
    if (refused)
        announce_refusal(hier, call->refusal);
    end_call(hier);
    return refused;
}

void weft_hier_break_if_running(weft_hier_group *hier)
{
    const uint64_t running = atomic_load(&hier->running);
    const weft_rank_names *names = &hier->monitor->names;

    if (running == 0)
        return;
    const weft_text call =
        weft_name_call(&(weft_call){.kind = running & 0xff, .sequence = running >> 8});
    weft_describe("%s %s during %s", weft_rank_name(names->job_ranks, names->rank).chars,
                  WEFT_DESTROYED, call.chars);
    weft_diagnose_self(names->node, WEFT_ERR_PEER_LOST);
    weft_monitor_break(hier->monitor, WEFT_ERR_PEER_LOST);
}
