/* Only a stream's thread can hold up work, so only such threads can deadlock. Each publishes its
 * wait after 50 ms. A function's wait then searches for a chain of dependencies that leads back to
 * its own stream. The search holds the process lock, which keeps streams out of the pool and
 * published waits alive. */
#include "stream/await.h"

#include "base/main_thread.h"
#include "base/numbers.h"
#include "base/process.h"
#include "base/settings.h"

/* Under the process lock: the stream that has yet to run the awaited task, or NULL. */
static weft_stream *stream_of(const weft_await *self)
{
    if (!self->work)
        return self->stream;
    return weft_work_done(self->work) ? NULL : atomic_load(&self->work->stream);
}

typedef struct search {
    uint64_t number;
    weft_stream *pending; /* linked by `search.next` */
} search;

static void need_tasks(search *self, weft_stream *stream, uint64_t tasks)
{
    if (!stream || atomic_load(&stream->finished) >= tasks)
        return;
    if (stream->search.number != self->number)
        stream->search = (weft_stream_search){.number = self->number};
    if (tasks <= stream->search.tasks)
        return;
    stream->search.tasks = tasks;
    if (!stream->search.is_pending) {
        stream->search.is_pending = true;
        stream->search.next = self->pending;
        self->pending = stream;
    }
}

static void need(search *self, const weft_await *wait)
{
    if (!wait->dependent || !weft_work_done(wait->dependent))
        need_tasks(self, stream_of(wait),
                   wait->work ? atomic_load(&wait->work->task_number) : wait->tasks);
}

/* A stream's lock comes before the process lock, so only try. The next search tries again. */
static void need_inputs(search *self, weft_stream *stream)
{
    if (pthread_mutex_trylock(&stream->lock) != 0)
        return;
    for (const weft_task *task = stream->first; task && task->number <= stream->search.tasks;
         task = task->next)
        for (size_t i = 0; !task->has_run && i < task->input_count; i++)
            need(self, &(weft_await){.work = task->inputs[i], .dependent = task->work});
    pthread_mutex_unlock(&stream->lock);
}

/* Whether `wait` depends on `own` through waits that would all outlast it. */
static bool is_deadlocked(const weft_await *wait, const weft_stream *own)
{
    static uint64_t searches;
    search self = {++searches, NULL};

    need(&self, wait);
    while (self.pending) {
        weft_stream *stream = self.pending;
        if (stream == own)
            return true;
        self.pending = stream->search.next;
        stream->search.is_pending = false;
        if (stream->wait && stream->wait->priority >= wait->priority)
            need(&self, stream->wait);
        need_inputs(&self, stream);
    }
    return false;
}

/* A wait with its own timeout fails first, since it would fail anyway. Among the others the latest
 * fails, because it closed the cycle. Waits outside functions never fail this way. */
static uint64_t priority_of(const weft_await *self, const weft_stream *own)
{
    if (!own->in_function)
        return WEFT_NEVER;
    const uint64_t now = weft_now();
    return self->is_own_timeout ? weft_min(weft_after(now, self->timeout_ms), WEFT_NEVER / 2)
                                : WEFT_NEVER - now;
}

static weft_status inspect(weft_await *self)
{
    weft_stream *own = weft_current_stream;
    const weft_stream *stream = stream_of(self);

    if (own && !own->wait) {
        self->priority = priority_of(self, own);
        own->wait = self;
    }
    if (own && own->in_function && is_deadlocked(self, own))
        return weft_fail(WEFT_ERR_INVALID,
                         "a function cannot wait for work that is queued behind it, and this is, "
                         "through other streams or calls");
    if (stream && weft_stream_is_claimed_here(stream))
        return weft_fail(WEFT_ERR_INVALID, "a signal handler cannot wait for work that is queued "
                                           "behind the call that it interrupted");
    return stream ? weft_watchdog_check(stream) : WEFT_OK;
}

static weft_status watch(void *context)
{
    weft_await *self = context;

    const bool is_final = self->work && !self->is_own_timeout;
    self->blocks_main_thread =
        weft_main_thread_block(is_final ? (void *)&self->work->awaited : self);
    if (self->work && atomic_compare_exchange_strong(&self->work->waiting_since, &(uint64_t){0},
                                                     weft_now() - WEFT_CLOCK_PERIOD))
        self->is_timing = true;
    weft_process_lock();
    self->failure = inspect(self);
    weft_process_unlock();
    return self->failure;
}

static weft_poll poll_awaited(void *context)
{
    weft_await *self = context;

    if (self->work ? weft_work_done(self->work)
                   : atomic_load(&self->stream->finished) >= self->tasks)
        return WEFT_POLL_DONE;
    if (self->dependent && weft_work_done(self->dependent))
        return WEFT_POLL_DONE;
    self->failure = self->waiter ? weft_stream_check_group(self->waiter) : WEFT_OK;
    return self->failure == WEFT_OK ? WEFT_POLL_IDLE : WEFT_POLL_DONE;
}

weft_status weft_await_run(weft_await *self)
{
    if (self->work)
        atomic_store(&self->work->awaited, true);
    const weft_status status = weft_wait(&(weft_waiter){
        .poll = poll_awaited,
        .watch = watch,
        .context = self,
        .eventcount = self->work ? &self->work->eventcount : &self->stream->has_finished,
        .timeout_ms = self->timeout_ms,
        .uninterruptible = self->uninterruptible});

    if (self->work && self->is_timing)
        atomic_store(&self->work->waiting_since, 0);
    if (self->blocks_main_thread)
        weft_main_thread_unblock();
    self->is_timing = self->blocks_main_thread = false;
    if (self->priority != 0) {
        weft_process_lock();
        weft_current_stream->wait = NULL;
        weft_process_unlock();
        self->priority = 0;
    }
    return status != WEFT_OK ? status : self->failure;
}

/* Whether the awaited stream has run only functions since `*calls` was read. Updates `*calls`. */
static bool is_blocked_by_functions(const weft_await *self, uint64_t *calls)
{
    const uint64_t before = *calls;

    weft_process_lock();
    const weft_stream *stream = stream_of(self);
    const bool in_function = stream && atomic_load(&stream->in_function);
    *calls = stream ? atomic_load(&stream->calls_begun) : before;
    weft_process_unlock();
    return in_function && *calls == before;
}

/* Only functions make this wait time out. A call has its own timeout, with a better message. */
static weft_status await_on_groups_stream(weft_await *self)
{
    weft_status status;
    uint64_t calls = 0;

    is_blocked_by_functions(self, &calls);
    do
        status = weft_await_run(self);
    while (status == WEFT_ERR_TIMEOUT && self->failure == WEFT_OK &&
           !is_blocked_by_functions(self, &calls));
    return status;
}

weft_status weft_await_for_caller(weft_await *self, uint64_t timeout_ms)
{
    self->is_own_timeout = timeout_ms != 0;
    self->timeout_ms = timeout_ms;
    if (self->is_own_timeout || (self->work && self->work->self_timed))
        return weft_await_run(self);
    self->timeout_ms =
        self->work ? self->work->group_timeout_ms : weft_stream_group_timeout(self->stream);
    if (self->timeout_ms != 0)
        return await_on_groups_stream(self);
    WEFT_TRY(weft_setting_timeout(0, &self->timeout_ms));
    return weft_await_run(self);
}

weft_status weft_work_wait(weft_work *work, uint64_t timeout_ms)
{
    WEFT_TRY(weft_in("work_wait", weft_work_check(work)));
    if (weft_stream_is_current(atomic_load(&work->stream)) && !weft_work_done(work))
        return weft_fail(WEFT_ERR_INVALID,
                         "work_wait: a function cannot wait for later work on its own stream");
    /* Progress may run a whole call. A timeout could not end that, and on a stream's thread the
     * search for deadlocks would not see it. */
    if (work->progress && timeout_ms == 0 && !weft_current_stream && !weft_work_done(work)) {
        atomic_store(&work->awaited, true);
        work->progress(work);
    }

    const weft_status status = weft_await_for_caller(&(weft_await){.work = work}, timeout_ms);
    if (status != WEFT_OK)
        return weft_fail(status, "work_wait: %s; the work goes on", weft_last_error());
    return weft_error_raise(&work->error);
}
