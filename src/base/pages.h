/* Advice to the kernel about large arrays. It may refuse, which costs only time. */
#ifndef WEFT_BASE_PAGES_H
#define WEFT_BASE_PAGES_H

#include <stddef.h>

/* Asks for huge pages where they fit inside the array. They save faults and page walks, both of
 * which are slow in a virtual machine. */
void weft_pages_prefer_huge(void *data, size_t bytes);

/* If an array that is about to be filled has no pages yet, gets them all in one call. */
void weft_pages_populate(void *data, size_t bytes);

#endif
