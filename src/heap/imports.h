/* Redirects a loaded library's calls of an imported function. */
#ifndef WEFT_HEAP_IMPORTS_H
#define WEFT_HEAP_IMPORTS_H

#include <weft/status.h>

typedef void weft_any_function(void);

/* Points the entries for `symbol` in the global offset table at `target`, in every loaded library
 * whose file name is `library`. Other threads may be calling through them. */
weft_status weft_imports_redirect(const char *library, const char *symbol,
                                  weft_any_function *target);

#endif
