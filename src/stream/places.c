#include "stream/places.h"

#include "base/numbers.h"
#include "base/process.h"
#include "stream/callbacks.h"
#include "stream/stream.h"

enum { SIGNATURE_WORDS = WEFT_COUNT_OF((weft_signatures){0}.words) };

/* Under the process lock. */
static weft_place *first, *last;
static unsigned list_generation;

/* Copies of what the list holds, so that most calls need not take the lock. */
atomic_bool weft_places_exist_flag;
static _Atomic uint64_t last_overtaken_by[SIGNATURE_WORDS];

static _Atomic uint64_t changes;
static weft_eventcount has_changed;
static _Thread_local weft_place *entered;

static void lock_list(void)
{
    weft_process_lock();
    /* A forked child has none of its parent's callbacks. */
    if (list_generation != weft_process_generation()) {
        first = last = NULL;
        list_generation = weft_process_generation();
    }
}

static void unlock_list(void)
{
    for (size_t i = 0; last && i < SIGNATURE_WORDS; i++)
        atomic_store_explicit(&last_overtaken_by[i], last->overtaken_by.words[i],
                              memory_order_relaxed);
    atomic_store_explicit(&weft_places_exist_flag, last != NULL, memory_order_relaxed);
    weft_process_unlock();
}

/* ---- Taking and leaving */

weft_place *weft_place_enter(weft_place *place)
{
    weft_place *outer = entered;

    entered = place;
    return outer;
}

bool weft_place_is_entered(void)
{
    return entered && entered->generation == weft_process_generation();
}

static void insert(weft_place *place)
{
    weft_place *parent = weft_place_is_entered() ? entered : NULL;

    place->is_taken = true;
    place->generation = weft_process_generation();
    if (place->origin.anchor)
        weft_work_retain(place->origin.anchor);
    lock_list();
    place->overtaken_by = parent ? parent->overtaken_by : (weft_signatures){0};
    place->later = parent;
    place->earlier = parent ? parent->earlier : last;
    *(place->earlier ? &place->earlier->later : &first) = place;
    *(place->later ? &place->later->earlier : &last) = place;
    unlock_list();
}

void weft_place_take_for_callback(weft_place *place, uint64_t name, weft_work *after,
                                  bool is_passive)
{
    weft_origin origin = {.outermost = name, .anchor = after};

    if (weft_place_is_entered())
        origin = entered->origin;
    origin.depth++;
    origin.path = weft_hash(origin.path, name);
    *place = (weft_place){.is_passive = is_passive, .origin = origin};
    insert(place);
}

void weft_place_take_for_call(weft_place *place, const void *group, uint64_t signature,
                              weft_task *task)
{
    *place = (weft_place){.group = group,
                          .signature = signature,
                          .task = task,
                          .callback_run = weft_callbacks_running()};
    if (weft_place_is_entered()) {
        place->origin = entered->origin;
        place->is_passive = entered->is_passive;
    }
    insert(place);
}

void weft_place_leave(weft_place *place)
{
    if (!place->is_taken || place->generation != weft_process_generation())
        return;
    lock_list();
    *(place->earlier ? &place->earlier->later : &first) = place->later;
    *(place->later ? &place->later->earlier : &last) = place->earlier;
    unlock_list();
    place->is_taken = false;
    weft_work_release(place->origin.anchor);
    weft_places_note_change();
}

/* ---- Overtaking */

/* The group only turns each word, so within a group all ranks have the same false positives. */
static weft_signatures filter_of(const void *group, uint64_t signature)
{
    uint64_t turns = weft_hash(0, (uintptr_t)group);
    weft_signatures filter;

    for (size_t i = 0; i < SIGNATURE_WORDS; i++, signature /= 64, turns /= 64)
        filter.words[i] = UINT64_C(1) << (signature + turns) % 64;
    return filter;
}

static bool includes(const weft_signatures *set, const weft_signatures *part)
{
    for (size_t i = 0; i < SIGNATURE_WORDS; i++)
        if (part->words[i] & ~set->words[i])
            return false;
    return true;
}

/* Whatever has overtaken a place has overtaken all before it, so the walk can stop early. */
void weft_places_overtake(const weft_place *place, const void *group, uint64_t signature)
{
    const weft_signatures filter = filter_of(group, signature);
    weft_signatures known;

    for (size_t i = 0; i < SIGNATURE_WORDS; i++)
        known.words[i] = atomic_load_explicit(&last_overtaken_by[i], memory_order_relaxed);
    if (includes(&known, &filter))
        return;
    lock_list();
    for (weft_place *each = place ? place->earlier : last;
         each && !includes(&each->overtaken_by, &filter); each = each->earlier)
        for (size_t i = 0; i < SIGNATURE_WORDS; i++)
            each->overtaken_by.words[i] |= filter.words[i];
    unlock_list();
}

/* ---- Standing */

/* Tells one outermost callback from another. Only of the group's own work do all its ranks know the
 * same number. */
static uint64_t family_of(const weft_origin *origin, const void *group)
{
    const bool is_shared = origin->anchor && origin->anchor->group == group;
    return weft_hash(origin->outermost, is_shared ? 1 + atomic_load(&origin->anchor->sequence) : 0);
}

/* Whether `other` is, or may yet make, a collective that has to be ordered against `call`.
 * Collectives from outside callbacks are not: they keep the order of their group's queue. */
static bool competes_with(const weft_place *other, const weft_place *call)
{
    if (other->group)
        return other->group == call->group && other->origin.depth > 0;
    return !other->is_passive || call->is_passive;
}

/* An outer callback of the same family may yet attach one with the origin of `call`. */
static bool may_share_origin(const weft_place *other, const weft_place *call)
{
    return family_of(&other->origin, call->group) == family_of(&call->origin, call->group) &&
           (other->origin.path == call->origin.path ||
            (!other->group && other->origin.depth < call->origin.depth));
}

weft_standing weft_place_standing(const weft_place *place)
{
    weft_standing standing = {.leads_origin = true, .is_first = true};

    if (!place->is_taken)
        return standing;
    const weft_signatures filter = filter_of(place->group, place->signature);
    const bool in_callback = place->origin.depth > 0;

    lock_list();
    for (const weft_place *each = first; each != place && standing.leads_origin;
         each = each->later) {
        if (competes_with(each, place)) {
            standing.is_first = false;
            standing.leads_origin = !in_callback || !may_share_origin(each, place);
        }
    }
    standing.is_overtaken = in_callback && includes(&place->overtaken_by, &filter);
    unlock_list();
    if (in_callback)
        standing.origin = UINT64_C(1) << 63 |
                          weft_hash(family_of(&place->origin, place->group), place->origin.path);
    return standing;
}

weft_place *weft_place_find_earliest(weft_place *place)
{
    if (!place->is_taken)
        return place;
    lock_list();
    weft_place *each = first;
    while (each != place &&
           !(each->task && competes_with(each, place) && atomic_load(&each->task->number) != 0))
        each = each->later;
    unlock_list();
    return each;
}

/* ---- Waiting for earlier callbacks */

void weft_places_yield(const void *group)
{
    lock_list();
    for (const weft_place *each = first; each; each = each->later)
        if (each->group == group)
            weft_callbacks_yield(each->callback_run);
    unlock_list();
}

uint64_t weft_places_changes(void)
{
    return atomic_load(&changes);
}

void weft_places_note_change(void)
{
    atomic_fetch_add(&changes, 1);
    weft_eventcount_notify(&has_changed);
}

static weft_poll poll_changes(void *seen)
{
    return weft_places_changes() != *(uint64_t *)seen ? WEFT_POLL_DONE : WEFT_POLL_IDLE;
}

weft_status weft_places_await_change(uint64_t seen, uint64_t timeout_ms)
{
    return weft_wait(&(weft_waiter){.poll = poll_changes,
                                    .context = &seen,
                                    .eventcount = &has_changed,
                                    .timeout_ms = timeout_ms});
}
