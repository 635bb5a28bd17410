#include "stream/callback_queue.h"

#include "base/error.h"
#include "base/process.h"
#include "base/wait.h"

/* A queue runs one callback at a time. A callback attached from inside another goes to the next
 * queue, so the outer callback can wait for it. After HANDOVER_MS a spare thread starts the next
 * callback anyway, in case the running callback waits for it. This only decides when callbacks
 * start; serial_order.h orders their collectives. Idle threads end, so an idle process has none. */
enum { QUEUE_COUNT = 8, HANDOVER_MS = 500 };

/* Under the process lock, except for the atomics. */
typedef struct callback_queue {
    size_t reserved; /* nodes that have not started yet */
    weft_callback_node *first, *last;
    uint64_t active_run; /* the run that holds the queue, or 0 */
    uint64_t handover_at;
    int idle_threads;
    unsigned generation;
    weft_eventcount eventcount;
    atomic_bool ready; /* a node is queued, and no run holds the queue */
} callback_queue;

static callback_queue queues[QUEUE_COUNT];
static uint64_t runs;
static _Thread_local size_t next_queue;
static _Thread_local uint64_t own_run;

static void *run_queue(void *context);

static weft_status keep_one_idle(callback_queue *queue)
{
    if (queue->idle_threads > 0)
        return WEFT_OK;
    WEFT_TRY(weft_thread_start_detached("weft-callbacks", run_queue, queue));
    queue->idle_threads++;
    return WEFT_OK;
}

static void unlock_queue(callback_queue *queue)
{
    atomic_store(&queue->ready, queue->first && !queue->active_run);
    weft_process_unlock();
}

/* NULL tells the thread to end. */
static weft_callback_node *take_next(callback_queue *queue)
{
    for (;;) {
        const weft_status status = weft_wait(&(weft_waiter){.poll = weft_poll_flag,
                                                            .context = &queue->ready,
                                                            .eventcount = &queue->eventcount,
                                                            .timeout_ms = HANDOVER_MS});
        weft_process_lock();
        weft_callback_node *node =
            !queue->active_run || weft_now() >= queue->handover_at ? queue->first : NULL;
        const bool needless =
            status != WEFT_OK && (queue->reserved == 0 || queue->idle_threads > 1);
        queue->idle_threads -= node || needless;
        if (node) {
            queue->first = node->next;
            queue->active_run = own_run = ++runs;
            queue->handover_at = weft_after(weft_now(), HANDOVER_MS);
            if (--queue->reserved > 0)
                keep_one_idle(queue);
        }
        unlock_queue(queue);
        if (node || needless)
            return node;
    }
}

static void *run_queue(void *context)
{
    callback_queue *queue = context;

    weft_wait_set_background();
    next_queue = (size_t)(queue - queues + 1) % QUEUE_COUNT;
    for (weft_callback_node *node; (node = take_next(queue));) {
        node->run(node);
        weft_process_lock();
        queue->idle_threads++;
        if (queue->active_run == own_run)
            queue->active_run = 0;
        unlock_queue(queue);
    }
    return NULL;
}

uint64_t weft_callback_queue_current_run(void)
{
    return own_run;
}

void weft_callback_queue_yield(uint64_t run)
{
    for (callback_queue *queue = queues; run != 0 && queue < queues + QUEUE_COUNT; queue++) {
        if (queue->active_run == run) {
            queue->active_run = 0;
            atomic_store(&queue->ready, queue->first != NULL);
            weft_eventcount_notify(&queue->eventcount);
        }
    }
}

weft_status weft_callback_queue_reserve(weft_callback_node *node)
{
    callback_queue *queue = node->queue = &queues[next_queue];

    weft_process_lock();
    if (queue->generation != weft_process_generation())
        *queue = (callback_queue){.generation = weft_process_generation()};
    const weft_status status = keep_one_idle(queue);
    queue->reserved += status == WEFT_OK;
    weft_process_unlock();
    return status;
}

void weft_callback_queue_push(weft_callback_node *node)
{
    callback_queue *queue = node->queue;

    node->next = NULL;
    weft_process_lock();
    *(queue->first ? &queue->last->next : &queue->first) = node;
    queue->last = node;
    unlock_queue(queue);
    weft_eventcount_notify(&queue->eventcount);
}
