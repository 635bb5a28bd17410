/* Choosing a back end. Ranks first try to meet on one host, which opens no port and loads no
 * library, and turn to the network once the store shows that the job has a second host. */
#include "backend/select.h"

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
    return weft_transport_load(version);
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
static weft_status announce_host(const weft_group_config *config)
{
    char own[ENTRY_BYTES], first[ENTRY_BYTES];
    weft_host_hash where;

    WEFT_TRY(weft_host_hash_find(NULL, &where));
    snprintf(own, sizeof own, "%0*" PRIx64 " %" PRIx64, DIGITS, where.host,
             weft_hash_text(0, config->label ? config->label : ""));
    memcpy(first, own, sizeof own);
    WEFT_TRY(weft_store_agree(config->store, first_host_entry, first, sizeof first));
    if (strncmp(first, own, DIGITS) != 0)
        WEFT_TRY(set_entry(config->store, more_networks_entry));
    return strcmp(first, own) == 0 ? WEFT_OK : set_entry(config->store, more_hosts_entry);
}

static weft_status check_one_host(const void *store)
{
    bool has_more;

    WEFT_TRY(read_entry(store, more_hosts_entry, &has_more));
    return has_more ? weft_fail(WEFT_RETRY, "the job has several hosts") : WEFT_OK;
}

static weft_status open_across_hosts(weft_group_config config, weft_backend_instance *instance)
{
    WEFT_TRY(read_entry(config.store, more_networks_entry, &config.spans_networks));
    return weft_hosts_open(&config, instance);
}

static weft_status open_on_one_host(const weft_group_config *config,
                                    weft_backend_instance *instance)
{
    weft_group_config local = *config;

    if (config->store) {
        WEFT_TRY(announce_host(config));
        WEFT_TRY(check_one_host(config->store));
        local.watch = check_one_host;
        local.context = config->store;
    }
    WEFT_TRY(weft_shm_open(&local, instance));
    return config->backend ? weft_hosts_open_instead(config, instance) : WEFT_OK;
}

weft_status weft_backend_open(const weft_group_config *config, weft_backend_instance *instance)
{
    if (config->size == 1 || config->backend == weft_backend_shm.name)
        return weft_shm_open(config, instance);
    if (config->parent)
        return weft_hosts_open(config, instance);

    const weft_status status = open_on_one_host(config, instance);
    return status == WEFT_RETRY && config->store ? open_across_hosts(*config, instance) : status;
}
