/* Counts the blocks that this thread allocates. Without a started tally these do nothing. */
#ifndef WEFT_HEAP_TALLY_H
#define WEFT_HEAP_TALLY_H

#include <stddef.h>

void weft_tally_add(const void *data, size_t bytes);

/* Ignores a block that it does not know. */
void weft_tally_remove(const void *data);

#endif
