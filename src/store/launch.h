/* Who this process is, and how it finds the others. */
#ifndef WEFT_STORE_LAUNCH_H
#define WEFT_STORE_LAUNCH_H

#include "store/client.h"
#include "store/key.h"
#include "store/server.h"

#include <netdb.h>

typedef struct weft_launch {
    int rank, size;
    weft_key key;
    weft_store store;        /* without `agree` if the key was given: the job has one host */
    char toward[NI_MAXHOST]; /* a host of the job, for choosing an interface; or empty */
    weft_store_client client;
    weft_store_server *servers[2];
} weft_launch;

/* Takes each fact from `options`, or else from the launcher's variables. Close it when the group
 * has formed, and on failure too. */
weft_status weft_launch_open(const weft_group_options *options, weft_launch *launch);
void weft_launch_close(weft_launch *launch);

/* Whether a launcher started this process as one of its ranks. */
bool weft_launch_is_launched(void);

#endif
