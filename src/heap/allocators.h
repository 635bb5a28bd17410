/* Makes the process's allocator return its free pages to the system. Thread-safe. */
#ifndef WEFT_HEAP_ALLOCATORS_H
#define WEFT_HEAP_ALLOCATORS_H

/* Looks for the allocators' functions. It takes the loader's lock, so hold no other. */
void weft_allocators_find(void);

/* Call it after `weft_allocators_find`. */
void weft_allocators_trim(void);

#endif
