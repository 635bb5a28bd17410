/* Where this process is: on which host, and behind which network interface. Host names play no
 * part, since containers share them and /etc/hosts maps them to loopback. */
#ifndef WEFT_STORE_PLACE_H
#define WEFT_STORE_PLACE_H

#include "store/tcp.h"

#include <net/if.h>

typedef struct weft_whereabouts {
    /* Equal for the processes of one running kernel, which share its cores. */
    uint64_t machine;
    /* Equal for those that also share a network namespace, and so reach each other's Unix sockets,
     * and that have the same label. */
    uint64_t host;
} weft_whereabouts;

/* `label` may be NULL. */
weft_status weft_whereabouts_find(const char *label, weft_whereabouts *where);

typedef struct weft_interface {
    char name[IF_NAMESIZE];
    weft_endpoint address; /* with port 0 */
} weft_interface;

/* Whether the name `host` has resolved to loopback, as `target`, although other hosts reach it by
 * the network. Debian maps a host's own name so. */
bool weft_name_misleads(const char *host, const weft_endpoint *target);

/* The one that WEFT_INTERFACE names, or else the one by which the host `toward` (optional) is
 * reached, or else that of the default route. It sends nothing. */
weft_status weft_interface_choose(const char *toward, weft_interface *interface);

#endif
