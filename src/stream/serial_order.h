/* The serial order: the order that a process's collectives would have if each callback ran where it
 * was attached. Ranks pair their collectives by this order (group/pairing.h).
 *
 * The order is one list, under the process lock. A callback has an entry from when it is attached
 * until it returns, and whatever it calls or attaches goes just before that entry. All else goes at
 * the end. A collective has an entry until it has run, and needs none while the list is empty. */
#ifndef WEFT_STREAM_SERIAL_ORDER_H
#define WEFT_STREAM_SERIAL_ORDER_H

#include "stream/work.h"

/* Where a callback comes from, in a form that is equal on all ranks. Counting callbacks would not
 * do, because some ranks may attach more than others. */
typedef struct weft_origin {
    uint64_t depth;         /* of callbacks within callbacks; 0 outside any */
    uint64_t path;          /* a hash of their functions' names */
    uint64_t outermost;     /* the first of those names */
    weft_work *attached_to; /* the work of the outermost callback, if known */
} weft_origin;

/* A Bloom filter of collectives, each known by its group and its signature: a hash of its
 * operation, type and size. */
typedef struct weft_signatures {
    uint64_t words[4];
} weft_signatures;

/* Zero until it is added. */
typedef struct weft_serial_entry {
    bool is_listed;
    /* A passive callback (weft_work_notify) holds up only the calls of other passive callbacks. */
    bool is_passive;
    unsigned generation;
    weft_origin origin;

    /* Of a collective. */
    const void *group;
    uint64_t signature;
    struct weft_task *task; /* NULL if the caller runs the collective */
    uint64_t callback_run;  /* the caller's weft_callback_queue_current_run */

    /* Under the process lock. */
    struct weft_serial_entry *earlier, *later;
    weft_signatures overtaken_by; /* the later collectives that have run */
} weft_serial_entry;

extern atomic_bool weft_serial_is_nonempty;

/* While this is false, no callback is pending and collectives simply run in the order made. */
static inline bool weft_serial_has_entries(void)
{
    return atomic_load_explicit(&weft_serial_is_nonempty, memory_order_relaxed);
}

/* For a callback that this thread is attaching. `after` is optional. */
void weft_serial_add_callback(weft_serial_entry *entry, uint64_t name, weft_work *after,
                              bool is_passive);

/* For a collective that this thread is making. */
void weft_serial_add_call(weft_serial_entry *entry, const void *group, uint64_t signature,
                          struct weft_task *task);

/* Does nothing unless the entry is listed. */
void weft_serial_remove(weft_serial_entry *entry);

/* Sets the entry of the callback that this thread runs, or NULL. Returns the previous entry. */
weft_serial_entry *weft_serial_enter(weft_serial_entry *entry);

bool weft_serial_in_callback(void);

/* What a rank tells its peers about a collective. */
typedef struct weft_serial_position {
    uint64_t origin; /* a hash with its top bit set; 0 outside any callback */
    /* No earlier entry can still make a collective in the group: with this origin, or at all. */
    bool is_first_of_origin, is_first;
    bool is_overtaken; /* by a collective with the same signature */
} weft_serial_position;

/* A collective without an entry was queued while the list was empty, so it is first. */
weft_serial_position weft_serial_locate(const weft_serial_entry *entry);

/* The earliest collective that a callback has queued in `entry`'s group, or `entry` if earlier. */
weft_serial_entry *weft_serial_find_earliest(weft_serial_entry *entry);

/* Records that a collective has overtaken the entries before `entry`, or all entries if NULL. */
void weft_serial_overtake(const weft_serial_entry *entry, const void *group, uint64_t signature);

/* Lets further callbacks start while the callbacks with collectives in `group` wait. */
void weft_serial_yield(const void *group);

/* A count that grows when an entry is removed, or a collective with an entry is queued. */
uint64_t weft_serial_changes(void);
void weft_serial_notify(void);

/* Waits until the count has passed `seen`, or fails as weft_wait does. */
weft_status weft_serial_await_change(uint64_t seen, uint64_t timeout_ms);

#endif
