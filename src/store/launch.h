/* Who this process is, and how it finds the others. */
#ifndef WEFT_STORE_LAUNCH_H
#define WEFT_STORE_LAUNCH_H

#include "store/key.h"

typedef struct weft_launch {
    int rank, size;
    weft_key key;
} weft_launch;

/* Takes each fact from `options`, or else from the launcher's variables. */
weft_status weft_launch_read(const weft_group_options *options, weft_launch *launch);

#endif
