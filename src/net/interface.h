/* Choosing the network interface by which this process reaches the other ranks. */
#ifndef WEFT_NET_INTERFACE_H
#define WEFT_NET_INTERFACE_H

#include "net/tcp.h"

#include <net/if.h>

typedef struct weft_interface {
    char name[IF_NAMESIZE];
    weft_sockaddr address; /* with port 0 */
} weft_interface;

/* A hash of this host's IPv4 addresses. */
weft_status weft_interfaces_digest(uint64_t *digest);

/* Whether the name `host` has resolved to loopback, as `target`, although other hosts reach it by
 * the network. Debian maps a host's own name so. */
bool weft_name_is_local_alias(const char *host, const weft_sockaddr *target);

/* Hints at the route to a job's other ranks. */
typedef struct weft_route {
    const char *toward;  /* optional: a host of the job */
    uint64_t timeout_ms; /* for its name to appear; 0: it must be there */
    bool spans_networks; /* some rank has another loopback than this one */
} weft_route;

/* Chooses the interface that WEFT_INTERFACE names; else the route to `toward`, unless that is a
 * loopback that the other ranks lack; else the default route. It sends nothing. */
weft_status weft_interface_for(weft_route route, weft_interface *interface);

static inline weft_status weft_interface_choose(const char *toward, weft_interface *interface)
{
    return weft_interface_for((weft_route){toward}, interface);
}

#endif
