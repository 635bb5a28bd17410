/* Choosing and opening a back end. */
#ifndef WEFT_BACKEND_SELECT_H
#define WEFT_BACKEND_SELECT_H

#include "bootstrap/config.h"
#include "call/backend.h"

/* Sets `*wanted` to `name`, or if that is NULL to WEFT_BACKEND, or to NULL for the best. */
weft_status weft_backend_choose(const char *name, const char **wanted);

/* Runs the bootstrap, and opens the back end that suits the ranks' hosts. */
weft_status weft_backend_open(const weft_group_config *config, weft_backend_instance *instance);

#endif
