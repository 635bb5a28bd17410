/* Streams and their tasks. */
#ifndef WEFT_NPU_MOCK_STREAM_H
#define WEFT_NPU_MOCK_STREAM_H

#include "device.h"

typedef struct task_queue task_queue;

/* An allocation. It is never freed, so that a later use is seen. */
typedef struct block {
    char *data;
    size_t bytes;
    npu *device; /* NULL for pinned memory */
    int tasks;   /* that use it */
    bool is_freed;
} block;

/* The first member of a heap block. */
typedef struct task {
    void (*run)(struct task *self);     /* returns soon after a cancellation */
    void (*destroy)(struct task *self); /* optional, whether or not it has run */
    task_queue *queue;
    atomic_bool is_cancelled;
    block **blocks;
    size_t block_count;
    struct task *next;
} task;

/* An aclrtStream. It is never freed either. */
struct task_queue {
    npu *device;
    task *first, *last, *running;
    uint64_t queued, ended, aborts;
    bool is_default, has_thread, has_failure_mode, is_captured, is_destroyed;
    aclError failure; /* of a task, until a synchronize reports it */
    uint64_t subscriber;
    bool has_host_functions;
    task_queue *next;
};

task_queue *all_queues(void);

/* NULL is the current device's default stream. The stream must be that device's. */
aclError find_queue(aclrtStream stream, task_queue **queue);

/* The same, for a stream that is to get a task. */
aclError find_open_queue(aclrtStream stream, task_queue **queue);

/* For queries, in which CANN does not compare the stream's context with the thread's. */
aclError find_on_any_device(aclrtStream stream, task_queue **queue);

void *task_create(size_t bytes, task_queue *queue, void (*run)(task *self));

/* Both take over the task. */
void task_launch(task *self);
void task_discard(task *self);

/* Returns false if the task has been cancelled. */
bool task_await_change(task *self);

/* Its stream goes on, unless the context stops on failure. */
void task_fail(task *self, aclError error);

/* Makes `queue` wait for all that the other streams of its device now hold. */
void queue_behind_all(task_queue *queue);

aclError synchronize(task_queue *queue, int32_t timeout_ms);

#endif
