/* Measures this process's resident memory. Any thread; the process lock guards the meters. */
#ifndef WEFT_HEAP_RESIDENT_H
#define WEFT_HEAP_RESIDENT_H

#include <weft/status.h>

/* Reads the private resident bytes, and updates every running meter. */
weft_status weft_resident_read(size_t *bytes);

/* Reports a watched allocation to the meters: the resident bytes, and those it may still add. */
void weft_resident_expect(size_t bytes, size_t pending);

/* Whether any meter runs. */
bool weft_resident_is_metered(void);

/* How much of a block has no pages yet. */
size_t weft_resident_missing(const void *data, size_t bytes);

#endif
