/* Which host this process is on. Host names play no part, since containers share them and
 * /etc/hosts maps them to loopback. */
#ifndef WEFT_NET_HOST_ID_H
#define WEFT_NET_HOST_ID_H

#include "base/error.h"

typedef struct weft_host_hash {
    /* Equal for the processes of one running kernel, which share its cores. */
    uint64_t machine;
    /* Equal for those that also share a network namespace, and so reach each other's Unix sockets,
     * and that have the same label. */
    uint64_t host;
} weft_host_hash;

/* `label` may be NULL. */
weft_status weft_host_hash_find(const char *label, weft_host_hash *host_hash);

#endif
