/* Assembling a back end. Across hosts a rank opens its transport, its remote monitor, the local
 * group of its host, and its progress threads, in that order. */
#include "backend/state.h"
#include "base/team.h"
#include "coll/hier/collectives.h"
#include "coll/shm/probe.h"
#include "p2p/p2p.h"

#include <stdlib.h>

static weft_rank_names names_of(const weft_group_config *config)
{
    return (weft_rank_names){config->rank, config->size, config->job_ranks, config->start_up};
}

static void add_local_node(weft_shm_state *self, const weft_group_config *config)
{
    weft_local_monitor *local = &self->monitor.local;
    const weft_node_setup *whole = config->hier_parent ? &self->monitor.names.node->setup : NULL;
    const uint64_t id = weft_hash(config->key.address, local->segment->inode);

    weft_local_monitor_add_node(local, &self->node, config->owner, whole ? whole->group : id,
                                whole ? whole->machine_ranks : local->size);
}

/* Bootstraps the ranks of this host. */
static weft_status open_local_group(weft_shm_state *self, const weft_group_config *config)
{
    weft_local_monitor *local = &self->monitor.local;

    local->rank = config->rank;
    local->size = config->size;
    local->job_ranks = config->job_ranks;
    local->node = config->start_up;
    local->report = config->report;
    const weft_status status = weft_local_bootstrap_run(config, &self->monitor);
    if (status != WEFT_OK && local->control && local->control->has_turned_away)
        weft_report_turned_away(status);
    WEFT_TRY(status);
    WEFT_TRY(weft_p2p_open_shm(&self->p2p));
    add_local_node(self, config);
    WEFT_TRY(
        weft_rounds_open(&self->rounds, &self->monitor, &local->segment->slots, config->kernels));

    self->sharing.own = &weft_local_monitor_own_state(local)->cpus;
    for (int rank = 0; rank < local->size; rank++)
        weft_cpu_sharing_add(&self->sharing, &local->control->members[rank].cpus);
    const bool is_oversubscribed = weft_cpu_sharing_apply(&self->sharing);
    self->rounds.cores = weft_min(weft_cpu_sharing_cores(), WEFT_MAX_TEAM);
    self->monitor.has_local = true;
    WEFT_TRY(
        weft_probe_run(&self->rounds, config->one_copy, is_oversubscribed, config->timeout_ms));
    weft_p2p_tune(&self->p2p, config->kernels, &self->rounds.tuning);
    return WEFT_OK;
}

weft_status weft_shm_open(const weft_group_config *config, weft_backend_instance *instance)
{
    weft_shm_state *self =
        config->failure.status == WEFT_OK ? weft_calloc(sizeof *self, "a group") : NULL;

    if (!self) { /* This rank only tells the others why it cannot join. */
        weft_group_config failed = *config;
        if (failed.failure.status == WEFT_OK)
            weft_error_keep(&failed.failure, WEFT_ERR_RESOURCE);
        return weft_local_bootstrap_run(
            &failed, &(weft_monitor){names_of(config),
                                     {config->rank, config->size, .node = config->start_up}});
    }
    self->monitor.names = names_of(config);
    weft_p2p_init(&self->p2p, &self->monitor);
    const weft_status status = open_local_group(self, config);
    if (status != WEFT_OK) {
        weft_shm_close(self);
        return status;
    }
    const weft_segment *segment = self->monitor.local.segment;
    self->monitor.names.node = &self->node;
    *instance = (weft_backend_instance){&weft_backend_shm, self, segment->inode,
                                        segment->control->secret, .prefers_pytorch = true};
    for (int rank = 0; rank < config->size; rank++)
        instance->prefers_pytorch &= segment->control->members[rank].prefers_pytorch;
    return WEFT_OK;
}

/* ---- Across hosts */

static weft_status init_hosts(weft_hosts_state *self, weft_bootstrap *bootstrap)
{
    const weft_group_config *config = &bootstrap->config;
    weft_hier_group *hier = &self->hier;

    self->base.monitor.names = names_of(config);
    weft_p2p_init(&self->base.p2p, &self->base.monitor);
    self->infos = bootstrap->infos;
    bootstrap->infos = NULL;
    *hier = (weft_hier_group){config->rank, config->size, .monitor = &self->base.monitor,
                              .p2p = &self->base.p2p, .local_group = &self->base.rounds};
    WEFT_TRY(weft_hier_open(hier, self->infos, config->backend == weft_backend_ucx.name));
    hier->monitor->topology = &hier->topology;
    hier->monitor->local.group_ranks = weft_topology_ranks(&hier->topology, hier->host);
    hier->p2p->is_oversubscribed = weft_cpu_sharing_apply(&bootstrap->sharing);

    if (!(self->local_job_ranks = weft_calloc((size_t)hier->local_size * sizeof(int), "a group")))
        return WEFT_ERR_RESOURCE;
    for (int i = 0; i < hier->local_size; i++)
        self->local_job_ranks[i] = config->job_ranks[weft_monitor_group_rank(hier->monitor, i)];
    return WEFT_OK;
}

static weft_status open_transport(weft_hosts_state *self, const weft_secret *secret)
{
    weft_hier_group *hier = &self->hier;
    weft_secret token;

    WEFT_TRY(weft_hmac(secret, "transport", "", 0, &token));
    WEFT_TRY(weft_p2p_open_net(hier->p2p, &self->runtime->transport, token.words[0]));
    weft_hosts_register(self);
    return WEFT_OK;
}

static void on_monitor_event(void *context, const weft_error *cause)
{
    weft_hosts_state *self = context;

    if (!self->base.monitor.has_local)
        return;
    if (cause)
        weft_local_monitor_break(&self->base.monitor.local, weft_error_raise(cause));
    weft_p2p_wake(&self->base.p2p);
}

static weft_status start_remote_monitor(weft_hosts_state *self, weft_bootstrap *bootstrap)
{
    const weft_group_config *config = &bootstrap->config;
    const weft_transport *transport = self->base.p2p.net.fragments.transport;
    weft_monitor *monitor = &self->base.monitor;

    if (!config->parent) {
        WEFT_TRY(weft_router_create(config->rank, config->size, self->infos, &bootstrap->secret,
                                    bootstrap->listener, &self->runtime->router));
        bootstrap->listener = -1;
    }
    weft_remote_monitor_setup remote = {.rank = config->rank,
                                        .size = config->size,
                                        .infos = self->infos,
                                        .router = self->runtime->router,
                                        .parent = bootstrap->parent.monitor,
                                        .parent_ranks = config->parent_ranks,
                                        .address = "",
                                        .job_ranks = config->job_ranks,
                                        .owner = config->owner,
                                        .id = weft_hash(config->key.address, bootstrap->id),
                                        .report = config->report,
                                        .machine_ranks = bootstrap->sharing.ranks,
                                        .on_event = on_monitor_event,
                                        .context = self};
    if (transport)
        remote.address = transport->ops->address(transport, &remote.address_bytes);
    WEFT_TRY(weft_remote_monitor_start(&remote, config->timeout_ms, &monitor->remote));
    monitor->names.node = weft_remote_monitor_node(monitor->remote);
    return WEFT_OK;
}

static bool is_local_rank_gone(const void *context, int local_rank)
{
    const weft_monitor *monitor = context;
    return weft_remote_monitor_exit_reason(monitor->remote,
                                           weft_monitor_group_rank(monitor, local_rank));
}

static weft_status check_remote(const void *monitor)
{
    return weft_remote_monitor_check(((const weft_monitor *)monitor)->remote);
}

static weft_status open_host(weft_hosts_state *self, const weft_bootstrap *bootstrap)
{
    const weft_hier_group *hier = &self->hier;

    WEFT_TRY(open_local_group(
        &self->base, &(weft_group_config){
                         .rank = hier->topology.local_rank[hier->rank],
                         .size = hier->local_size,
                         .key = {weft_hash(bootstrap->id, (uint64_t)hier->host), bootstrap->secret},
                         .job_ranks = self->local_job_ranks,
                         .owner = bootstrap->config.owner,
                         .report = bootstrap->config.report,
                         .timeout_ms = bootstrap->config.timeout_ms,
                         .kernels = bootstrap->config.kernels,
                         .one_copy = bootstrap->config.one_copy,
                         .is_gone = is_local_rank_gone,
                         .watch = check_remote,
                         .gone_context = hier->monitor,
                         .context = hier->monitor,
                         .hier_parent = hier->monitor}));
    /* The group may have failed before the local group existed. Pass that failure on now. */
    const weft_status status = check_remote(hier->monitor);
    return status == WEFT_OK ? weft_p2p_start_threads(hier->p2p)
                             : weft_local_monitor_break(&hier->monitor->local, status);
}

static weft_status start_hosts(weft_hosts_state *self, weft_bootstrap *bootstrap)
{
    const weft_group_config *config = &bootstrap->config;

    /* A rank that fails here still starts its monitor, to tell the others. */
    weft_error own = weft_error_capture(init_hosts(self, bootstrap));
    if (own.status == WEFT_OK)
        weft_error_keep(&own, open_transport(self, &bootstrap->secret));
    WEFT_TRY(start_remote_monitor(self, bootstrap));
    if (own.status == WEFT_OK)
        weft_error_keep(&own, open_host(self, bootstrap));
    if (own.status == WEFT_OK) /* This connects the leaders, and shows that the transport works. */
        return weft_hier_run(&self->hier,
                             &(weft_call){WEFT_CALL_BARRIER, .timeout_ms = config->timeout_ms});
    weft_monitor_break(&self->base.monitor,
                       weft_fail(WEFT_ERR_REFUSED, "%s cannot join: %s",
                                 weft_rank_name(config->job_ranks, config->rank).chars,
                                 own.message));
    return weft_error_raise(&own);
}

weft_status weft_hosts_open(weft_bootstrap *bootstrap, weft_backend_instance *instance)
{
    const bool is_ucx = bootstrap->config.backend == weft_backend_ucx.name;
    const weft_hosts_state *parent = bootstrap->config.parent;
    weft_hosts_state *self = weft_calloc(sizeof *self, "a group");

    if (self)
        self->runtime =
            weft_runtime_acquire(parent ? parent->runtime : NULL, &bootstrap->interface);
    if (!self || !self->runtime) {
        free(self);
        return WEFT_ERR_RESOURCE;
    }
    const weft_status status = start_hosts(self, bootstrap);
    if (status != WEFT_OK) {
        weft_hosts_leave(self);
        weft_hosts_close(self);
        return status;
    }
    *instance = (weft_backend_instance){is_ucx ? &weft_backend_ucx : &weft_backend_hosts, self,
                                        bootstrap->id, bootstrap->secret, .prefers_pytorch = true};
    for (int rank = 0; rank < self->hier.size; rank++)
        instance->prefers_pytorch &= self->infos[rank].prefers_pytorch;
    return WEFT_OK;
}
