#include "base/recorder.h"

#include "base/wait.h"

#include <string.h>

enum { WORDS = sizeof(weft_record) / sizeof(uint64_t) };

#define WORD_OF(field) (offsetof(weft_record, field) / sizeof(uint64_t))

/* Readers take no lock: they check `number` before and after copying the words. */
typedef struct entry {
    _Atomic uint64_t number;
    _Atomic uint64_t words[WORDS];
} entry;

static entry ring[WEFT_RECORDS];
static _Atomic uint64_t last_number;

uint64_t weft_record_open(const char *name, weft_track track, uint64_t group, uint64_t sequence,
                          uint64_t bytes, bool started)
{
    const uint64_t now = weft_now();
    const uint64_t number = atomic_fetch_add_explicit(&last_number, 1, memory_order_relaxed) + 1;
    weft_record record = {.track = track,
                          .group = group,
                          .sequence = sequence,
                          .bytes = bytes,
                          .queued = now,
                          .started = started ? now : 0};
    entry *slot = &ring[number % WEFT_RECORDS];
    uint64_t words[WORDS];

    memcpy(record.name, name, strnlen(name, sizeof record.name - 1));
    memcpy(words, &record, sizeof record);
    atomic_store_explicit(&slot->number, 0, memory_order_relaxed);
    for (size_t i = 0; i < WORDS; i++)
        atomic_store_explicit(&slot->words[i], words[i], memory_order_release);
    atomic_store_explicit(&slot->number, number, memory_order_release);
    return number;
}

static void update(uint64_t number, size_t word, uint64_t value)
{
    entry *slot = &ring[number % WEFT_RECORDS];
    if (atomic_load_explicit(&slot->number, memory_order_relaxed) == number)
        atomic_store_explicit(&slot->words[word], value, memory_order_release);
}

void weft_record_start(uint64_t number)
{
    update(number, WORD_OF(started), weft_now());
}

void weft_record_close(uint64_t number, weft_status status)
{
    update(number, WORD_OF(status), status);
    update(number, WORD_OF(ended), weft_now());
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
    return atomic_load(&slot->number) == number;
}

uint64_t weft_trace_begin(const char *name)
{
    return weft_record_open(name ? name : "", WEFT_TRACK_COMPUTE, 0, 0, 0, true);
}

void weft_trace_end(uint64_t span)
{
    weft_record_close(span, WEFT_OK);
}
