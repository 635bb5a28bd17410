#include "base/recorder.h"

#include "base/ticks.h"

#include <stdatomic.h>
#include <string.h>

enum { WORDS = sizeof(weft_record) / sizeof(uint64_t) };

#define WORD_OF(field) (offsetof(weft_record, field) / sizeof(uint64_t))

/* Readers take no lock: they check `number` before and after copying the words. Times are ticks
 * until they are read. */
typedef struct entry {
    _Atomic uint64_t number;
    _Atomic uint64_t words[WORDS];
} entry;

static entry ring[WEFT_RECORDS];
static _Atomic uint64_t last_number;

static void put(entry *slot, size_t word, uint64_t value)
{
    atomic_store_explicit(&slot->words[word], value, memory_order_release);
}

weft_record_name weft_record_name_of(const char *name)
{
    weft_record_name padded = {""};

    memcpy(padded.chars, name, strnlen(name, sizeof padded.chars - 1));
    return padded;
}

uint64_t weft_record_open(const char name[WEFT_RECORD_NAME_BYTES], weft_track track, uint64_t group,
                          uint64_t sequence, uint64_t bytes, bool started)
{
    const uint64_t now = weft_ticks();
    const uint64_t number = atomic_fetch_add_explicit(&last_number, 1, memory_order_relaxed) + 1;
    entry *slot = &ring[number % WEFT_RECORDS];

    atomic_store_explicit(&slot->number, 0, memory_order_relaxed);
    for (size_t word = 0; word < WEFT_RECORD_NAME_BYTES / sizeof(uint64_t); word++) {
        uint64_t letters;
        memcpy(&letters, name + word * sizeof letters, sizeof letters);
        put(slot, WORD_OF(name) + word, letters);
    }
    put(slot, WORD_OF(track), track);
    put(slot, WORD_OF(group), group);
    put(slot, WORD_OF(sequence), sequence);
    put(slot, WORD_OF(bytes), bytes);
    put(slot, WORD_OF(queued), now);
    put(slot, WORD_OF(started), started ? now : 0);
    put(slot, WORD_OF(ended), 0);
    put(slot, WORD_OF(status), WEFT_OK);
    atomic_store_explicit(&slot->number, number, memory_order_release);
    return number;
}

static void update(uint64_t number, size_t word, uint64_t value)
{
    entry *slot = &ring[number % WEFT_RECORDS];
    if (atomic_load_explicit(&slot->number, memory_order_relaxed) == number)
        put(slot, word, value);
}

void weft_record_start(uint64_t number)
{
    update(number, WORD_OF(started), weft_ticks());
}

void weft_record_renumber(uint64_t number, uint64_t sequence)
{
    update(number, WORD_OF(sequence), sequence);
}

void weft_record_close(uint64_t number, weft_status status)
{
    update(number, WORD_OF(status), status);
    update(number, WORD_OF(ended), weft_ticks());
}

uint64_t weft_record_next(void)
{
    return atomic_load(&last_number) + 1;
}

bool weft_record_read(uint64_t number, weft_record *record)
{
    entry *slot = &ring[number % WEFT_RECORDS];
    uint64_t words[WORDS];

    if (atomic_load(&slot->number) != number)
        return false;
    for (size_t i = 0; i < WORDS; i++)
        words[i] = atomic_load(&slot->words[i]);
    memcpy(record, words, sizeof *record);
    record->ended = weft_time_of(record->ended);
    record->started = weft_time_of(record->started);
    record->queued = weft_time_of(record->queued);
    return atomic_load(&slot->number) == number;
}

uint64_t weft_trace_begin(const char *name)
{
    return weft_record_open(weft_record_name_of(name ? name : "").chars, WEFT_TRACK_COMPUTE, 0, 0,
                            0, true);
}

void weft_trace_end(uint64_t span)
{
    weft_record_close(span, WEFT_OK);
}
