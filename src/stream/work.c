#include "stream/work.h"

#include <stdlib.h>

/* Replaces the list of callbacks once the work has ended and all of them have been pushed. */
static weft_callback_node closed;
/* Likewise replaces the hook. */
static weft_end_hook ended;

weft_status weft_work_create(bool self_timed, weft_work **work)
{
    *work = weft_calloc(sizeof **work, "a work handle");
    if (!*work)
        return WEFT_ERR_RESOURCE;
    atomic_init(&(*work)->references, 1);
    (*work)->generation = weft_process_generation();
    (*work)->self_timed = self_timed;
    (*work)->sender = -1;
    return WEFT_OK;
}

weft_work *weft_work_retain(weft_work *work)
{
    atomic_fetch_add_explicit(&work->references, 1, memory_order_relaxed);
    return work;
}

void weft_work_discard(weft_work *work)
{
    if (work)
        weft_event_release(work->event);
    free(work);
}

void weft_work_release(weft_work *work)
{
    if (work && atomic_fetch_sub(&work->references, 1) == 1)
        weft_work_discard(work);
}

static void push_oldest_first(weft_callback_node *newest)
{
    weft_callback_node *oldest = NULL, *next;

    for (; newest; newest = next) {
        next = newest->next;
        newest->next = oldest;
        oldest = newest;
    }
    for (; oldest; oldest = next) {
        next = oldest->next;
        weft_callback_queue_push(oldest);
    }
}

static void end(weft_work *work, const weft_error *error)
{
    if (error->status != WEFT_OK)
        work->error = *error;
    weft_end_hook *hook = atomic_exchange(&work->hook, &ended);
    if (hook)
        hook->run(hook, error->status);
    atomic_store_explicit(&work->done, true, memory_order_release);
    /* The list closes only when empty, so a late callback cannot overtake an earlier one. */
    for (weft_callback_node *none = NULL;
         !atomic_compare_exchange_strong(&work->callbacks, &none, &closed); none = NULL)
        push_oldest_first(atomic_exchange(&work->callbacks, NULL));
    weft_eventcount_notify(&work->eventcount);
}

void weft_work_hook(weft_work *work, weft_end_hook *hook)
{
    if (atomic_exchange(&work->hook, hook) == &ended)
        hook->run(hook, work->error.status);
}

/* Moves queued work to `stage`. Returns the previous stage. */
static weft_stage leave_queue(weft_work *work, weft_stage stage)
{
    weft_stage found = WEFT_WORK_QUEUED;

    atomic_compare_exchange_strong(&work->stage, &found, stage);
    return found;
}

weft_status weft_work_begin(weft_work *work)
{
    if (leave_queue(work, WEFT_WORK_BEGUN) != WEFT_WORK_CANCELLED)
        return WEFT_OK;
    weft_work_join(work); /* the cancelling thread may still be writing the error */
    return weft_error_raise(&work->error);
}

bool weft_work_cancel(weft_work *work, const weft_error *error)
{
    if (leave_queue(work, WEFT_WORK_CANCELLED) != WEFT_WORK_QUEUED)
        return false;
    end(work, error);
    return true;
}

void weft_work_finish(weft_work *work, const weft_error *error)
{
    if (leave_queue(work, WEFT_WORK_BEGUN) != WEFT_WORK_CANCELLED)
        end(work, error);
    weft_work_release(work);
}

static weft_poll poll_done(void *work)
{
    return weft_work_done(work) ? WEFT_POLL_DONE : WEFT_POLL_IDLE;
}

bool weft_work_done(const weft_work *work)
{
    /* In a forked child the work would never end, and waiting reports that. */
    return !work || work->generation != weft_process_generation() || atomic_load(&work->done);
}

void weft_work_join_within(weft_work *work, uint64_t timeout_ms)
{
    weft_wait(&(weft_waiter){.poll = poll_done,
                             .context = work,
                             .eventcount = &work->eventcount,
                             .timeout_ms = timeout_ms,
                             .uninterruptible = true});
}

void weft_work_join(weft_work *work)
{
    weft_work_join_within(work, 0);
}

int weft_work_sender(const weft_work *work)
{
    return work && atomic_load(&work->done) ? work->sender : -1;
}

void weft_work_add_callback(weft_work *work, weft_callback_node *node)
{
    node->next = atomic_load(&work->callbacks);
    while (node->next != &closed)
        if (atomic_compare_exchange_weak(&work->callbacks, &node->next, node))
            return;
    weft_callback_queue_push(node);
}
