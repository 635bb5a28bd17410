#include "group/progress.h"

#include "base/process.h"
#include "group/execute.h"

/* After this long, the group's own threads take over. Their cost is then a small part of the wait,
 * and the waiter is free to take an interrupt without breaking the group. */
#define PATIENCE_NS UINT64_C(50000)

typedef struct attempt {
    weft_group *group;
    weft_work *work;
    bool (*test)(const struct attempt *self);
    weft_call_kind kind; /* of a collective */
    uint64_t sequence;
    bool has_succeeded;
    uint64_t deadline; /* 0 until the test has failed once */
} attempt;

/* A handle may outlive its group, so the group is counted as in use only if the work is pending. */
static weft_group *enter(const weft_work *work)
{
    weft_process_lock();
    weft_group *group = weft_work_done(work) ? NULL : work->group;
    if (group)
        atomic_fetch_add(&group->progressing, 1);
    weft_process_unlock();
    return group;
}

static void leave(weft_group *group)
{
    atomic_fetch_sub(&group->progressing, 1);
}

static weft_poll poll_left(void *context)
{
    const weft_group *group = context;

    weft_process_lock();
    const bool is_unused = atomic_load(&group->progressing) == 0;
    weft_process_unlock();
    return is_unused ? WEFT_POLL_DONE : WEFT_POLL_IDLE;
}

void weft_progress_join(weft_group *group)
{
    weft_wait(&(weft_waiter){.poll = poll_left, .context = group, .uninterruptible = true});
}

static weft_poll poll_attempt(void *context)
{
    attempt *self = context;

    self->has_succeeded = self->test(self);
    if (self->has_succeeded)
        return WEFT_POLL_DONE;
    const uint64_t now = weft_monotonic();
    if (self->deadline == 0)
        self->deadline = now + PATIENCE_NS;
    return now < self->deadline ? WEFT_POLL_IDLE : WEFT_POLL_DONE;
}

static bool succeeds_in_time(attempt self)
{
    weft_wait(&(weft_waiter){.poll = poll_attempt,
                             .context = &self,
                             .eventcount = &self.work->eventcount,
                             .for_peer = true,
                             .uninterruptible = true});
    return self.has_succeeded;
}

static bool have_all_arrived(const attempt *self)
{
    return self->group->backend->arrive(self->group->state, self->kind, self->sequence);
}

/* A collective cannot be handed back once it has begun, so it begins only when no peer is late. */
static bool run_first_call(weft_group *group, weft_stream *stream, weft_work *work)
{
    const weft_queued_call *first = (weft_queued_call *)weft_stream_claim_first(stream);

    if (!first)
        return false;
    const bool runs = succeeds_in_time(
        (attempt){group, work, have_all_arrived, first->call.kind, stream->last_sequence + 1});
    if (runs)
        weft_stream_run_first(stream);
    weft_stream_unclaim(stream);
    return runs;
}

void weft_progress_collectives(weft_work *work)
{
    weft_group *group = enter(work);

    if (!group)
        return;
    weft_stream *stream = atomic_load(&group->streams[WEFT_FOR_COLLECTIVES]);
    /* While callbacks are pending, a call may have to wait for them to find its order. */
    while (!weft_work_done(work) && !weft_serial_has_entries() &&
           run_first_call(group, stream, work))
        continue;
    leave(group);
}

static bool have_transfers_ended(const attempt *self)
{
    self->group->backend->progress(self->group->state);
    return weft_work_done(self->work);
}

void weft_progress_transfers(weft_work *work)
{
    weft_group *group = enter(work);

    if (!group)
        return;
    succeeds_in_time((attempt){group, work, have_transfers_ended});
    leave(group);
}
