#include "backend/runtime.h"

#include "base/process.h"

#include <stdlib.h>

weft_runtime *weft_runtime_create(const weft_interface *interface, int listener)
{
    weft_runtime *runtime = weft_calloc(sizeof *runtime, "start-up");

    if (runtime)
        *runtime = (weft_runtime){1, {*interface, PTHREAD_MUTEX_INITIALIZER}, listener};
    return runtime;
}

weft_runtime *weft_runtime_retain(weft_runtime *runtime)
{
    runtime->references++;
    return runtime;
}

void weft_runtime_release(weft_runtime *runtime)
{
    if (--runtime->references > 0)
        return;
    weft_router_destroy(runtime->router);
    weft_fd_close(runtime->listener);
    pthread_mutex_destroy(&runtime->transport.lock);
    free(runtime);
}

weft_status weft_runtime_start_monitor(weft_runtime *runtime, weft_remote_monitor_setup *setup,
                                       weft_remote_monitor **monitor)
{
    if (!runtime->router) {
        const int listener = runtime->listener;
        runtime->listener = -1;
        WEFT_TRY(weft_router_create(setup->rank, setup->size, setup->infos, &setup->secret,
                                    listener, &runtime->router));
    }
    setup->router = runtime->router;
    return weft_remote_monitor_start(setup, monitor);
}
