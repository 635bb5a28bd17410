#include "ccl/hccl/thread.h"

#include "base/process.h"
#include "base/wait.h"
#include "device/acl/runtime.h"

typedef struct queue {
    weft_list tasks;
    weft_hccl_task *running;
    int users;
    bool has_thread;
    weft_eventcount eventcount;
} queue;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static queue queues[WEFT_MAX_DEVICES];

typedef struct next_task {
    queue *queue;
    weft_hccl_task *task; /* NULL: the thread ends */
} next_task;

static weft_poll poll_next(void *context)
{
    next_task *next = context;
    queue *self = next->queue;

    pthread_mutex_lock(&lock);
    next->task = self->running = WEFT_ITEM(weft_hccl_task, weft_list_pop(&self->tasks));
    self->has_thread = next->task || self->users > 0;
    const bool is_idle = self->has_thread && !next->task;
    pthread_mutex_unlock(&lock);
    return is_idle ? WEFT_POLL_IDLE : WEFT_POLL_DONE;
}

static void run_task(queue *self, weft_hccl_task *task)
{
    const weft_device_stream on = {&weft_acl_ops, (int)(self - queues)};

    weft_error_keep(&task->outcome, WEFT_ENTERED(on, task->run(task->context)));
    pthread_mutex_lock(&lock);
    self->running = NULL;
    atomic_store(&task->is_pending, false);
    pthread_mutex_unlock(&lock);
}

static void *run(void *context)
{
    queue *self = context;

    weft_wait_set_background();
    for (next_task next = {self};; run_task(self, next.task)) {
        weft_wait(
            &(weft_waiter){.poll = poll_next, .context = &next, .eventcount = &self->eventcount});
        if (!next.task)
            return NULL;
    }
}

weft_status weft_hccl_thread_retain(int device)
{
    queue *self = &queues[device];

    pthread_mutex_lock(&lock);
    const weft_status status =
        self->has_thread ? WEFT_OK : weft_thread_start_detached("weft-hccl", run, self);
    self->has_thread = status == WEFT_OK;
    self->users += status == WEFT_OK;
    pthread_mutex_unlock(&lock);
    return status;
}

void weft_hccl_thread_release(int device)
{
    pthread_mutex_lock(&lock);
    queues[device].users--;
    pthread_mutex_unlock(&lock);
    weft_eventcount_notify(&queues[device].eventcount);
}

void weft_hccl_submit(int device, weft_hccl_task *task)
{
    pthread_mutex_lock(&lock);
    atomic_store(&task->is_pending, true);
    weft_list_append(&queues[device].tasks, &task->link);
    pthread_mutex_unlock(&lock);
    weft_eventcount_notify(&queues[device].eventcount);
}

void weft_hccl_withdraw(int device, weft_hccl_task *task)
{
    pthread_mutex_lock(&lock);
    if (atomic_load(&task->is_pending) && queues[device].running != task) {
        weft_list_remove(&queues[device].tasks, &task->link);
        atomic_store(&task->is_pending, false);
    }
    pthread_mutex_unlock(&lock);
}

static weft_poll poll_ended(void *task)
{
    return atomic_load(&((weft_hccl_task *)task)->is_pending) ? WEFT_POLL_IDLE : WEFT_POLL_DONE;
}

weft_status weft_hccl_await(weft_hccl_task *task, uint64_t timeout_ms)
{
    return weft_wait(&(weft_waiter){.poll = poll_ended,
                                    .context = task,
                                    .timeout_ms = timeout_ms,
                                    .uninterruptible = timeout_ms == 0});
}
