#include "backend/backend.h"

#include "backend/shm/shm.h"

#include <stdlib.h>
#include <string.h>

weft_status weft_backend_find(const char *name, const weft_backend **backend)
{
    const char *wanted = name ? name : getenv("WEFT_BACKEND");

    *backend = &weft_backend_shm;
    if (wanted && strcmp(wanted, weft_backend_shm.name) != 0)
        return weft_fail(WEFT_ERR_INVALID, "%s is \"%s\", but the only back end is shm",
                         name ? "backend" : "WEFT_BACKEND", wanted);
    return WEFT_OK;
}
