/* What the mocks of all vendors share. A misuse that the real libraries leave undefined ends the
 * process. */
#ifndef WEFT_GPU_MOCK_COMMON_BASE_H
#define WEFT_GPU_MOCK_COMMON_BASE_H

#include "../controls.h"

#include <stdbool.h>
#include <stddef.h>

#pragma GCC visibility push(default)
extern mock_controls mock;
#pragma GCC visibility pop

enum { DEVICES = 8 };

_Noreturn void misuse(const char *what);
void *zeroed(size_t bytes);

/* Appends `entry` to an array of `count` entries on the heap, and returns the new array. */
void *extended(void *array, size_t count, const void *entry, size_t bytes);

void run_detached(void *(*main)(void *), void *context);

/* How many devices that variable's list leaves. */
int count_visible(const char *variable);

/* Counts down a control that says which of some calls fails. */
bool is_due(atomic_int *countdown);

#endif
