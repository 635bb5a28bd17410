/* Who this process is, and how it finds the others. */
#ifndef WEFT_BOOTSTRAP_STORE_LAUNCH_H
#define WEFT_BOOTSTRAP_STORE_LAUNCH_H

#include "bootstrap/store/client.h"
#include "bootstrap/store/key.h"
#include "bootstrap/store/server.h"

#include <weft/status.h>

typedef struct weft_launch {
    int rank, size;
    weft_key key;
    weft_error secret_error;     /* why the job may open no port, if so */
    weft_store store;            /* without `agree` if the key was given: the job has one host */
    char route_host[NI_MAXHOST]; /* a host of the job, for choosing an interface; or empty */

    /* With a secret that is not from the store, `store` adds its digest to the names of the entries
     * in `shared`. So processes with different secrets never find each other. */
    weft_store shared;
    weft_job_secret job;
    weft_store_client client;
    weft_store_server *servers[2];
    bool is_confined; /* to this host, because the job's address is loopback here */
} weft_launch;

/* Takes each fact from `options`, or else from the launcher's variables. `inherited` (optional) is
 * the secret of a group that all ranks are in. Close it when the group has formed, and on failure
 * too. */
weft_status weft_launch_open(const weft_group_options *options, const weft_secret *inherited,
                             weft_launch *launch);

/* `status` is that of start-up. A timeout's message gains what may have kept a rank out. */
void weft_launch_close(weft_launch *launch, weft_status status);

/* Gives rank 0 of 1 without a launcher. It fails if a launcher gives a rank but no size, since a
 * job of several ranks must never pass for several jobs of one. */
weft_status weft_launcher_read(int *rank, int *size);

/* Whether a launcher started this process as one of its ranks. */
bool weft_launcher_is_present(void);

/* Whether the rank and the size are those of Slurm's step. */
bool weft_launcher_is_srun(void);

/* Whether a launcher of `size` ranks says that they are on several hosts. */
bool weft_launcher_spans_hosts(int size);

#endif
