/* Opening a group across hosts: the ranks exchange cards, and then each starts its sentinel, its
 * wire, the group of its host and its porter. */
#include "backend/hosts.h"

#include "backend/shm.h"
#include "base/process.h"
#include "coll/hier/collectives.h"

#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>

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

static weft_hier_group *make_net(const weft_hosts_setup *setup)
{
    const weft_group_config *config = setup->config;
    weft_hier_group *hier = weft_calloc(sizeof *hier, "a group");

    if (!hier)
        return NULL;
    hier->rank = config->rank;
    hier->size = config->size;
    hier->job_ranks = config->job_ranks;
    hier->kernels = config->kernels;
    hier->runtime = weft_runtime_retain(setup->runtime);
    memcpy(hier->infos, setup->infos, (size_t)hier->size * sizeof *hier->infos);
    weft_topology_init(&hier->topology, hier->infos, hier->size,
                       config->backend == weft_backend_ucx.name);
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
    weft_net_speak_for_host(hier, (uint32_t)setup->id);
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
              weft_calloc(weft_header_exchange_bytes(&hier->topology), "a group's headers")))
        return WEFT_ERR_RESOURCE;
    WEFT_TRY(weft_office_open(&hier->office, &hier->depot));
    WEFT_TRY(weft_hmac(secret, "wire", "", 0, &token));
    WEFT_TRY(weft_depot_open(&hier->depot, &hier->runtime->transport, token.words[0]));
    weft_hosts_enrol(hier);
    return WEFT_OK;
}

static weft_status start_sentinel(weft_hier_group *hier, const weft_hosts_setup *meeting)
{
    weft_remote_monitor_setup setup = {hier->rank,
                                       hier->size,
                                       meeting->secret,
                                       hier->infos,

                                       .address = "",
                                       .job_ranks = hier->job_ranks,
                                       .owner = meeting->config->owner,
                                       .id = hier->hier_parent.id,
                                       .on_news = on_news,
                                       .context = hier};

    if (hier->depot.transport)
        setup.address = weft_network->address(hier->depot.transport, &setup.address_bytes);
    WEFT_TRY(weft_runtime_start_monitor(hier->runtime, &setup, &hier->monitor));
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

static weft_status open_host(weft_hier_group *hier, const weft_hosts_setup *meeting)
{
    weft_backend_instance part;

    WEFT_TRY(weft_shm_open(
        &(weft_group_config){.rank = hier->topology.local_rank[hier->rank],
                             .size = hier->local_size,
                             .key = {weft_hash(meeting->id, (uint64_t)hier->host), meeting->secret},
                             .job_ranks = hier->host_job_ranks,
                             .owner = meeting->config->owner,
                             .timeout_ms = meeting->config->timeout_ms,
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

static weft_status start(weft_hier_group *hier, const weft_hosts_setup *meeting)
{
    const uint64_t timeout_ms = meeting->config->timeout_ms;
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

weft_status weft_hosts_open(const weft_hosts_setup *setup, weft_backend_instance *instance)
{
    weft_hier_group *hier = make_net(setup);
    const weft_status status = hier ? start(hier, setup) : WEFT_ERR_RESOURCE;

    if (status == WEFT_OK) {
        *instance = (weft_backend_instance){setup->config->backend == weft_backend_ucx.name
                                                ? &weft_backend_ucx
                                                : &weft_backend_hosts,
                                            hier, setup->id, setup->secret};
    } else if (hier) {
        weft_hosts_leave(hier);
        weft_hosts_close(hier);
    }
    return status;
}

weft_hosts_parent weft_hosts_as_parent(const void *state)
{
    const weft_hier_group *hier = state;
    return (weft_hosts_parent){hier->rank, hier->runtime, hier->infos, hier->monitor};
}
