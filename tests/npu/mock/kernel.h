/* The device's part of an HCCL call, as streams of bytes between processes. Like the real one it
 * checks nothing: ranks that disagree get garbage, or hang until their streams are aborted. */
#ifndef WEFT_NPU_MOCK_KERNEL_H
#define WEFT_NPU_MOCK_KERNEL_H

#include "communicator.h"
#include "gpu/mock/common/reduction.h"

enum { MOST_LISTS = 4 };

typedef enum direction { OUT, IN, DIRECTIONS } direction;

typedef struct transfer {
    bool exists;
    char *data;
    size_t bytes, moved;
} transfer;

/* A list of the caller's, which HCCL may read until the call has ended. */
typedef struct borrowed_list {
    const void *original;
    void *copy;
    size_t bytes;
} borrowed_list;

/* All its transfers advance together. The reduction follows, if it has inputs. */
typedef struct kernel {
    task task;
    communicator *comm;
    channel channel;
    transfer transfers[DIRECTIONS][DEVICES];
    reduction reduction;
    transfer scratch; /* an output that gets garbage */
    borrowed_list lists[MOST_LISTS];
    size_t list_count;
    bool is_launched, has_ended;
} kernel;

kernel *kernel_create(communicator *comm, task_queue *queue, channel which);
void kernel_add(kernel *self, direction way, int peer, const void *address, size_t bytes);

/* Receives `job.count` elements from every rank, and reduces them into `address`. */
void kernel_add_reduction(kernel *self, const void *address, reduction job);

void kernel_borrow(kernel *self, const void *list, size_t bytes);

/* Whether anything that it sends lies where it receives or reduces. */
bool kernel_overlaps(const kernel *self);

/* The mask of the ranks with which it has a transfer. */
unsigned kernel_peers(const kernel *self);

#endif
