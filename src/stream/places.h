/* The serial order: the order that a process's collectives would have if each callback ran where it
 * was attached. Ranks pair their collectives by it (group/pairing.h).
 *
 * It is one list of places. A callback has a place from when it is attached until it returns, and
 * what it calls or attaches goes just before that place. All else goes at the end. A collective has
 * a place until it has run, and needs none while the list is empty. */
#ifndef WEFT_STREAM_PLACES_H
#define WEFT_STREAM_PLACES_H

#include "stream/work.h"

/* Where a callback comes from, in terms that all ranks share. They cannot simply count callbacks,
 * because some ranks may attach more than others. */
typedef struct weft_origin {
    uint64_t depth;     /* of callbacks within callbacks; 0 outside any */
    uint64_t path;      /* a hash of their functions' names */
    uint64_t outermost; /* the first of those names */
    weft_work *anchor;  /* what the outermost was attached to, if that is known */
} weft_origin;

/* A Bloom filter of collectives, each known by its group and its signature: a hash of its
 * operation, type and size. */
typedef struct weft_signatures {
    uint64_t words[4];
} weft_signatures;

/* Zero until it is taken. */
typedef struct weft_place {
    bool is_taken;
    /* A passive callback, as of weft_work_notify, holds up only other passive ones' calls. */
    bool is_passive;
    unsigned generation;
    weft_origin origin;

    /* Of a collective. */
    const void *group;
    uint64_t signature;
    struct weft_task *task; /* NULL if its caller runs it */
    uint64_t callback_run;  /* the weft_callbacks_running of its caller */

    /* Under the process lock. */
    struct weft_place *earlier, *later;
    weft_signatures overtaken_by; /* the later collectives that have run */
} weft_place;

extern atomic_bool weft_places_exist_flag;

/* While this is false, no callback is pending and collectives simply run in the order made. */
static inline bool weft_places_exist(void)
{
    return atomic_load_explicit(&weft_places_exist_flag, memory_order_relaxed);
}

/* For a callback that this thread is attaching. `after` is optional. */
void weft_place_take_for_callback(weft_place *place, uint64_t name, weft_work *after,
                                  bool is_passive);

/* For a collective that this thread is making. */
void weft_place_take_for_call(weft_place *place, const void *group, uint64_t signature,
                              struct weft_task *task);

/* Does nothing unless the place is taken. */
void weft_place_leave(weft_place *place);

/* Makes `place`, or NULL, that of the callback that this thread runs. Returns the previous one. */
weft_place *weft_place_enter(weft_place *place);

bool weft_place_is_entered(void);

/* What a rank tells its peers about a collective. */
typedef struct weft_standing {
    uint64_t origin; /* a hash with its top bit set; 0 outside any callback */
    /* Nothing before it can still make a collective of its group: of its origin, or at all. */
    bool leads_origin, is_first;
    bool is_overtaken; /* by a collective with its signature */
} weft_standing;

/* A collective without a place was queued while the list was empty, so it is first. */
weft_standing weft_place_standing(const weft_place *place);

/* The earliest collective that a callback has queued in the group of `place`, if that comes before
 * `place`; or else `place`. */
weft_place *weft_place_find_earliest(weft_place *place);

/* Notes that a collective has run ahead of the places before `place`, or before the end if NULL. */
void weft_places_overtake(const weft_place *place, const void *group, uint64_t signature);

/* Lets other callbacks start while those that have collectives in `group` wait for them. */
void weft_places_yield(const void *group);

/* A count that grows when a place is left or a collective with a place is queued. */
uint64_t weft_places_changes(void);
void weft_places_note_change(void);

/* Waits until the count has passed `seen`, or fails as weft_wait does. */
weft_status weft_places_await_change(uint64_t seen, uint64_t timeout_ms);

#endif
