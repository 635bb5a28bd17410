/* Functions that a stream has the host run. An abort frees the stream, but cannot stop a function
 * that the stream has reached. */
#include "stream.h"

#include <pthread.h>
#include <stdlib.h>

typedef struct callback_task callback_task;

/* A function that its stream has reached. */
typedef struct report {
    aclrtCallback function;
    void *data;
    const task_queue *queue;
    callback_task *waiter; /* if a task still waits for it */
    struct report *next;
} report;

struct callback_task {
    task task;
    aclrtCallback function;
    void *data;
    bool blocks, has_own_thread;
    report *unfinished;
};

/* Those that wait for aclrtProcessReport, oldest first. */
static report *reports;

static void process(report *self)
{
    release_lock();
    set_in_callback(true);
    self->function(self->data);
    set_in_callback(false);
    take_lock();
    if (self->waiter)
        self->waiter->unfinished = NULL;
    free(self);
    announce_change();
}

static void *process_alone(void *self)
{
    take_lock();
    process(self);
    release_lock();
    return NULL;
}

static void run_callback(task *base)
{
    callback_task *self = (callback_task *)base;
    report *reached = zeroed(sizeof *reached), **end = &reports;

    *reached = (report){self->function, self->data, base->queue, self};
    self->unfinished = reached;
    if (self->has_own_thread) {
        run_detached(process_alone, reached);
    } else {
        while (*end)
            end = &(*end)->next;
        *end = reached;
        announce_change();
    }
    while (self->blocks && self->unfinished && task_await_change(base))
        continue;
    if (self->unfinished)
        self->unfinished->waiter = NULL;
}

static aclError launch(task_queue *queue, aclrtCallback function, void *data, bool blocks,
                       bool has_own_thread)
{
    if (!function)
        return fail(ACL_ERROR_RT_PARAM_INVALID, "the function is NULL");
    callback_task *self = task_create(sizeof *self, queue, run_callback);
    self->function = function;
    self->data = data;
    self->blocks = blocks;
    self->has_own_thread = has_own_thread;
    task_launch(&self->task);
    return ACL_SUCCESS;
}

aclError mock_launch_kernel(aclrtStream stream, aclrtHostFunc function, void *data)
{
    task_queue *queue;

    ENTER();
    TRY(find_open_queue(stream, &queue));
    return launch(queue, function, data, true, true);
}

static void check_one_kind(const task_queue *queue)
{
    if (queue->subscriber && queue->has_host_functions)
        misuse("a stream has both a subscription and host functions");
}

#if !MOCK_IS_OLD
aclError aclrtLaunchHostFunc(aclrtStream stream, aclrtHostFunc function, void *data)
{
    task_queue *queue;

    ENTER();
    TRY(find_open_queue(stream, &queue));
    queue->has_host_functions = true;
    check_one_kind(queue);
    return launch(queue, function, data, true, true);
}
#endif

/* The device whose streams that thread serves, if any. */
static const npu *device_of_thread(uint64_t thread)
{
    for (const task_queue *each = all_queues(); each; each = each->next)
        if (each->subscriber == thread && !each->is_destroyed)
            return each->device;
    return NULL;
}

aclError aclrtSubscribeReport(uint64_t thread, aclrtStream stream)
{
    task_queue *queue;

    ENTER();
    TRY(find_queue(stream, &queue));
    if (queue->subscriber)
        return fail(ACL_ERROR_RT_STREAM_SUBSCRIBE, "the stream has a thread already");
    if (device_of_thread(thread) && device_of_thread(thread) != queue->device)
        return fail(ACL_ERROR_RT_THREAD_SUBSCRIBE, "the thread serves another device");
    queue->subscriber = thread;
    check_one_kind(queue);
    return ACL_SUCCESS;
}

aclError aclrtUnSubscribeReport(uint64_t thread, aclrtStream stream)
{
    task_queue *queue;

    ENTER();
    TRY(find_queue(stream, &queue));
    if (queue->subscriber != thread)
        return fail(ACL_ERROR_RT_STREAM_SUBSCRIBE, "the thread does not serve this stream");
    queue->subscriber = 0;
    return ACL_SUCCESS;
}

aclError aclrtLaunchCallback(aclrtCallback function, void *data, aclrtCallbackBlockType blocks,
                             aclrtStream stream)
{
    task_queue *queue;

    ENTER();
    TRY(find_open_queue(stream, &queue));
    if (!queue->subscriber)
        return fail(ACL_ERROR_RT_STREAM_NO_CB_REG, "no thread has subscribed to the stream");
    return launch(queue, function, data, blocks == ACL_CALLBACK_BLOCK, false);
}

static report *take_report(uint64_t thread)
{
    report **link = &reports;

    while (*link && (*link)->queue->subscriber != thread)
        link = &(*link)->next;
    report *found = *link;
    if (found)
        *link = found->next;
    return found;
}

aclError aclrtProcessReport(int32_t timeout_ms)
{
    const uint64_t thread = (uint64_t)pthread_self();
    const int64_t deadline = deadline_in(timeout_ms);
    report *next;

    ENTER();
    if (timeout_ms <= 0 && timeout_ms != FOREVER)
        return fail(ACL_ERROR_RT_PARAM_INVALID, "a bad timeout");
    if (!device_of_thread(thread))
        return fail(ACL_ERROR_RT_THREAD_SUBSCRIBE, "the thread has subscribed to no stream");
    while (!(next = take_report(thread)))
        if (!await_change(deadline))
            return fail(ACL_ERROR_RT_REPORT_TIMEOUT, "no callback has come");
    process(next);
    return ACL_SUCCESS;
}
