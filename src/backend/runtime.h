/* What the groups of one job across hosts share in a process. The job's first group makes
 * the runtime, subgroups inherit it, and it ends with its last group. */
#ifndef WEFT_BACKEND_RUNTIME_H
#define WEFT_BACKEND_RUNTIME_H

#include "monitor/router.h"
#include "transport/transport.h"

#include <stdatomic.h>

typedef struct weft_runtime {
    atomic_int references;
    weft_transport_context transport;
    weft_router *router; /* started by the first group */
} weft_runtime;

/* Takes a reference to `inherited`, or if that is NULL makes a runtime. NULL without memory. */
weft_runtime *weft_runtime_acquire(weft_runtime *inherited, const weft_interface *interface);
void weft_runtime_release(weft_runtime *runtime);

#endif
