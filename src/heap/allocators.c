#include "heap/allocators.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdbool.h>
#include <string.h>

/* The allocators' trim functions. Those that the process lacks are NULL. */
static int (*glibc_trim)(size_t pad);
static int (*jemalloc_control)(const char *name, void *old, size_t *old_bytes, void *value,
                               size_t bytes);
static void (*tcmalloc_release)(void);
static void (*mimalloc_collect)(bool force);

static void find(const char *name, void *pointer)
{
    const void *address = dlsym(RTLD_DEFAULT, name);
    memcpy(pointer, (const void *)&address, sizeof address);
}

static void find_all(void)
{
    find("malloc_trim", (void *)&glibc_trim);
    find("mallctl", (void *)&jemalloc_control);
    find("MallocExtension_ReleaseFreeMemory", (void *)&tcmalloc_release);
    find("mi_collect", (void *)&mimalloc_collect);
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
