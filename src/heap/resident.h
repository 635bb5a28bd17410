/* What the kernel has resident for this process. */
#ifndef WEFT_HEAP_RESIDENT_H
#define WEFT_HEAP_RESIDENT_H

#include <weft/status.h>

/* The private resident bytes. Every running meter learns of them. */
weft_status weft_resident_read(size_t *bytes);

/* Tells the meters of a watched allocation: what is resident at it, and what it may yet add. */
void weft_resident_expect(size_t bytes, size_t pending);

/* Whether any meter runs. */
bool weft_resident_is_metered(void);

/* How much of a block has no pages yet. */
size_t weft_resident_missing(const void *data, size_t bytes);

#endif
