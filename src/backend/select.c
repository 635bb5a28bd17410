/* Choosing a back end. Ranks first try to meet on one host, which opens no port and loads no
 * library, and turn to the network once the store shows that the job has a second host. */
#include "call/backend.h"

#include "backend/hosts.h"
#include "backend/shm.h"
#include "base/numbers.h"
#include "transport/transport.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char first_host_entry[] = "weft-host", more_hosts_entry[] = "weft-more-hosts",
                  more_networks_entry[] = "weft-more-networks";

enum { ENTRY_BYTES = 64, DIGITS = 16 };

weft_status weft_backend_choose(const char *name, const char **wanted)
{
    const weft_backend *const all[] = {&weft_backend_shm, &weft_backend_ucx, &weft_backend_hosts};
    const char *given = name ? name : getenv("WEFT_BACKEND");

    *wanted = NULL;
    for (size_t i = 0; given && i < WEFT_COUNT_OF(all); i++)
        if (strcmp(given, all[i]->name) == 0)
            *wanted = all[i]->name;
    if (given && !*wanted)
        return weft_fail(WEFT_ERR_INVALID, "%s is \"%s\", but must be shm, ucx or hosts",
                         name ? "backend" : "WEFT_BACKEND", given);
    return WEFT_OK;
}

weft_status weft_backend_check_network(const char **version)
{
    return weft_wire_load(version);
}

static weft_status set_entry(const weft_store *store, const char *name)
{
    return weft_store_agree(store, name, (char[ENTRY_BYTES]){"yes"}, ENTRY_BYTES);
}

static weft_status read_entry(const weft_store *store, const char *name, bool *is_set)
{
    char value[ENTRY_BYTES] = "";

    WEFT_TRY(weft_store_agree(store, name, value, sizeof value));
    *is_set = value[0] != '\0';
    return WEFT_OK;
}

/* A host is its network namespace and then its label. The entries may be an earlier run's, which
 * only makes one host's ranks meet by the network. */
static weft_status announce_host(const weft_roster *roster)
{
    char own[ENTRY_BYTES], first[ENTRY_BYTES];
    weft_whereabouts where;

    WEFT_TRY(weft_whereabouts_find(NULL, &where));
    snprintf(own, sizeof own, "%0*" PRIx64 " %" PRIx64, DIGITS, where.host,
             weft_hash_text(0, roster->label ? roster->label : ""));
    memcpy(first, own, sizeof own);
    WEFT_TRY(weft_store_agree(roster->store, first_host_entry, first, sizeof first));
    if (strncmp(first, own, DIGITS) != 0)
        WEFT_TRY(set_entry(roster->store, more_networks_entry));
    return strcmp(first, own) == 0 ? WEFT_OK : set_entry(roster->store, more_hosts_entry);
}

static weft_status check_one_host(const void *store)
{
    bool has_more;

    WEFT_TRY(read_entry(store, more_hosts_entry, &has_more));
    return has_more ? weft_fail(WEFT_ELSEWHERE, "the job has several hosts") : WEFT_OK;
}

static weft_status open_across_hosts(weft_roster roster, weft_membership *membership)
{
    WEFT_TRY(read_entry(roster.store, more_networks_entry, &roster.spans_networks));
    return weft_hosts_open(&roster, membership);
}

static weft_status open_on_one_host(const weft_roster *roster, weft_membership *membership)
{
    weft_roster local = *roster;

    if (roster->store) {
        WEFT_TRY(announce_host(roster));
        WEFT_TRY(check_one_host(roster->store));
        local.watch = check_one_host;
        local.context = roster->store;
    }
    WEFT_TRY(weft_shm_open(&local, membership));
    return roster->backend ? weft_hosts_open_instead(roster, membership) : WEFT_OK;
}

weft_status weft_backend_open(const weft_roster *roster, weft_membership *membership)
{
    if (roster->size == 1 || roster->backend == weft_backend_shm.name)
        return weft_shm_open(roster, membership);
    if (roster->parent)
        return weft_hosts_open(roster, membership);

    const weft_status status = open_on_one_host(roster, membership);
    return status == WEFT_ELSEWHERE && roster->store ? open_across_hosts(*roster, membership)
                                                     : status;
}
