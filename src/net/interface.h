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

/* Chooses the interface that WEFT_INTERFACE names; else the route to `route_host`, which is a host
 * of the job or NULL; else the default route. It sends nothing, and waits up to `timeout_ms` for
 * the name to appear. With `spans_networks` some rank has another loopback, so loopback is avoided.
 */
weft_status weft_interface_for(const char *route_host, uint64_t timeout_ms, bool spans_networks,
                               weft_interface *interface);

static inline weft_status weft_interface_choose(const char *route_host, weft_interface *interface)
{
    return weft_interface_for(route_host, 0, false, interface);
}

#endif
