/* A group's shared memory: an unnamed file, its layout, and who still holds it. */
#ifndef WEFT_SHM_SEGMENT_H
#define WEFT_SHM_SEGMENT_H

#include "backend/header.h"
#include "base/error.h"
#include "base/wait.h"

#include <weft/group.h>

#include <sched.h>

/* Two lines, because CPUs fetch them in pairs. */
#define WEFT_APART _Alignas(2 * WEFT_CACHE_LINE)

typedef enum weft_presence { WEFT_ABSENT, WEFT_PRESENT, WEFT_DEPARTED } weft_presence;

enum { WEFT_RANK_WORDS = WEFT_MAX_RANKS / 64 };

/* NOLINTBEGIN(clang-analyzer-optin.performance.Padding): it keeps writers off each other's lines */
typedef struct weft_member {
    WEFT_APART _Atomic weft_presence presence;
    weft_bell doorbell;                        /* rung when one of its queues changes */
    _Atomic uint64_t senders[WEFT_RANK_WORDS]; /* the ranks that have used their queue to it */
    WEFT_APART _Atomic uint64_t last_call;     /* sequence << 8 | kind */
    cpu_set_t cores;
    weft_error cause; /* written once, before it tries to become `breaker` */
} weft_member;

typedef struct weft_commons {
    WEFT_APART atomic_bool open; /* start-up is over */
    atomic_int breaker;          /* one more than the rank whose cause broke the group */
    WEFT_APART weft_bell bell;   /* rung for each round, for opening and for breaking */
    weft_member members[];
} weft_commons;

/* A rank has two and fills them in turn. The flag, the header and a tiny payload share a line. */
typedef struct weft_slot {
    _Atomic uint64_t round;
    weft_header header;
    char tiny[WEFT_CACHE_LINE - sizeof(uint64_t) - sizeof(weft_header)];
    WEFT_APART char payload[];
} weft_slot;

/* A ring of bytes from one rank to another. The counters only grow. */
typedef struct weft_queue {
    WEFT_APART _Atomic uint64_t written;
    WEFT_APART _Atomic uint64_t read;
    _Atomic uint64_t matched; /* bytes of eager frames that have met their receive */
    WEFT_APART char bytes[];
} weft_queue;
/* NOLINTEND(clang-analyzer-optin.performance.Padding) */

/* Ranks that are threads of one process share one of these, and so one mapping. */
typedef struct weft_segment {
    int size;
    size_t slot_bytes;  /* of a payload */
    size_t queue_bytes; /* a power of two */
    size_t bytes;       /* of the mapping; weft_alloc's memory lies beyond */
    weft_commons *commons;
    char *slots, *queues;
    int fd;
    uint64_t inode;

    struct weft_segment *next; /* the rest is under the process lock */
    unsigned generation;
    int users;
    int fds[]; /* by rank; -1 for those of other processes */
} weft_segment;

weft_status weft_segment_create(int rank, int size, weft_segment **segment);

/* Maps the segment and claims `rank` in it. It takes over `fd`, an adopted descriptor. */
weft_status weft_segment_attach(int fd, int rank, int size, weft_segment **segment);

void weft_segment_release(weft_segment *segment);

/* Whether the process of a rank that has attached is still there. It makes a system call. */
bool weft_segment_is_held(weft_segment *segment, int rank);

/* Fails if the file may not grow to `bytes`, where growing it would raise SIGXFSZ. */
weft_status weft_segment_check_size(size_t bytes);

static inline weft_slot *weft_segment_slot(const weft_segment *segment, int rank, uint64_t round)
{
    const size_t index = 2 * (size_t)rank + (round & 1);
    return (weft_slot *)(segment->slots + index * (sizeof(weft_slot) + segment->slot_bytes));
}

static inline weft_queue *weft_segment_queue(const weft_segment *segment, int from, int to)
{
    const size_t index = (size_t)to * (size_t)segment->size + (size_t)from;
    return (weft_queue *)(segment->queues + index * (sizeof(weft_queue) + segment->queue_bytes));
}

#endif
