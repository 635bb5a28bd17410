/* Opening a group across hosts: the ranks exchange cards, and then each starts its sentinel, its
 * wire, the group of its host and its porter. */
#include "backend/hosts.h"

#include "backend/shm.h"
#include "base/process.h"
#include "bootstrap/join.h"
#include "coll/hier/collectives.h"

#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>

/* A meeting, and the interface that its listener is on. */
typedef struct site {
    weft_meeting meeting;
    weft_interface interface;
} site;

static bool asks_for_ucx(const weft_group_config *config)
{
    return config->backend == weft_backend_ucx.name;
}

static weft_status settle_in(site *self, const char *toward)
{
    const weft_group_config *config = &self->meeting.config;
    const weft_hier_group *parent = config->parent;
    weft_peer_info *info = &self->meeting.info;
    /* A rank that cannot join waits for no name. */
    const weft_route route = {toward, config->failure.status == WEFT_OK ? config->timeout_ms : 0,
                              config->spans_networks};

    info->process = weft_process_id();
    weft_cpus_find(&info->cpus);
    if (parent) {
        info->where = parent->infos[parent->rank].where;
        self->interface = parent->interface;
    } else {
        WEFT_TRY(weft_host_hash_find(config->label, &info->where));
        WEFT_TRY(weft_interface_for(route, &self->interface));
    }
    info->endpoint = self->interface.address;
    WEFT_TRY(weft_hmac_load(NULL));
    return weft_tcp_listen(&info->endpoint, &self->meeting.listener);
}

/* A failure to listen becomes the roster's, so that the others are told. */
static site *make_site(const weft_group_config *config, const char *toward)
{
    site *self = weft_calloc(sizeof *self, "start-up");

    if (!self)
        return NULL;
    self->meeting.config = *config;
    self->meeting.parent = config->parent ? ((weft_hier_group *)config->parent)->monitor : NULL;
    self->meeting.listener = -1;

    const weft_status status = settle_in(self, toward);
    if (config->failure.status == WEFT_OK)
        weft_error_keep(&self->meeting.config.failure, status);
    return self;
}

static weft_status close_site(site *self, weft_status status)
{
    weft_fd_close(self->meeting.listener);
    free(self);
    return status;
}

static void on_news(void *context, const weft_error *cause)
{
    weft_hier_group *hier = context;

    if (cause && hier->shm)
        weft_backend_shm.abort(hier->shm, weft_error_raise(cause));
    weft_net_wake(hier);
}

static void on_work(void *hier)
{
    weft_net_wake(hier);
}

static void on_letter(void *hier, const weft_fragment_header *label, const char *payload,
                      size_t bytes)
{
    weft_office_take(&((weft_hier_group *)hier)->office, label, payload, bytes);
}

static weft_hier_group *make_net(const site *place)
{
    const weft_group_config *config = &place->meeting.config;
    weft_hier_group *hier = weft_calloc(sizeof *hier, "a group");

    if (!hier)
        return NULL;
    hier->rank = config->rank;
    hier->size = config->size;
    hier->job_ranks = config->job_ranks;
    hier->kernels = config->kernels;
    hier->interface = place->interface;
    memcpy(hier->infos, place->meeting.infos, (size_t)hier->size * sizeof *hier->infos);
    weft_topology_init(&hier->topology, hier->infos, hier->size, asks_for_ucx(config));
    hier->host = hier->topology.host_of[hier->rank];
    hier->local_size = weft_topology_local_size(&hier->topology, hier->host);
    hier->is_flat = hier->topology.hosts == hier->size;
    const weft_crowd crowd = weft_cards_crowd(hier->infos, hier->size, hier->rank);
    hier->is_crowded = weft_crowd_adapt(&crowd);
    hier->depot = (weft_depot){.rank = hier->rank,
                               .job_ranks = hier->job_ranks,
                               .topology = &hier->topology,
                               .on_letter = on_letter,
                               .on_work = on_work,
                               .context = hier};
    weft_net_speak_for_host(hier, (uint32_t)place->meeting.id);
    for (int index = 0; index < hier->local_size; index++)
        hier->host_job_ranks[index] = hier->job_ranks[hier->hier_parent.ranks[index]];
    pthread_mutex_init(&hier->lock, NULL);
    weft_process_lock();
    hier->wake = weft_fd_adopt(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    weft_process_unlock();
    return hier;
}

static weft_status equip(weft_hier_group *hier, const weft_secret *secret)
{
    weft_secret token;

    if (hier->wake < 0)
        return weft_fail_errno("cannot wait for the network");
    if (!(hier->turn.records =
              weft_calloc(weft_records_bytes(&hier->topology), "a group's headers")))
        return WEFT_ERR_RESOURCE;
    WEFT_TRY(weft_office_open(&hier->office, &hier->depot));
    WEFT_TRY(weft_hmac(secret, "wire", "", 0, &token));
    WEFT_TRY(weft_depot_open(&hier->depot, &hier->interface, token.words[0]));
    weft_hosts_enrol(hier);
    return WEFT_OK;
}

static weft_status start_sentinel(weft_hier_group *hier, weft_meeting *meeting)
{
    weft_remote_monitor_setup setup = {hier->rank,
                                       hier->size,
                                       meeting->secret,
                                       hier->infos,
                                       meeting->listener,
                                       .address = "",
                                       .job_ranks = hier->job_ranks,
                                       .owner = meeting->config.owner,
                                       .id = hier->hier_parent.id,
                                       .on_news = on_news,
                                       .context = hier};

    if (hier->depot.transport)
        setup.address = weft_transport_address(hier->depot.transport, &setup.address_bytes);
    meeting->listener = -1;
    WEFT_TRY(weft_remote_monitor_start(&setup, &hier->monitor));
    hier->depot.monitor = hier->monitor;
    return WEFT_OK;
}

static weft_poll poll_lines(void *context)
{
    weft_hier_group *hier = context;
    bool all = true;

    for (int distance = 1; distance < hier->size; distance *= 2)
        all &= weft_remote_monitor_knows(hier->monitor, (hier->rank + distance) % hier->size);
    return all ? WEFT_POLL_DONE : WEFT_POLL_IDLE;
}

/* Without lines this rank's news reaches nobody. The barrier finds ranks that never answer. */
static void await_lines(weft_hier_group *hier, uint64_t timeout_ms)
{
    enum { MOST_MS = 3000 };

    weft_wait(&(weft_waiter){.poll = poll_lines,
                             .context = hier,
                             .eventcount = &hier->eventcount,
                             .timeout_ms = weft_min(timeout_ms, MOST_MS),
                             .uninterruptible = true});
}

static bool is_neighbour_gone(const void *context, int index)
{
    const weft_hier_group *hier = context;
    return weft_remote_monitor_exit_reason(hier->monitor, hier->hier_parent.ranks[index]) != NULL;
}

static weft_status check_whole(const void *hier)
{
    return weft_remote_monitor_check(((const weft_hier_group *)hier)->monitor);
}

static weft_status open_host(weft_hier_group *hier, const weft_meeting *meeting)
{
    weft_backend_instance part;

    WEFT_TRY(weft_shm_open(
        &(weft_group_config){.rank = hier->topology.local_rank[hier->rank],
                             .size = hier->local_size,
                             .key = {weft_hash(meeting->id, (uint64_t)hier->host), meeting->secret},
                             .job_ranks = hier->host_job_ranks,
                             .owner = meeting->config.owner,
                             .timeout_ms = meeting->config.timeout_ms,
                             .kernels = hier->kernels,
                             .is_gone = is_neighbour_gone,
                             .watch = check_whole,
                             .context = hier,
                             .hier_parent = &hier->hier_parent},
        &part));
    hier->shm = hier->depot.shm = part.state;
    /* The news of an earlier break has passed it by. */
    const weft_status status = weft_remote_monitor_check(hier->monitor);
    return status == WEFT_OK ? WEFT_OK : weft_backend_shm.abort(hier->shm, status);
}

/* Tells the others, unless the group is broken already, and keeps this rank's own error. */
static weft_status withdraw(weft_hier_group *hier, weft_status status)
{
    weft_error own;

    weft_error_keep(&own, status);
    weft_remote_monitor_break(
        hier->monitor, weft_fail(WEFT_ERR_REFUSED, "%s cannot join: %s",
                                 weft_rank_name(hier->job_ranks, hier->rank).chars, own.message));
    return weft_error_raise(&own);
}

static weft_status start(weft_hier_group *hier, weft_meeting *meeting)
{
    const uint64_t timeout_ms = meeting->config.timeout_ms;
    weft_error own;

    weft_error_keep(&own, equip(hier, &meeting->secret));
    WEFT_TRY(start_sentinel(hier, meeting));
    await_lines(hier, timeout_ms);

    weft_status status = weft_error_raise(&own);
    if (status == WEFT_OK)
        status = open_host(hier, meeting);
    if (status == WEFT_OK)
        status = weft_porter_start(hier);
    if (status != WEFT_OK)
        return withdraw(hier, status);
    /* This connects the leaders, and shows that UCX reaches them. */
    return weft_hosts_run(hier, &(weft_call){WEFT_CALL_BARRIER, .timeout_ms = timeout_ms});
}

static weft_status open_net(site *place, weft_backend_instance *instance)
{
    weft_hier_group *hier = make_net(place);
    const weft_status status = hier ? start(hier, &place->meeting) : WEFT_ERR_RESOURCE;

    if (status == WEFT_OK) {
        *instance = (weft_backend_instance){
            asks_for_ucx(&place->meeting.config) ? &weft_backend_ucx : &weft_backend_hosts, hier,
            place->meeting.id, place->meeting.secret};
    } else if (hier) {
        weft_hosts_leave(hier);
        weft_hosts_close(hier);
    }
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

weft_status weft_hosts_open(const weft_group_config *config, weft_backend_instance *instance)
{
    const weft_hier_group *parent = config->parent;

    if (parent && share_a_host(config, parent->infos, config->parent_ranks))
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

weft_status weft_hosts_open_instead(const weft_group_config *config,
                                    weft_backend_instance *instance)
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
