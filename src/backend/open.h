/* Opening the back ends. `shm` serves one host. `hosts` has shared memory within each host and UCX
 * between them, and `ucx` is the same with every rank counted as a host. */
#ifndef WEFT_BACKEND_OPEN_H
#define WEFT_BACKEND_OPEN_H

#include "backend/state.h"
#include "bootstrap/join.h"

/* Runs the bootstrap on one host too. */
weft_status weft_shm_open(const weft_group_config *config, weft_backend_instance *instance);

/* After the bootstrap across hosts. A job's first group makes the runtime, from its listener. */
weft_status weft_hosts_open(weft_bootstrap *bootstrap, weft_backend_instance *instance);

#endif
