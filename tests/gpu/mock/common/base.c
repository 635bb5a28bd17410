#include "base.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

mock_controls mock;

void misuse(const char *what)
{
    fprintf(stderr, "mock: %s\n", what);
    _exit(EXIT_FAILURE);
}

void *zeroed(size_t bytes)
{
    void *memory = calloc(1, bytes + 1);
    if (!memory)
        misuse("out of memory");
    return memory;
}

void *extended(void *array, size_t count, const void *entry, size_t bytes)
{
    char *longer = realloc(array, (count + 1) * bytes);

    if (!longer)
        misuse("out of memory");
    memcpy(longer + count * bytes, entry, bytes);
    return longer;
}

void run_detached(void *(*main)(void *), void *context)
{
    pthread_t thread;

    if (pthread_create(&thread, NULL, main, context) != 0)
        misuse("cannot start a thread");
    pthread_setname_np(thread, "mock");
    pthread_detach(thread);
}

int count_visible(const char *variable)
{
    const char *list = getenv(variable);
    int count = list && *list;

    for (const char *each = list; each && *each; each++)
        count += *each == ',';
    return list && count < DEVICES ? count : DEVICES;
}

bool is_due(atomic_int *countdown)
{
    return *countdown > 0 && --*countdown == 0;
}
