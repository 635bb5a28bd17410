/* Choosing a back end. Ranks first try to meet on one host, which opens no port and loads no
 * library, and turn to the network once the store shows that the job has a second host. */
#include "backend/select.h"

#include "backend/hosts.h"
#include "backend/shm.h"
#include "base/numbers.h"
#include "base/process.h"
#include "bootstrap/join.h"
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
    return weft_network->load(version);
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

/* A meeting, and the interface that its listener is on. */
typedef struct site {
    weft_bootstrap meeting;
    weft_interface interface;
    weft_reservation reservation; /* a subgroup's */
} site;

static bool asks_for_ucx(const weft_group_config *config)
{
    return config->backend == weft_backend_ucx.name;
}

static weft_status settle_in(site *self, const char *toward)
{
    const weft_group_config *config = &self->meeting.config;

    weft_peer_info *info = &self->meeting.info;
    /* A rank that cannot join waits for no name. */
    const weft_route route = {toward, config->failure.status == WEFT_OK ? config->timeout_ms : 0,
                              config->spans_networks};

    info->process = weft_process_id();
    weft_cpus_find(&info->cpus);
    if (config->parent) {
        const weft_hosts_parent parent = weft_hosts_as_parent(config->parent);
        info->where = parent.infos[parent.rank].where;
        info->address = parent.infos[parent.rank].address;
        self->interface = parent.runtime->transport.interface;
    } else {
        WEFT_TRY(weft_host_hash_find(config->label, &info->where));
        WEFT_TRY(weft_interface_for(route, &self->interface));
    }
    self->meeting.address = self->interface.address;
    WEFT_TRY(weft_hmac_load(NULL));
    WEFT_TRY(weft_tcp_listen(&self->meeting.address, &self->meeting.listener));
    if (!config->parent)
        info->address = self->meeting.address;
    return WEFT_OK;
}

/* A failure to listen becomes the roster's, so that the others are told. */
static site *make_site(const weft_group_config *config, const char *toward)
{
    site *self = weft_calloc(sizeof *self, "start-up");

    if (!self)
        return NULL;
    self->meeting.config = *config;
    self->meeting.listener = -1;

    const weft_status status = settle_in(self, toward);
    if (config->failure.status == WEFT_OK)
        weft_error_keep(&self->meeting.config.failure, status);
    if (config->parent) {
        const weft_hosts_parent parent = weft_hosts_as_parent(config->parent);
        self->meeting.parent = parent.monitor;
        self->meeting.parent_infos = parent.infos;
        self->meeting.router = parent.runtime->router;
        self->reservation.address = config->key.address;
        self->reservation.port = weft_sockaddr_port(&self->meeting.address);
        weft_router_reserve(self->meeting.router, &self->reservation);
        self->meeting.info.group_id = self->reservation.id;
    }
    return self;
}

static weft_status close_site(site *self, weft_status status)
{
    if (self->meeting.router)
        weft_router_unreserve(self->meeting.router, &self->reservation);
    weft_fd_close(self->meeting.listener);
    free(self);
    return status;
}

static weft_status open_net(site *place, weft_backend_instance *instance)
{
    weft_bootstrap *meeting = &place->meeting;
    void *parent = meeting->config.parent;
    weft_runtime *runtime =
        parent ? weft_runtime_retain(weft_hosts_as_parent(parent).runtime) : weft_runtime_create();

    if (!runtime)
        return WEFT_ERR_RESOURCE;
    if (parent) {
        place->reservation.port = 0;
        weft_fd_close(meeting->listener);
    } else {
        runtime->transport.interface = place->interface;
        runtime->listener = meeting->listener;
    }
    meeting->listener = -1;
    const weft_status status =
        weft_hosts_open(&(weft_hosts_setup){&meeting->config, runtime, meeting->infos, meeting->id,
                                            meeting->secret},
                        instance);
    weft_runtime_release(runtime);
    return status;
}

/* Whether `ranks` (NULL: all) need no network. */
static bool share_a_host(const weft_group_config *config, const weft_peer_info *infos,
                         const int *ranks)
{
    for (int i = 1; i < config->size; i++)
        if (infos[ranks ? ranks[i] : i].where.host != infos[ranks ? ranks[0] : 0].where.host)
            return false;
    return !asks_for_ucx(config);
}

static weft_status open_by_network(const weft_group_config *config, weft_backend_instance *instance)
{
    if (config->parent &&
        share_a_host(config, weft_hosts_as_parent(config->parent).infos, config->parent_ranks))
        return weft_shm_open(config, instance);
    if (config->no_secret)
        WEFT_TRY(weft_error_raise(config->no_secret));

    site *place = make_site(config, config->toward);
    if (!place)
        return WEFT_ERR_RESOURCE;
    weft_status status = weft_meet_across_hosts(&place->meeting);
    if (status == WEFT_OK && share_a_host(config, place->meeting.infos, NULL)) {
        weft_group_config local = *config;
        local.key = (weft_key){place->meeting.id, place->meeting.secret};
        status = weft_shm_open(&local, instance);
    } else if (status == WEFT_OK) {
        status = open_net(place, instance);
    }
    return close_site(place, status);
}

static weft_status exchange_cards(site *place, const weft_group_config *config, void *shm)
{
    weft_call call = {WEFT_CALL_ALL_GATHER, WEFT_BYTES, .count = sizeof(weft_peer_info),
                      .timeout_ms = config->timeout_ms};
    weft_error own;
    weft_text refusal = {""};

    weft_error_keep(&own,
                    place ? weft_error_raise(&place->meeting.config.failure) : WEFT_ERR_RESOURCE);
    if (place && own.status == WEFT_OK) {
        call.src = (const char *)&place->meeting.info;
        call.dst = (char *)place->meeting.infos;
        return weft_backend_shm.run(shm, &call);
    }
    weft_text_add(&refusal, "to join: %s", own.message);
    call.kind = WEFT_CALL_REFUSED;
    call.refusal = refusal.chars;
    weft_backend_shm.run(shm, &call);
    return weft_error_raise(&own);
}

static weft_status open_instead(const weft_group_config *config, weft_backend_instance *instance)
{
    site *place = make_site(config, "127.0.0.1");
    void *shm = instance->state;
    const weft_status status = exchange_cards(place, config, shm);

    if (status == WEFT_OK && share_a_host(config, place->meeting.infos, NULL))
        return close_site(place, WEFT_OK);
    weft_backend_shm.leave(shm);
    weft_backend_shm.close(shm);
    if (!place)
        return status;
    place->meeting.id = weft_hash(config->key.address, instance->id);
    place->meeting.secret = instance->secret;
    return close_site(place, status == WEFT_OK ? open_net(place, instance) : status);
}

static weft_status open_across_hosts(weft_group_config config, weft_backend_instance *instance)
{
    WEFT_TRY(read_entry(config.store, more_networks_entry, &config.spans_networks));
    return open_by_network(&config, instance);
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
    return config->backend ? open_instead(config, instance) : WEFT_OK;
}

weft_status weft_backend_open(const weft_group_config *config, weft_backend_instance *instance)
{
    if (config->size == 1 || config->backend == weft_backend_shm.name)
        return weft_shm_open(config, instance);
    if (config->parent)
        return open_by_network(config, instance);

    const weft_status status = open_on_one_host(config, instance);
    return status == WEFT_RETRY && config->store ? open_across_hosts(*config, instance) : status;
}
