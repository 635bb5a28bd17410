#include "heap/resident.h"

#include "base/error.h"
#include "base/numbers.h"
#include "base/process.h"

#include <weft/heap.h>

#include <fcntl.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { SAMPLE_MICROSECONDS = 1000, PAGES_AT_ONCE = 2048 };

struct weft_heap_meter {
    weft_heap_meter *next;
    size_t peak, buffer;
    size_t expected, recent; /* resident after the last watched allocation; the peak since */
    unsigned generation;
    pthread_t thread;
    atomic_bool stops;
};

static _Atomic(weft_heap_meter *) meters; /* the list and its peaks are under the process lock */

/* Opens the file each time, because a descriptor would describe the parent after a fork. */
static weft_status read_statm(size_t *bytes)
{
    char text[128] = "", *rest = text;
    size_t pages[3]; /* mapped, resident, and resident but shared or from a file */
    const int fd = open("/proc/self/statm", O_RDONLY | O_CLOEXEC);
    const weft_status status = fd >= 0 && read(fd, text, sizeof text - 1) > 0
                                   ? WEFT_OK
                                   : weft_fail_errno("cannot read /proc/self/statm");

    if (fd >= 0)
        close(fd);
    for (size_t i = 0; i < WEFT_COUNT_OF(pages); i++)
        pages[i] = strtoull(rest, &rest, 10);
    *bytes = (pages[1] - weft_min(pages[1], pages[2])) * (size_t)getpagesize();
    return status;
}

/* The lock covers the read too: a stale value from before a trim would count as a buffer. */
weft_status weft_resident_read(size_t *bytes)
{
    if (!weft_resident_is_metered())
        return read_statm(bytes);
    weft_process_lock();
    const weft_status status = read_statm(bytes);
    for (weft_heap_meter *meter = meters; meter; meter = meter->next) {
        meter->peak = weft_max(meter->peak, *bytes);
        meter->recent = weft_max(meter->recent, *bytes);
    }
    weft_process_unlock();
    return status;
}

void weft_resident_expect(size_t bytes, size_t pending)
{
    if (!weft_resident_is_metered())
        return;
    weft_process_lock();
    for (weft_heap_meter *meter = meters; meter; meter = meter->next) {
        const size_t explained = weft_max(meter->expected, bytes);

        if (meter->recent > explained)
            meter->buffer = weft_max(meter->buffer, meter->recent - explained);
        meter->expected = bytes + pending;
        meter->recent = 0;
    }
    weft_process_unlock();
}

bool weft_resident_is_metered(void)
{
    return meters != NULL;
}

size_t weft_resident_missing(const void *data, size_t bytes)
{
    const size_t page = (size_t)getpagesize(), skip = (uintptr_t)data % page;
    const size_t pages = weft_divide_up(skip + bytes, page);
    unsigned char resident[PAGES_AT_ONCE];
    size_t missing = 0;

    for (size_t first = 0; first < pages; first += PAGES_AT_ONCE) {
        const size_t count = weft_min(PAGES_AT_ONCE, pages - first);

        if (mincore((char *)data - skip + first * page, count * page, resident) != 0)
            break; /* another thread has freed the block */
        for (size_t i = 0; i < count; i++)
            missing += !(resident[i] & 1);
    }
    return missing * page;
}

static void *sample(void *context)
{
    const weft_heap_meter *meter = context;
    size_t bytes;

    while (!meter->stops) {
        weft_resident_read(&bytes);
        usleep(SAMPLE_MICROSECONDS);
    }
    return NULL;
}

weft_status weft_heap_meter_start(weft_heap_meter **meter)
{
    const char *name = "heap_meter_start";

    if (!meter)
        return weft_fail(WEFT_ERR_INVALID, "%s: meter is NULL", name);
    *meter = NULL;
    weft_heap_meter *self = weft_calloc(sizeof *self, "a meter");
    weft_status status = self ? weft_resident_read(&self->peak) : WEFT_ERR_RESOURCE;
    if (status == WEFT_OK)
        status = weft_thread_start_small(&self->thread, "weft-meter", sample, self);
    if (status != WEFT_OK) {
        free(self);
        return weft_in(name, status);
    }
    self->expected = self->peak;
    self->generation = weft_process_generation();
    weft_process_lock();
    self->next = meters;
    meters = *meter = self;
    weft_process_unlock();
    return WEFT_OK;
}

size_t weft_heap_meter_stop(weft_heap_meter *meter, size_t *buffer_bytes)
{
    size_t bytes;

    if (buffer_bytes)
        *buffer_bytes = 0;
    if (!meter)
        return 0;
    weft_resident_read(&bytes);
    meter->stops = true;
    if (meter->generation == weft_process_generation())
        pthread_join(meter->thread, NULL);

    weft_process_lock();
    if (meters == meter)
        meters = meter->next;
    for (weft_heap_meter *other = meters; other; other = other->next)
        if (other->next == meter)
            other->next = meter->next;
    weft_process_unlock();
    bytes = meter->peak;
    if (buffer_bytes)
        *buffer_bytes = meter->buffer;
    free(meter);
    return bytes;
}
