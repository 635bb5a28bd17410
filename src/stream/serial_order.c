#include "stream/serial_order.h"

#include "base/numbers.h"
#include "base/process.h"
#include "stream/stream.h"

enum { SIGNATURE_WORDS = WEFT_COUNT_OF((weft_signatures){0}.words) };

/* Under the process lock. */
static weft_serial_entry *first, *last;
static unsigned list_generation;

/* Copies of the list's state, so that most calls need not take the lock. */
atomic_bool weft_serial_is_nonempty;
static _Atomic uint64_t last_overtaken_by[SIGNATURE_WORDS];

static _Atomic uint64_t changes;
static weft_eventcount has_changed;
static _Thread_local weft_serial_entry *entered;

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
    atomic_store_explicit(&weft_serial_is_nonempty, last != NULL, memory_order_relaxed);
    weft_process_unlock();
}

weft_serial_entry *weft_serial_enter(weft_serial_entry *entry)
{
    weft_serial_entry *outer = entered;

    entered = entry;
    return outer;
}

bool weft_serial_in_callback(void)
{
    return entered && entered->generation == weft_process_generation();
}

static void insert(weft_serial_entry *entry)
{
    weft_serial_entry *parent = weft_serial_in_callback() ? entered : NULL;

    entry->is_listed = true;
    entry->generation = weft_process_generation();
    if (entry->origin.attached_to)
        weft_work_retain(entry->origin.attached_to);
    lock_list();
    entry->overtaken_by = parent ? parent->overtaken_by : (weft_signatures){0};
    entry->later = parent;
    entry->earlier = parent ? parent->earlier : last;
    *(entry->earlier ? &entry->earlier->later : &first) = entry;
    *(entry->later ? &entry->later->earlier : &last) = entry;
    unlock_list();
}

void weft_serial_add_callback(weft_serial_entry *entry, uint64_t name, weft_work *after,
                              bool is_passive)
{
    weft_origin origin = {.outermost = name, .attached_to = after};

    if (weft_serial_in_callback())
        origin = entered->origin;
    origin.depth++;
    origin.path = weft_hash(origin.path, name);
    *entry = (weft_serial_entry){.is_passive = is_passive, .origin = origin};
    insert(entry);
}

void weft_serial_add_call(weft_serial_entry *entry, const void *group, uint64_t signature,
                          weft_task *task)
{
    *entry = (weft_serial_entry){.group = group,
                                 .signature = signature,
                                 .task = task,
                                 .callback_run = weft_callback_queue_current_run()};
    if (weft_serial_in_callback()) {
        entry->origin = entered->origin;
        entry->is_passive = entered->is_passive;
    }
    insert(entry);
}

void weft_serial_remove(weft_serial_entry *entry)
{
    if (!entry->is_listed || entry->generation != weft_process_generation())
        return;
    lock_list();
    *(entry->earlier ? &entry->earlier->later : &first) = entry->later;
    *(entry->later ? &entry->later->earlier : &last) = entry->earlier;
    unlock_list();
    entry->is_listed = false;
    weft_work_release(entry->origin.attached_to);
    weft_serial_notify();
}

/* The group only rotates each word, so all ranks of a group have the same false positives. */
static weft_signatures filter_of(const void *group, uint64_t signature)
{
    uint64_t shifts = weft_hash(0, (uintptr_t)group);
    weft_signatures filter;

    for (size_t i = 0; i < SIGNATURE_WORDS; i++, signature /= 64, shifts /= 64)
        filter.words[i] = UINT64_C(1) << (signature + shifts) % 64;
    return filter;
}

static bool includes(const weft_signatures *set, const weft_signatures *part)
{
    for (size_t i = 0; i < SIGNATURE_WORDS; i++)
        if (part->words[i] & ~set->words[i])
            return false;
    return true;
}

/* A call that overtook an entry also overtook all earlier entries, so the walk can stop early. */
void weft_serial_overtake(const weft_serial_entry *entry, const void *group, uint64_t signature)
{
    const weft_signatures filter = filter_of(group, signature);
    weft_signatures known;

    for (size_t i = 0; i < SIGNATURE_WORDS; i++)
        known.words[i] = atomic_load_explicit(&last_overtaken_by[i], memory_order_relaxed);
    if (includes(&known, &filter))
        return;
    lock_list();
    for (weft_serial_entry *each = entry ? entry->earlier : last;
         each && !includes(&each->overtaken_by, &filter); each = each->earlier)
        for (size_t i = 0; i < SIGNATURE_WORDS; i++)
            each->overtaken_by.words[i] |= filter.words[i];
    unlock_list();
}

/* Identifies the outermost callback. Ranks share sequence numbers only within `group`. */
static uint64_t outermost_id(const weft_origin *origin, const void *group)
{
    const bool is_shared = origin->attached_to && origin->attached_to->group == group;
    return weft_hash(origin->outermost,
                     is_shared ? 1 + atomic_load(&origin->attached_to->sequence) : 0);
}

/* Whether `other` is, or may still make, a collective that must be ordered against `call`.
 * Collectives from outside callbacks need not be: they keep the order of their group's queue. */
static bool competes_with(const weft_serial_entry *other, const weft_serial_entry *call)
{
    if (other->group)
        return other->group == call->group && other->origin.depth > 0;
    return !other->is_passive || call->is_passive;
}

/* Under one outermost callback, an outer callback may still attach one with `call`'s origin. */
static bool may_share_origin(const weft_serial_entry *other, const weft_serial_entry *call)
{
    return outermost_id(&other->origin, call->group) == outermost_id(&call->origin, call->group) &&
           (other->origin.path == call->origin.path ||
            (!other->group && other->origin.depth < call->origin.depth));
}

weft_serial_position weft_serial_locate(const weft_serial_entry *entry)
{
    weft_serial_position position = {.is_first_of_origin = true, .is_first = true};

    if (!entry->is_listed)
        return position;
    const weft_signatures filter = filter_of(entry->group, entry->signature);
    const bool in_callback = entry->origin.depth > 0;

    lock_list();
    for (const weft_serial_entry *each = first; each != entry && position.is_first_of_origin;
         each = each->later) {
        if (competes_with(each, entry)) {
            position.is_first = false;
            position.is_first_of_origin = !in_callback || !may_share_origin(each, entry);
        }
    }
    position.is_overtaken = in_callback && includes(&entry->overtaken_by, &filter);
    unlock_list();
    if (in_callback)
        position.origin = UINT64_C(1) << 63 |
                          weft_hash(outermost_id(&entry->origin, entry->group), entry->origin.path);
    return position;
}

weft_serial_entry *weft_serial_find_earliest(weft_serial_entry *entry)
{
    if (!entry->is_listed)
        return entry;
    lock_list();
    weft_serial_entry *each = first;
    while (each != entry &&
           !(each->task && competes_with(each, entry) && atomic_load(&each->task->number) != 0))
        each = each->later;
    unlock_list();
    return each;
}

void weft_serial_yield(const void *group)
{
    lock_list();
    for (const weft_serial_entry *each = first; each; each = each->later)
        if (each->group == group)
            weft_callback_queue_yield(each->callback_run);
    unlock_list();
}

uint64_t weft_serial_changes(void)
{
    return atomic_load(&changes);
}

void weft_serial_notify(void)
{
    atomic_fetch_add(&changes, 1);
    weft_eventcount_notify(&has_changed);
}

static weft_poll poll_changes(void *seen)
{
    return weft_serial_changes() != *(uint64_t *)seen ? WEFT_POLL_DONE : WEFT_POLL_IDLE;
}

weft_status weft_serial_await_change(uint64_t seen, uint64_t timeout_ms)
{
    return weft_wait(&(weft_waiter){.poll = poll_changes,
                                    .context = &seen,
                                    .eventcount = &has_changed,
                                    .timeout_ms = timeout_ms});
}
