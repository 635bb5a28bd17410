/* What the groups of one job across hosts share in a process. The job's first group makes
 * the runtime, subgroups inherit it, and it ends with its last group. */
#ifndef WEFT_BACKEND_RUNTIME_H
#define WEFT_BACKEND_RUNTIME_H

#include "monitor/remote.h"
#include "transport/transport.h"

typedef struct weft_runtime {
    atomic_int references;
    weft_transport_context transport;
    int listener;        /* until the router takes it over */
    weft_router *router; /* started by the first group */
} weft_runtime;

/* Takes over `listener`, unless it returns NULL. */
weft_runtime *weft_runtime_create(const weft_interface *interface, int listener);
weft_runtime *weft_runtime_retain(weft_runtime *runtime);
void weft_runtime_release(weft_runtime *runtime);

/* Starts a group's failure detection. It fills in the runtime's part of `setup`. */
weft_status weft_runtime_start_monitor(weft_runtime *runtime, weft_remote_monitor_setup *setup,
                                       weft_remote_monitor **monitor);

#endif
