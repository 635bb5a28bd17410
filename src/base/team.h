/* Threads that share the copies of one large collective, and last only as long as it does. They are
 * not OpenMP's, whose runtime hangs in a child forked after its first use. */
#ifndef WEFT_BASE_TEAM_H
#define WEFT_BASE_TEAM_H

#include "base/numbers.h"
#include "base/wait.h"

#include <pthread.h>

/* About as many cores as fill a socket's memory channels. */
enum { WEFT_MAX_TEAM = 8 };

/* `member` is the slice's index: no two slices with the same index run at once. */
typedef void weft_slice_function(void *context, size_t member, weft_span slice);

typedef struct weft_team_member {
    _Alignas(WEFT_CACHE_LINE) _Atomic uint64_t claimed; /* the last step whose slice was taken */
    struct weft_team *team;
    pthread_t thread;
} weft_team_member;

typedef struct weft_team {
    size_t size; /* with the caller's thread */
    weft_slice_function *function;
    void *context;
    size_t bytes;
    _Atomic uint64_t step;
    _Atomic size_t unfinished;
    atomic_bool is_stopping;
    weft_eventcount eventcount;
    weft_team_member members[WEFT_MAX_TEAM];
} weft_team;

/* Makes a team of `size`, or a smaller one if threads cannot start. */
void weft_team_start(weft_team *team, size_t size);
void weft_team_stop(weft_team *team);

/* Cuts `bytes` into a slice for each member, at multiples of a page, and runs `function` on all. */
void weft_team_run(weft_team *team, weft_slice_function *function, void *context, size_t bytes);

#endif
