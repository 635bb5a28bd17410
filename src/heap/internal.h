/* What the files of heap/ share. */
#ifndef WEFT_HEAP_INTERNAL_H
#define WEFT_HEAP_INTERNAL_H

#include <weft/status.h>

#include <stddef.h>

/* Looks for the allocators' functions. It takes the loader's lock, so hold no other. */
void weft_allocators_find(void);

/* Call it after `weft_allocators_find`. */
void weft_allocators_trim(void);

typedef void weft_any_function(void);

/* Points the entries for `symbol` in the global offset table at `target`, in every loaded library
 * whose file name is `library`. Other threads may be calling through them. */
weft_status weft_imports_redirect(const char *library, const char *symbol,
                                  weft_any_function *target);

/* Makes room for a new block that has not been written yet. Call it without the process lock. */
void weft_limit_make_room(const void *data, size_t bytes);

void weft_tally_add(const void *data, size_t bytes);

/* Ignores a block that it does not know. */
void weft_tally_remove(const void *data);

#endif
