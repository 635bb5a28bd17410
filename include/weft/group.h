/* Groups of ranks, like MPI's communicators or PyTorch's process groups. */
#ifndef WEFT_GROUP_H
#define WEFT_GROUP_H

#include <weft/stream.h>

#define WEFT_MAX_RANKS 16384
#define WEFT_MAX_LOCAL_RANKS 4096 /* of a group, on one host */

/* Any thread may use a group. Its collectives run in call order, except that a callback's
 * collective may run before those made since the callback was attached (see work.h).
 *
 * A lost peer, a timeout or an abort breaks the group: pending and later calls then fail at once,
 * on every rank, with the first cause. */
typedef struct weft_group weft_group;

/* The caller's key-value store, which all ranks reach and no other running job shares. Unless the
 * ranks have a secret, any process with access to the store may join until the group has formed. */
typedef struct weft_store {
    /* Atomically stores the text in `value` under `key`, unless the key exists. In both cases it
     * then copies the stored text to `value`, which has room for `capacity` bytes. An empty `value`
     * only reads: it creates no key, and stays empty if the key does not exist. */
    weft_status (*agree)(void *context, const char *key, char *value, size_t capacity);
    void *context;
} weft_store;

/* Append only, without padding: fields beyond the caller's `size` read as zero. */
typedef struct weft_group_options {
    size_t size;             /* sizeof(weft_group_options) */
    const char *backend;     /* "shm", "ucx" or "hosts"; NULL: WEFT_BACKEND, or the best */
    uint64_t timeout_ms;     /* for start-up and each wait; 0: WEFT_TIMEOUT_MS, or ten minutes */
    int32_t rank;            /* this process's rank; read only if `ranks` is set */
    int32_t ranks;           /* the group's size; 0: from the launcher */
    const weft_store *store; /* how the ranks find each other; NULL: by `directory` */
    const char *directory;  /* a shared one, or tcp://HOST:PORT; NULL: WEFT_STORE, or as launched */
    uint64_t high_priority; /* nonzero: high-priority streams; 0: WEFT_HIGH_PRIORITY */
    const char *host_label; /* different labels count as different hosts; NULL: WEFT_HOST_LABEL */
    const int *job_ranks;   /* each member's global rank, for messages; NULL: its own */
    size_t job_rank_count;  /* the group's size, if `job_ranks` is set; the list is copied */
    /* A group that contains all members. Its secret then authenticates them, so others with access
     * to the store cannot join. NULL: the secret is WEFT_KEY, or as docs/clusters.md says. */
    const weft_group *job;
    /* Nonzero, on all members: the group takes its back end and hosts from `job`, and shares that
     * group's runtime. `job_ranks` must then be the members' true ranks. */
    uint64_t as_subgroup;
    /* Nonzero: the members may belong to different jobs, so no launcher's secret or store serves.
     */
    uint64_t started_apart;
} weft_group_options;

/* Creates the group of all ranks of the job, and returns when all have joined. With NULL options,
 * the launcher's environment gives the rank and size. Without a launcher the group has one rank. */
WEFT_API weft_status weft_group_create(const weft_group_options *options, weft_group **group);

/* Creates a group of the listed ranks of `parent`, numbered in the order given. Only those ranks
 * call, with equal lists. `parent` may be broken, which lets survivors continue. Only the timeout
 * and the priority of `options` are read; both default to the parent's. If two threads of a rank
 * create groups of the same members at once, both fail. */
WEFT_API weft_status weft_group_subset(weft_group *parent, const int *ranks, size_t count,
                                       const weft_group_options *options, weft_group **group);

#define WEFT_NO_COLOR (-1)

/* Like MPI_Comm_split, a collective of `parent`: ranks of equal `color` form a group, ordered by
 * `key` and then by rank. With WEFT_NO_COLOR a rank joins no group and gets NULL. */
WEFT_API weft_status weft_group_split(weft_group *parent, int color, int key,
                                      const weft_group_options *options, weft_group **group);

/* Both give -1 for NULL. */
WEFT_API int weft_group_rank(const weft_group *group);
WEFT_API int weft_group_size(const weft_group *group);

/* The back end that moves the group's host buffers: "shm", "ucx" or "hosts". A group of one has
 * "shm", whatever was asked for. NULL for NULL. */
WEFT_API const char *weft_group_backend(const weft_group *group);

/* The host of `rank`, or -1 if there is no such rank. Hosts are numbered from 0 in the order of
 * their lowest ranks, which is the order in which a reduction adds their sums. Over the ucx back
 * end every rank counts as a host. */
WEFT_API int weft_group_host(const weft_group *group, int rank);

/* Whether `rank` has died, exited or destroyed the group. A stopped or busy rank is not gone. */
WEFT_API bool weft_group_is_gone(const weft_group *group, int rank);

/* The stream that runs the group's collectives on `device`. It is made on first use, by this query
 * or by a collective, and is the same until the group is destroyed. */
WEFT_API weft_status weft_group_collective_stream(weft_group *group, int device,
                                                  weft_stream **stream);

/* Likewise, the stream that starts the group's sends and receives. It does not wait for them. */
WEFT_API weft_status weft_group_p2p_stream(weft_group *group, int device, weft_stream **stream);

/* Sets this rank's timeout for the calls that start from now on. 0 means WEFT_TIMEOUT_MS or ten
 * minutes, whatever the group was made with. */
WEFT_API weft_status weft_group_set_timeout(weft_group *group, uint64_t timeout_ms);

/* Overrides the group's timeout for this thread's later collectives, sends and receives, in any
 * group. 0 ends the override. A queued call keeps the timeout that it was made with. Returns the
 * previous value, so two calls of this give one operation its own timeout. */
WEFT_API uint64_t weft_set_thread_timeout(uint64_t timeout_ms);

/* Breaks the group and so ends every wait in it, on every rank. `reason` may be NULL. */
WEFT_API void weft_group_abort(weft_group *group, const char *reason);

/* Leaves the group cleanly, and returns the first failure of the work that it waited for. Only
 * weft_group_destroy may follow.
 *
 * It waits until the pending collectives, sends and stream functions have ended, and until each
 * sent message has arrived or its receiver has gone. Each pending call keeps its timeout. Stream
 * functions and the delivery of messages get the group's timeout. A nonzero `timeout_ms` also
 * bounds the total. In a broken group it does not wait, and fails only if a call on a GPU has
 * failed. So to leave at once, abort first.
 *
 * Anything still pending then fails, such as an unmatched receive or another thread's blocking
 * call. Called from a function on one of the group's streams, it cannot wait, and does nothing. */
WEFT_API weft_status weft_group_finalize(weft_group *group, uint64_t timeout_ms);

/* Finalizes the group unless that has been done, writes any failure to stderr, and frees the group.
 * No other thread may be inside a call on the group. At exit, the process waits in the same way for
 * the remaining groups, but for at most half a second if its exit status is not 0.
 *
 * On return, pending work no longer uses its buffers. A stream function that still runs a second
 * after the group broke is left running. Called from a function on one of the group's streams, this
 * returns at once, and takes effect when that function has returned. */
WEFT_API void weft_group_destroy(weft_group *group);

#endif
