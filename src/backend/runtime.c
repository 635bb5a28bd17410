#include "backend/runtime.h"

#include <stdlib.h>

weft_runtime *weft_runtime_acquire(weft_runtime *inherited, const weft_interface *interface)
{
    if (inherited) {
        inherited->references++;
        return inherited;
    }
    weft_runtime *runtime = weft_calloc(sizeof *runtime, "start-up");
    if (runtime)
        *runtime = (weft_runtime){1, {*interface, PTHREAD_MUTEX_INITIALIZER}};
    return runtime;
}

void weft_runtime_release(weft_runtime *runtime)
{
    if (--runtime->references > 0)
        return;
    weft_router_destroy(runtime->router);
    pthread_mutex_destroy(&runtime->transport.lock);
    free(runtime);
}
