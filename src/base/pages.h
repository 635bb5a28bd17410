/* Large arrays, in huge pages where the kernel allows. Those save faults and page walks, both of
 * which are slow in a virtual machine. */
#ifndef WEFT_BASE_PAGES_H
#define WEFT_BASE_PAGES_H

#include <stddef.h>

/* Starts on a cache line, and is for free(). NULL if there is no memory. */
void *weft_pages_allocate(size_t bytes);

/* If an array that is about to be filled has no pages yet, gets them all in one call. */
void weft_pages_populate(void *data, size_t bytes);

#endif
