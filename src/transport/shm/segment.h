/* A group's shared memory: its layout in a memfd, and which ranks' processes are still alive. Any
 * change of the layout needs a new WEFT_PROTOCOL. */
#ifndef WEFT_TRANSPORT_SHM_SEGMENT_H
#define WEFT_TRANSPORT_SHM_SEGMENT_H

#include "base/cpu_sharing.h"
#include "base/list.h"
#include "base/secret.h"
#include "base/wait.h"
#include "call/wait_chain.h"
#include "transport/shm/slots.h"

#include <weft/group.h>

#include <sys/types.h>

typedef enum weft_attach_state { WEFT_ABSENT, WEFT_PRESENT, WEFT_DEPARTED } weft_attach_state;

/* the padding avoids false sharing */
typedef struct weft_rank_state {
    WEFT_CACHE_ALIGNED _Atomic weft_attach_state state;
    atomic_bool is_closing;             /* it is finalizing its group, and makes no more calls */
    atomic_bool has_sent_all_envelopes; /* and all its envelopes are in their FIFOs */
    atomic_int forbids_one_copy;        /* see one_copy.h */
    weft_eventcount fifo_eventcount;    /* notified when one of its FIFOs changes */
    weft_eventcount thread_eventcount;  /* on which its idle progress thread sleeps */
    atomic_bool needs_drain;            /* a FIFO to it is full */
    _Atomic uint64_t probed_at;         /* in a large group: when a peer last found it alive */
    WEFT_CACHE_ALIGNED _Atomic uint64_t last_call; /* sequence << 8 | kind */
    uint64_t process;                              /* its weft_process_id */
    weft_cpus cpus;
    bool prefers_pytorch; /* see base/amx.h */
    weft_error cause;     /* written once, before it tries to become `first_failed` */
} weft_rank_state;

typedef struct weft_shm_control {
    WEFT_CACHE_ALIGNED atomic_bool open; /* start-up is over */
    atomic_int first_failed;             /* one more than the rank whose cause broke the group */
    atomic_bool has_turned_away;         /* start-up has rejected a process */
    _Atomic uint64_t scanned_at;         /* in a large group: see weft_local_monitor_takes_scan */
    weft_secret secret;                  /* as in weft_backend_instance */
    WEFT_CACHE_ALIGNED weft_eventcount eventcount; /* notified for a round, opening and breaking */
    weft_eventcount probe_eventcount; /* apart, so that the probe does not wake the other ranks */
    weft_rank_state members[];
} weft_shm_control;

/* From one rank to another; see fifo.h. The reader writes the counters, which only grow. */
typedef struct weft_fifo {
    WEFT_CACHE_ALIGNED _Atomic uint64_t cells_read;
    _Atomic uint64_t bytes_read;
    _Atomic uint64_t credits_returned; /* for eager messages that have matched */
    WEFT_CACHE_ALIGNED char swap_cell[WEFT_CACHE_LINE];
    WEFT_CACHE_ALIGNED char space[]; /* the cells, the ring and the swap buffers */
} weft_fifo;
/* NOLINTEND(clang-analyzer-optin.performance.Padding) */

enum {
    /* A payload takes at most one chunk of the ring, so that writing and reading overlap. */
    WEFT_FIFO_CHUNKS = 8,
    WEFT_FIFO_SWAP_BUFFERS = 2,
};

/* The sizes of a FIFO's parts, which shrink as the group grows. */
typedef struct weft_fifo_layout {
    size_t ring_bytes; /* a power of two */
    size_t swap_bytes; /* of each swap buffer; at least a chunk of the ring */
} weft_fifo_layout;

static inline size_t weft_fifo_cells(weft_fifo_layout layout)
{
    return layout.ring_bytes / 4 / WEFT_CACHE_LINE;
}

static inline size_t weft_fifo_bytes(weft_fifo_layout layout)
{
    return sizeof(weft_fifo) + weft_fifo_cells(layout) * WEFT_CACHE_LINE + layout.ring_bytes +
           WEFT_FIFO_SWAP_BUFFERS * layout.swap_bytes;
}

/* Ranks that are threads of one process share this struct, and so one mapping. */
typedef struct weft_segment {
    int size;
    weft_fifo_layout fifo_layout;
    size_t bytes; /* of the mapping; weft_alloc's memory lies beyond */
    weft_shm_control *control;
    weft_slots slots;
    weft_slots probe_slots;    /* for ranks 0 and 1 alone */
    _Atomic uint64_t *senders; /* see weft_segment_senders */
    char *fifos;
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

/* That process's PID, or 0 if it has ended or this process's PID namespace does not show it. */
pid_t weft_segment_holder(weft_segment *segment, int rank);

/* Whether that process is stopped by a signal, as far as this one can see it in /proc. */
bool weft_segment_is_stopped(weft_segment *segment, int rank);

/* Fails if the file may not grow to `bytes`, where growing it would raise SIGXFSZ. */
weft_status weft_segment_check_size(size_t bytes);

/* Frees the pages of the probe's slots and pair buffers. */
void weft_segment_trim_probe(const weft_segment *segment);

/* The set of ranks that have written to a FIFO of `rank`'s. */
static inline _Atomic uint64_t *weft_segment_senders(const weft_segment *segment, int rank)
{
    return segment->senders + (size_t)rank * weft_rank_words(segment->size);
}

static inline weft_fifo *weft_segment_fifo(const weft_segment *segment, int from, int to)
{
    const size_t index = (size_t)to * (size_t)segment->size + (size_t)from;
    return (weft_fifo *)(segment->fifos + index * weft_fifo_bytes(segment->fifo_layout));
}

#endif
