#include "base/team.h"

#include "base/process.h"

enum { SLICE_GRAIN_BYTES = 4 << 10 };

/* Runs the member's slice of `step`, unless another thread has claimed it. */
static void run_slice(weft_team *team, size_t member, uint64_t step)
{
    uint64_t previous = step - 1;

    if (!atomic_compare_exchange_strong(&team->members[member].claimed, &previous, step))
        return;
    const size_t each = weft_round_up(weft_divide_up(team->bytes, team->size), SLICE_GRAIN_BYTES);
    team->function(team->context, member,
                   weft_span_window((weft_span){0, team->bytes}, member * each, each));
    if (atomic_fetch_sub(&team->unfinished, 1) == 1)
        weft_eventcount_notify(&team->eventcount);
}

static weft_poll poll_member(void *context)
{
    weft_team_member *member = context;
    weft_team *team = member->team;
    const uint64_t step = atomic_load(&team->step);

    if (step <= atomic_load(&member->claimed))
        return atomic_load(&team->is_stopping) ? WEFT_POLL_DONE : WEFT_POLL_IDLE;
    run_slice(team, (size_t)(member - team->members), step);
    return WEFT_POLL_PROGRESS;
}

static void *run_member(void *member)
{
    weft_wait_set_background();
    weft_wait(&(weft_waiter){.poll = poll_member,
                             .context = member,
                             .eventcount = &((weft_team_member *)member)->team->eventcount,
                             .for_peer = true});
    return NULL;
}

void weft_team_start(weft_team *team, size_t size)
{
    *team = (weft_team){.size = 1};
    for (; team->size < size; team->size++) {
        weft_team_member *member = &team->members[team->size];
        member->team = team;
        if (weft_thread_start(&member->thread, "weft-copy", run_member, member) != WEFT_OK)
            return;
    }
}

void weft_team_stop(weft_team *team)
{
    atomic_store(&team->is_stopping, true);
    weft_eventcount_notify(&team->eventcount);
    for (size_t member = 1; member < team->size; member++)
        pthread_join(team->members[member].thread, NULL);
}

static weft_poll poll_slices(void *team)
{
    return atomic_load(&((weft_team *)team)->unfinished) == 0 ? WEFT_POLL_DONE : WEFT_POLL_IDLE;
}

/* A member keeps its slice from step to step, so that slice of a buffer stays in its cache. The
 * caller takes over the slices of members that are late. */
void weft_team_run(weft_team *team, weft_slice_function *function, void *context, size_t bytes)
{
    team->function = function;
    team->context = context;
    team->bytes = bytes;
    atomic_store(&team->unfinished, team->size);
    const uint64_t step = atomic_fetch_add(&team->step, 1) + 1;
    weft_eventcount_notify(&team->eventcount);

    for (size_t member = 0; member < team->size; member++)
        run_slice(team, member, step);
    weft_wait(&(weft_waiter){.poll = poll_slices,
                             .context = team,
                             .eventcount = &team->eventcount,
                             .for_peer = true,
                             .uninterruptible = true});
}
