#include "net/interface.h"

#include "base/numbers.h"
#include "base/settings.h"

#include <arpa/inet.h>
#include <errno.h>
#include <ifaddrs.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static bool is_usable(const struct ifaddrs *entry)
{
    const weft_sockaddr *address = (const weft_sockaddr *)entry->ifa_addr;

    if (!address || !(entry->ifa_flags & IFF_UP))
        return false;
    return address->any.sa_family == AF_INET ||
           (address->any.sa_family == AF_INET6 && !IN6_IS_ADDR_LINKLOCAL(&address->v6.sin6_addr));
}

static weft_interface interface_of(const struct ifaddrs *entry)
{
    weft_interface interface = {""};

    /* An alias such as eth0:1 is no device of its own. */
    snprintf(interface.name, sizeof interface.name, "%.*s", (int)strcspn(entry->ifa_name, ":"),
             entry->ifa_name);
    memcpy(&interface.address, entry->ifa_addr,
           weft_sockaddr_size((const weft_sockaddr *)entry->ifa_addr));
    return interface;
}

weft_status weft_interfaces_digest(uint64_t *digest)
{
    struct ifaddrs *entries = NULL;

    *digest = 0;
    /* A sandbox may hide the interfaces from all of its processes, but a shortage hits only one. */
    if (getifaddrs(&entries) != 0 && (errno == EMFILE || errno == ENFILE || errno == ENOMEM))
        return weft_fail_errno("cannot find out which host this is");
    for (const struct ifaddrs *each = entries; each; each = each->ifa_next)
        if (is_usable(each) && each->ifa_addr->sa_family == AF_INET)
            *digest += weft_hash(0, interface_of(each).address.v4.sin_addr.s_addr);
    if (entries)
        freeifaddrs(entries);
    return WEFT_OK;
}

/* Finds the interface of that `name`, or with that `address`, or with neither the first that is not
 * loopback. IPv4 comes first, as in UCX. */
static bool find(const char *name, const weft_sockaddr *address, weft_interface *interface)
{
    struct ifaddrs *entries;
    bool found = false;

    if (getifaddrs(&entries) != 0)
        return false;
    for (const struct ifaddrs *each = entries; each; each = each->ifa_next) {
        if (!is_usable(each) || (found && interface->address.any.sa_family == AF_INET))
            continue;
        const weft_interface this = interface_of(each);
        if (name      ? strcmp(name, each->ifa_name) == 0
            : address ? memcmp(address, &this.address, weft_sockaddr_size(address)) == 0
                      : !(each->ifa_flags & IFF_LOOPBACK)) {
            *interface = this;
            found = true;
        }
    }
    freeifaddrs(entries);
    return found;
}

/* Connecting a UDP socket only looks the route up. */
static weft_status follow_route(const char *host, weft_sockaddr target, weft_interface *interface)
{
    const int fd = socket(target.any.sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    socklen_t size = weft_sockaddr_size(&target);
    weft_status status = WEFT_OK;
    weft_sockaddr source = {0};

    if (fd < 0 || connect(fd, &target.any, size) != 0 || getsockname(fd, &source.any, &size) != 0)
        status = weft_fail_errno("there is no route to %s", host);
    if (fd >= 0)
        close(fd);
    source = weft_sockaddr_at(source, 0);
    if (status == WEFT_OK && !find(NULL, &source, interface))
        status = weft_fail(WEFT_ERR_INVALID, "no interface leads to %s: set WEFT_INTERFACE", host);
    return status;
}

static weft_status follow_default_route(weft_interface *interface)
{
    FILE *routes = fopen("/proc/thread-self/net/route", "re");
    char line[256], name[IF_NAMESIZE], mask[16];
    bool found = false;

    while (routes && !found && fgets(line, sizeof line, routes))
        found = sscanf(line, "%15s %*s %*s %*s %*s %*s %*s %15s", name, mask) == 2 &&
                strcmp(mask, "00000000") == 0 && find(name, NULL, interface);
    if (routes)
        fclose(routes);
    if (found || find(NULL, NULL, interface))
        return WEFT_OK;
    return weft_fail(WEFT_ERR_INVALID, "this host has no network interface that is up");
}

bool weft_name_is_local_alias(const char *host, const weft_sockaddr *target)
{
    struct in6_addr number;
    return weft_sockaddr_is_loopback(target) && strcmp(host, "localhost") != 0 &&
           inet_pton(target->any.sa_family, host, &number) != 1;
}

weft_status weft_interface_for(const char *route_host, uint64_t timeout_ms, bool spans_networks,
                               weft_interface *interface)
{
    const char *name = weft_setting("WEFT_INTERFACE");
    weft_sockaddr target;

    if (name && !find(name, NULL, interface))
        return weft_fail(WEFT_ERR_INVALID,
                         "WEFT_INTERFACE is \"%s\", but must name an interface that is up and has "
                         "an address",
                         name);
    if (name)
        return WEFT_OK;
    if (!route_host)
        return follow_default_route(interface);
    WEFT_TRY(timeout_ms != 0 ? weft_sockaddr_await(route_host, 1, timeout_ms, &target)
                             : weft_sockaddr_resolve(route_host, 1, &target));
    if (weft_name_is_local_alias(route_host, &target))
        return follow_default_route(interface);
    /* Where loopback is all there is, the other networks were an earlier run's. */
    if (spans_networks && weft_sockaddr_is_loopback(&target) &&
        follow_default_route(interface) == WEFT_OK)
        return WEFT_OK;
    return follow_route(route_host, target, interface);
}
