/* Choosing a back end. Ranks first try the bootstrap for one host, which opens no port and loads no
 * library, and switch to TCP once the store shows that the job has a second host. */
#include "backend/select.h"

#include "backend/state.h"
#include "base/numbers.h"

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
 * only makes one host's ranks bootstrap over TCP. */
static weft_status announce_host(const weft_group_config *config)
{
    const weft_hosts_state *parent = config->parent;
    char own[ENTRY_BYTES], first[ENTRY_BYTES];
    weft_host_hash host_hash;

    if (parent)
        host_hash = parent->infos[parent->hier.rank].host_hash;
    else
        WEFT_TRY(weft_host_hash_find(NULL, &host_hash));
    snprintf(own, sizeof own, "%0*" PRIx64 " %" PRIx64, DIGITS, host_hash.host,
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

/* Whether `ranks` (NULL: all) need no network. */
static bool share_a_host(const weft_group_config *config, const weft_peer_info *infos,
                         const int *ranks)
{
    for (int i = 1; i < config->size; i++)
        if (infos[ranks ? ranks[i] : i].host_hash.host !=
            infos[ranks ? ranks[0] : 0].host_hash.host)
            return false;
    return config->backend != weft_backend_ucx.name;
}

static weft_bootstrap *open_tcp(const weft_group_config *config, const char *route_host)
{
    const weft_hosts_state *parent = config->parent;
    return weft_tcp_bootstrap_open(config, route_host,
                                   parent ? (weft_bootstrap_parent){parent->infos,
                                                                    parent->base.monitor.remote,
                                                                    parent->runtime->router}
                                          : (weft_bootstrap_parent){0});
}

static weft_status open_by_network(weft_group_config config, weft_backend_instance *instance)
{
    const weft_hosts_state *parent = config.parent;

    if (!parent)
        WEFT_TRY(read_entry(config.store, more_networks_entry, &config.spans_networks));
    else if (!config.store && share_a_host(&config, parent->infos, config.parent_ranks))
        return weft_shm_open(&config, instance);
    if (config.secret_error)
        WEFT_TRY(weft_error_raise(config.secret_error));

    weft_bootstrap *bootstrap = open_tcp(&config, config.route_host);
    weft_status status = bootstrap ? weft_tcp_bootstrap_run(bootstrap) : WEFT_ERR_RESOURCE;
    if (status == WEFT_OK && share_a_host(&config, bootstrap->infos, NULL)) {
        config.key = (weft_key){bootstrap->id, bootstrap->secret};
        status = weft_shm_open(&config, instance);
    } else if (status == WEFT_OK) {
        status = weft_hosts_open(bootstrap, instance);
    }
    weft_tcp_bootstrap_close(bootstrap);
    return status;
}

/* A rank without a `bootstrap`, or with a failure in it, refuses the call. */
static weft_status all_gather_infos(weft_bootstrap *bootstrap, uint64_t timeout_ms, void *shm)
{
    weft_call call = {WEFT_CALL_ALL_GATHER, WEFT_BYTES, .count = sizeof(weft_peer_info),
                      .timeout_ms = timeout_ms};
    const weft_error own = weft_error_capture(
        bootstrap ? weft_error_raise(&bootstrap->config.failure) : WEFT_ERR_RESOURCE);
    if (bootstrap && own.status == WEFT_OK) {
        const weft_peer_info info = bootstrap->infos[bootstrap->config.rank];
        call.src = (const char *)&info;
        call.dst = (char *)bootstrap->infos;
        return weft_backend_shm.run(shm, &call);
    }
    weft_text refusal = weft_format("to join: %s", own.message);
    call.kind = WEFT_CALL_REFUSED;
    call.refusal = refusal.chars;
    weft_backend_shm.run(shm, &call);
    weft_error_raise(&own);
    return bootstrap ? own.status : WEFT_ERR_RESOURCE;
}

/* The ranks of the shm group in `instance` have asked for a network back end. That group serves as
 * their bootstrap, and stays if they need no network. */
static weft_status replace_shm(const weft_group_config *config, weft_backend_instance *instance)
{
    weft_bootstrap *bootstrap = open_tcp(config, "127.0.0.1");
    weft_status status = all_gather_infos(bootstrap, config->timeout_ms, instance->state);
    const bool stays = status == WEFT_OK && share_a_host(config, bootstrap->infos, NULL);

    if (status == WEFT_OK) {
        bootstrap->sharing = ((const weft_shm_state *)instance->state)->sharing;
        bootstrap->sharing.own = &bootstrap->cpus;
    }
    if (!stays) {
        weft_backend_shm.leave(instance->state);
        weft_backend_shm.close(instance->state);
    }
    if (!stays && status == WEFT_OK) {
        bootstrap->id = weft_hash(config->key.address, instance->id);
        bootstrap->secret = instance->secret;
        status = weft_hosts_open(bootstrap, instance);
    }
    weft_tcp_bootstrap_close(bootstrap);
    return status;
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
    const bool may_use_network =
        config->parent ? config->backend == weft_backend_ucx.name : config->backend != NULL;
    return may_use_network ? replace_shm(config, instance) : WEFT_OK;
}

weft_status weft_backend_open(const weft_group_config *config, weft_backend_instance *instance)
{
    if (config->size == 1 || config->backend == weft_backend_shm.name)
        return weft_shm_open(config, instance);
    if (config->store ? config->size > WEFT_MAX_LOCAL_RANKS : config->parent != NULL)
        return open_by_network(*config, instance);

    const weft_status status = open_on_one_host(config, instance);
    return status == WEFT_RETRY && config->store ? open_by_network(*config, instance) : status;
}
