/* A stream's queue and thread. */
#include "stream/stream.h"

#include "base/numbers.h"
#include "base/process.h"

#include <stdlib.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { NICER_BY = 2, SHORTEST_SLICE_NS = 100000 };

/* Best effort: a sandbox may refuse either call, and the stream works all the same. */
static void apply_priority(weft_priority priority)
{
    const id_t self = (id_t)syscall(SYS_gettid);
    const int nice = getpriority(PRIO_PROCESS, self);

    if (priority == WEFT_PRIORITY_NORMAL) {
        setpriority(PRIO_PROCESS, self, nice + NICER_BY);
        return;
    }
    /* The kernel's struct sched_attr, which older C libraries do not declare. */
    struct {
        uint32_t size, policy;
        uint64_t flags;
        int32_t nice;
        uint32_t priority;
        uint64_t runtime, deadline, period;
    } attributes = {.size = sizeof attributes, .nice = nice, .runtime = SHORTEST_SLICE_NS};
    if (sched_getscheduler(0) == SCHED_OTHER)
        syscall(SYS_sched_setattr, 0, &attributes, 0);
}

static weft_poll poll_queue(void *context)
{
    weft_stream *stream = context;
    const bool released = atomic_load(&stream->id) == 0;
    const uint64_t load = atomic_load(&stream->load);

    return !(load & WEFT_LOAD_CLAIMED) && (load > 0 || released) ? WEFT_POLL_DONE : WEFT_POLL_IDLE;
}

/* Under the lock. */
static weft_task *pop(weft_stream *stream)
{
    weft_task *task = stream->first;

    if (task) {
        stream->first = task->next;
        atomic_store_explicit(&stream->running_timeout_ms, task->timeout_ms, memory_order_relaxed);
        if (task->timeout_ms != 0)
            atomic_fetch_add_explicit(&stream->calls_begun, 1, memory_order_relaxed);
    }
    return task;
}

/* NULL once the stream is released and empty. */
static weft_task *take_task(weft_stream *stream)
{
    for (;;) {
        weft_wait(
            &(weft_waiter){.poll = poll_queue, .context = stream, .eventcount = &stream->has_work});
        pthread_mutex_lock(&stream->lock);
        /* A waiter may have claimed the task since the poll. */
        const bool is_ready = poll_queue(stream) == WEFT_POLL_DONE;
        weft_task *task = is_ready ? pop(stream) : NULL;
        pthread_mutex_unlock(&stream->lock);
        if (is_ready)
            return task;
    }
}

static void run_task(weft_stream *stream, weft_task *task)
{
    weft_work *work = task->only_starts || task->has_run ? NULL : task->work;

    atomic_store_explicit(&stream->in_function, task->is_function, memory_order_relaxed);
    weft_error error = weft_error_capture(task->has_run ? WEFT_OK : task->run(task, stream));
    free(task);
    /* In this order, a thread that waited for the work finds the stream idle, and a thread that
     * waited for the stream finds the work ended. */
    atomic_fetch_sub(&stream->load, WEFT_LOAD_ONE_TASK);
    if (work)
        weft_work_finish(work, &error);
    atomic_fetch_add(&stream->finished, 1);
    weft_eventcount_notify(&stream->has_finished);
}

void weft_stream_run_first(weft_stream *stream)
{
    pthread_mutex_lock(&stream->lock);
    weft_task *task = pop(stream);
    pthread_mutex_unlock(&stream->lock);
    run_task(stream, task);
}

static void *run_stream(void *context)
{
    weft_stream *stream = context;

    weft_current_stream = stream;
    weft_wait_set_background();
    apply_priority(stream->priority);
    for (weft_task *task; (task = take_task(stream));)
        run_task(stream, task);
    weft_watchdog_stop(stream);
    weft_stream_recycle(stream);
    return NULL;
}

static weft_status check_load(const weft_stream *stream, uint64_t limit)
{
    if (atomic_load(&stream->load) / WEFT_LOAD_ONE_TASK < limit)
        return WEFT_OK;
    return weft_fail(WEFT_ERR_RESOURCE,
                     "the stream already holds %d unfinished entries, which is the limit",
                     WEFT_MAX_QUEUED);
}

weft_status weft_stream_check_room(const weft_stream *stream)
{
    return check_load(stream, WEFT_MAX_QUEUED);
}

/* Whether the task may delay a call past the call's timeout, or be delayed so itself. */
static bool needs_watchdog(const weft_stream *stream, const weft_task *task)
{
    return stream->owner.group &&
           (task->is_function ||
            (task->timeout_ms != 0 && task->timeout_ms < stream->longest_timeout_ms));
}

static void append(weft_stream *stream, weft_task *task)
{
    /* The caller's own waits and records last up to the group's timeout. */
    const uint64_t timeout_ms =
        task->timeout_ms ? task->timeout_ms : weft_stream_group_timeout(stream);

    task->next = NULL;
    stream->queued++;
    if (task->work) {
        atomic_store_explicit(&task->work->task_number, stream->queued, memory_order_relaxed);
        atomic_store_explicit(&task->work->stream, stream, memory_order_release);
    }
    stream->longest_timeout_ms = weft_max(stream->longest_timeout_ms, timeout_ms);
    *(stream->first ? &stream->last->next : &stream->first) = task;
    stream->last = task;
    atomic_store_explicit(&task->number, stream->queued, memory_order_release);
    atomic_fetch_add(&stream->load, WEFT_LOAD_ONE_TASK);
}

weft_status weft_stream_push(weft_stream *stream, weft_task *task)
{
    weft_status status = check_load(stream, 2 * (uint64_t)WEFT_MAX_QUEUED);

    pthread_mutex_lock(&stream->lock);
    if (!weft_stream_has_tasks(stream))
        stream->longest_timeout_ms = 0;
    if (status == WEFT_OK && !stream->started) {
        status = weft_thread_start(&stream->thread, "weft-stream", run_stream, stream);
        stream->started = status == WEFT_OK;
    }
    if (status == WEFT_OK && needs_watchdog(stream, task))
        status = weft_watchdog_start(stream);
    if (status == WEFT_OK)
        append(stream, task);
    pthread_mutex_unlock(&stream->lock);
    weft_eventcount_notify(&stream->has_work);
    return status;
}

weft_status weft_stream_run_ahead(weft_stream *stream, weft_task *task,
                                  weft_status (*run)(weft_task *task, weft_stream *stream))
{
    pthread_mutex_lock(&stream->lock);
    task->has_run = true;
    if (task->work)
        atomic_store(&task->work->stream, NULL);
    pthread_mutex_unlock(&stream->lock);
    weft_error error = weft_error_capture(run(task, stream));
    if (task->work)
        weft_work_finish(task->work, &error);
    return weft_error_raise(&error);
}

void weft_stream_retire(weft_stream *stream, bool join)
{
    /* The stream's thread needs this lock before it can recycle the stream. */
    pthread_mutex_lock(&stream->lock);
    const bool started = stream->started;
    const pthread_t thread = stream->thread;
    if (started && !join) /* before the thread can end, since the process may exit then */
        pthread_detach(thread);
    atomic_store(&stream->id, 0);
    weft_eventcount_notify(&stream->has_work);
    pthread_mutex_unlock(&stream->lock);

    if (!started)
        weft_stream_recycle(stream);
    else if (join)
        pthread_join(thread, NULL);
}

void weft_stream_close(weft_stream *stream)
{
    weft_stream_begin_closing(stream);
    weft_stream_retire(stream, true);
}
