/* A group's shared memory: its layout in a memfd, and which ranks' processes are still alive. Any
 * change of the layout needs a new WEFT_PROTOCOL. */
#ifndef WEFT_TRANSPORT_SHM_SEGMENT_H
#define WEFT_TRANSPORT_SHM_SEGMENT_H

#include "base/cpu_sharing.h"
#include "base/list.h"
#include "base/secret.h"
#include "base/wait.h"
#include "call/header.h"
#include "call/wait_chain.h"

#include <weft/group.h>

/* Two cache lines, because CPUs prefetch them in pairs. */
#define WEFT_CACHE_ALIGNED _Alignas(2 * WEFT_CACHE_LINE)

typedef enum weft_attach_state { WEFT_ABSENT, WEFT_PRESENT, WEFT_DEPARTED } weft_attach_state;

enum { WEFT_RANK_WORDS = WEFT_MAX_RANKS / 64 };

/* the padding avoids false sharing */
typedef struct weft_rank_state {
    WEFT_CACHE_ALIGNED _Atomic weft_attach_state state;
    atomic_bool is_closing;             /* it is finalizing its group, and makes no more calls */
    atomic_bool has_sent_all_envelopes; /* and all its envelopes are in their FIFOs */
    weft_eventcount fifo_eventcount;    /* notified when one of its FIFOs changes */
    weft_eventcount thread_eventcount;  /* on which its idle progress thread sleeps */
    atomic_bool needs_drain;            /* a FIFO to it is full */
    _Atomic uint64_t senders[WEFT_RANK_WORDS];     /* the ranks that have written to it */
    WEFT_CACHE_ALIGNED _Atomic uint64_t last_call; /* sequence << 8 | kind */
    uint64_t process;                              /* its weft_process_id */
    weft_cpus cpus;
    weft_error cause; /* written once, before it tries to become `first_failed` */
} weft_rank_state;

typedef struct weft_shm_control {
    WEFT_CACHE_ALIGNED atomic_bool open; /* start-up is over */
    atomic_int first_failed;             /* one more than the rank whose cause broke the group */
    atomic_bool has_turned_away;         /* start-up has rejected a process */
    weft_secret secret;                  /* as in weft_backend_instance */
    WEFT_CACHE_ALIGNED weft_eventcount eventcount; /* notified for a round, opening and breaking */
    weft_rank_state members[];
} weft_shm_control;

enum {
    WEFT_INLINE_BYTES = WEFT_CACHE_LINE - sizeof(uint64_t) - sizeof(weft_header),
    WEFT_MIN_PAIR_BUFFER_BYTES = 1 << 10,
    /* Most calls use only a slot's first `slot_bytes`. Pages that are not touched cost nothing. */
    WEFT_SLOT_ROOM = 1 << 20,
};

/* A rank has two slots, and alternates between them. The flag (`round`), the header and inline data
 * share a cache line. */
typedef struct weft_slot {
    _Atomic uint64_t round;
    weft_header header;
    char inline_data[WEFT_INLINE_BYTES];
    WEFT_CACHE_ALIGNED char payload[];
} weft_slot;

/* From one rank to another; see fifo.h. The reader writes the counters, which only grow. */
typedef struct weft_fifo {
    WEFT_CACHE_ALIGNED _Atomic uint64_t cells_read;
    _Atomic uint64_t bytes_read;
    _Atomic uint64_t credits_returned; /* for eager messages that have matched */
    WEFT_CACHE_ALIGNED char space[];   /* the cells, the ring and the swap buffers */
} weft_fifo;
/* NOLINTEND(clang-analyzer-optin.performance.Padding) */

enum {
    /* A payload takes at most one chunk of the ring, so that writing and reading overlap. */
    WEFT_FIFO_CHUNKS = 8,
    WEFT_FIFO_SWAP_BUFFERS = 2, /* of one chunk each */
};

static inline size_t weft_fifo_cells(size_t ring_bytes)
{
    return ring_bytes / 4 / WEFT_CACHE_LINE;
}

static inline size_t weft_fifo_bytes(size_t ring_bytes)
{
    return sizeof(weft_fifo) + weft_fifo_cells(ring_bytes) * WEFT_CACHE_LINE + ring_bytes +
           WEFT_FIFO_SWAP_BUFFERS * (ring_bytes / WEFT_FIFO_CHUNKS);
}

/* Ranks that are threads of one process share this struct, and so one mapping. */
typedef struct weft_segment {
    int size;
    size_t slot_bytes; /* of a payload */
    size_t pair_buffer_bytes;
    size_t ring_bytes; /* of a FIFO; a power of two */
    size_t bytes;      /* of the mapping; weft_alloc's memory lies beyond */
    weft_shm_control *control;
    char *slots, *pair_buffers, *fifos;
    weft_chain_slot *chains; /* by rank */
    int fd;
    uint64_t inode;

    weft_link link; /* the rest is under the process lock */
    unsigned generation;
    int users;
    int fds[]; /* by rank; -1 for those of other processes */
} weft_segment;

weft_status weft_segment_create(int rank, int size, weft_segment **segment);

/* Maps the segment and claims `rank` in it. It takes over `fd`, an adopted descriptor. */
weft_status weft_segment_attach(int fd, int rank, int size, weft_segment **segment);

void weft_segment_release(weft_segment *segment);

/* Whether the process of an attached rank is alive. It makes a system call. */
bool weft_segment_is_held(weft_segment *segment, int rank);

/* Whether that process is stopped by a signal, as far as this one can see it in /proc. */
bool weft_segment_is_stopped(const weft_segment *segment, int rank);

/* Fails if the file may not grow to `bytes`, where growing it would raise SIGXFSZ. */
weft_status weft_segment_check_size(size_t bytes);

static inline weft_slot *weft_segment_slot(const weft_segment *segment, int rank, uint64_t round)
{
    const size_t index = 2 * (size_t)rank + (round & 1);
    return (weft_slot *)(segment->slots + index * (sizeof(weft_slot) + WEFT_SLOT_ROOM));
}

/* Two ranks share two pair buffers, and swap them every round. */
static inline char *weft_segment_pair_buffer(const weft_segment *segment, int from, int to,
                                             uint64_t round)
{
    const size_t row = (size_t)(round & 1 ? to : from), column = (size_t)(round & 1 ? from : to);
    return segment->pair_buffers +
           (row * (size_t)segment->size + column) * segment->pair_buffer_bytes;
}

static inline weft_fifo *weft_segment_fifo(const weft_segment *segment, int from, int to)
{
    const size_t index = (size_t)to * (size_t)segment->size + (size_t)from;
    return (weft_fifo *)(segment->fifos + index * weft_fifo_bytes(segment->ring_bytes));
}

#endif
