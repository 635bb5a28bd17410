/* Makes the process's allocator return its free pages to the system. Thread-safe. */
#include "heap/internal.h"

#include "base/library.h"
#include "base/numbers.h"

#include <pthread.h>

/* The allocators' trim functions. Those that the process lacks are NULL. */
static int (*glibc_trim)(size_t pad);
static int (*jemalloc_control)(const char *name, void *old, size_t *old_bytes, void *value,
                               size_t bytes);
static void (*tcmalloc_release)(void);
static void (*mimalloc_collect)(bool force);

static void find_all(void)
{
    static const weft_symbol symbols[] = {
        {"malloc_trim", (void *)&glibc_trim, .optional = true},
        {"mallctl", (void *)&jemalloc_control, .optional = true},
        {"MallocExtension_ReleaseFreeMemory", (void *)&tcmalloc_release, .optional = true},
        {"mi_collect", (void *)&mimalloc_collect, .optional = true}};

    weft_library_load(NULL, symbols, WEFT_COUNT_OF(symbols));
}

void weft_allocators_find(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_all);
}

void weft_allocators_trim(void)
{
    if (glibc_trim)
        glibc_trim(0);
    if (jemalloc_control) /* 4096 is MALLCTL_ARENAS_ALL */
        jemalloc_control("arena.4096.purge", NULL, NULL, NULL, 0);
    if (tcmalloc_release)
        tcmalloc_release();
    if (mimalloc_collect)
        mimalloc_collect(true);
}
