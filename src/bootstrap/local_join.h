/* The bootstrap on one host. The first rank to arrive is the root: it listens on a Unix socket at
 * the key's address, and passes the shared memory to each joiner. So every rank that has arrived is
 * watched, whichever is late, and two claims to one rank are always found. */
#ifndef WEFT_BOOTSTRAP_LOCAL_JOIN_H
#define WEFT_BOOTSTRAP_LOCAL_JOIN_H

#include "bootstrap/config.h"

/* Returns when all ranks have entered `monitor`. On failure the caller still departs from it. */
weft_status weft_local_bootstrap_run(const weft_group_config *config, weft_local_monitor *monitor);

#endif
