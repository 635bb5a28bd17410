/* The bootstrap across hosts, in which the ranks exchange their weft_peer_info.
 *
 * With a store, the root is the first rank to write its address there. If nobody answers at that
 * address, the entry is an earlier run's, and the next entry serves. Without a store, the root of a
 * subgroup is its lowest rank in the parent, whose router tells the port. */
#include "bootstrap/join.h"

#include "base/amx.h"
#include "base/process.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    ACK_MS = 3000,       /* a slower root is replaced, which it notices */
    ACK_MS_PER_RANK = 5, /* since all ranks may be ahead in its queue */
    REPLY_MS = 1000,     /* after a joiner's timeout; a slower root is blamed for that timeout */
    ENTRY_BYTES = 96,
};

static bool is_root(const void *self, int rank)
{
    return rank == ((const weft_bootstrap *)self)->root;
}

static weft_status watch_root(void *context)
{
    const weft_bootstrap *self = context;

    weft_node_publish_wait(self->config.start_up, WEFT_IN_COLLECTIVE, (weft_hop){0}, is_root, self);
    return WEFT_OK;
}

typedef struct late_root {
    int rank;
    const char *state;
} late_root;

static bool describe_root(const void *context, int rank, weft_text *state)
{
    const late_root *root = context;

    weft_text_add(state, "%s", root->state);
    return rank == root->rank;
}

/* Words the failure of a wait for the root. `state` says what is known of the root. */
static weft_status diagnose_root(const weft_bootstrap *self, weft_status status, const char *state)
{
    const weft_rank_names names = weft_bootstrap_names(self, self->config.rank);

    if (status == WEFT_ERR_PEER_LOST)
        return weft_diagnose_loss(names, self->root, state, "start-up");
    weft_diagnose_wait(names, status, "start-up", self->config.timeout_ms, describe_root,
                       &(late_root){self->root, state});
    return status;
}

/* Fails only if the root does not answer. */
static weft_status receive_reply(weft_bootstrap *self, int fd, weft_join_request *request,
                                 weft_join_reply *reply)
{
    weft_tcp_wait wait = {fd, self->deadline, watch_root, self};
    weft_status status = weft_tcp_receive(&wait, reply, sizeof *reply);

    if (status == WEFT_ERR_TIMEOUT || status == WEFT_ERR_INTERRUPTED) {
        request->gave_up = status;
        wait.deadline = weft_after(weft_now(), REPLY_MS);
        WEFT_TRY(weft_tcp_send(&wait, request, sizeof *request));
        if (status == WEFT_ERR_TIMEOUT)
            status = weft_tcp_receive(&wait, reply, sizeof *reply);
    }
    WEFT_TRY(status);
    reply->error.message[sizeof reply->error.message - 1] = '\0';
    if (reply->error.status != WEFT_OK)
        return WEFT_OK;
    wait.deadline = weft_max(wait.deadline, weft_after(weft_now(), ACK_MS));
    WEFT_TRY(weft_tcp_receive(&wait, self->infos, (size_t)self->config.size * sizeof *self->infos));
    WEFT_TRY(weft_tcp_receive(&wait, &self->sharing, sizeof self->sharing));
    self->sharing.own = &self->cpus;
    return WEFT_OK;
}

static weft_status exchange(weft_bootstrap *self, const weft_sockaddr *address, weft_tcp_wait *wait)
{
    weft_secret secret;
    weft_join_request request;
    weft_join_ack ack;
    weft_join_reply reply;

    WEFT_TRY(weft_root_secret(self, address, &secret));
    weft_join_request_init(&request, &self->config);
    request.root_id = self->root_id;
    request.info = self->infos[self->config.rank];
    request.cpus = self->cpus;

    weft_status status = weft_handshake_connect(address, &secret, wait);
    if (status == WEFT_OK)
        status = weft_tcp_send(wait, &request, sizeof request);
    if (status == WEFT_OK)
        status = weft_tcp_receive(wait, &ack, sizeof ack);
    if (status == WEFT_ERR_INTERRUPTED)
        return diagnose_root(self, status, "");
    if (status != WEFT_OK)
        return status == WEFT_ERR_RESOURCE ? status : WEFT_RETRY;
    if (ack.root_id != self->root_id || ack.rank < 0 || ack.rank >= WEFT_MAX_RANKS)
        return weft_fail(WEFT_RETRY, "something else answers there");
    WEFT_TRY(weft_error_raise(&self->config.failure));

    self->root = (int)ack.rank % self->config.size;
    self->config.report->admitted_by = self->root + 1;
    status = receive_reply(self, wait->fd, &request, &reply);
    self->config.report->admitted_by = 0;
    if (status != WEFT_OK)
        return diagnose_root(self, status,
                             status == WEFT_ERR_PEER_LOST ? WEFT_DIED : WEFT_NO_ANSWER);
    WEFT_TRY(weft_error_raise(&reply.error));
    return weft_bootstrap_finish(self, &reply);
}

/* Fails with WEFT_RETRY if no root with the expected id is there, or if it has been replaced. */
static weft_status join(weft_bootstrap *self, const weft_sockaddr *address)
{
    const uint64_t ack_ms = ACK_MS + ACK_MS_PER_RANK * (uint64_t)self->config.size;
    weft_tcp_wait wait = {-1, weft_after(weft_now(), ack_ms)};
    const weft_status status = exchange(self, address, &wait);

    weft_fd_close(wait.fd);
    return status == WEFT_RETRY ? weft_in(weft_sockaddr_text(address).chars, status) : status;
}

/* ---- With a store */

/* The entries' names never change, so that builds with different protocols find each other. */
static weft_status agree_on_entry(const weft_bootstrap *self, uint64_t step,
                                  char entry[ENTRY_BYTES])
{
    const weft_text name = weft_format("weft-hub-%" PRIu64, self->entry + step);
    return weft_store_agree(self->config.store, name.chars, entry, ENTRY_BYTES);
}

/* Entries are written in order, so doubling steps pass those of many earlier runs quickly. */
static weft_status skip_to_last_entry(weft_bootstrap *self)
{
    for (uint64_t step = 1; step > 0;) {
        char entry[ENTRY_BYTES] = "";
        WEFT_TRY(agree_on_entry(self, step, entry));
        self->entry += entry[0] != '\0' ? step : 0;
        step = entry[0] != '\0' ? 2 * step : step / 2;
    }
    return WEFT_OK;
}

static weft_status check_not_replaced(const void *self)
{
    char next[ENTRY_BYTES] = "";

    WEFT_TRY(agree_on_entry(self, 1, next));
    return next[0] == '\0' ? WEFT_OK : weft_fail(WEFT_RETRY, "a rank could not reach the hub");
}

bool weft_root_entry_parse(const char *entry, uint64_t *root_id, weft_sockaddr *address)
{
    char *rest;

    *root_id = strtoull(entry, &rest, 16);
    return *rest == ' ' && weft_sockaddr_parse(rest + 1, address) == WEFT_OK;
}

static weft_status attempt_by_store(weft_bootstrap *self)
{
    const weft_text listener = weft_sockaddr_text(&self->address);
    const uint64_t host = self->infos[self->config.rank].host_hash.host;
    char own[ENTRY_BYTES] = "", entry[ENTRY_BYTES];
    weft_sockaddr root;

    self->root_id = weft_hash(weft_hash_text(host, listener.chars), weft_monotonic());
    if (self->listener >= 0)
        snprintf(own, sizeof own, "%016" PRIx64 " %.64s", self->root_id, listener.chars);
    memcpy(entry, own, sizeof own);
    WEFT_TRY(skip_to_last_entry(self));
    WEFT_TRY(agree_on_entry(self, 0, entry));
    if (strcmp(entry, own) == 0)
        return own[0] == '\0' ? WEFT_RETRY : weft_root_run(self);

    const weft_status status =
        weft_root_entry_parse(entry, &self->root_id, &root) ? join(self, &root) : WEFT_RETRY;
    self->entry += status == WEFT_RETRY;
    return status;
}

/* ---- A subgroup without a store */

static const char *exit_reason_of_root(const weft_bootstrap *self)
{
    return weft_remote_monitor_exit_reason(self->parent.monitor,
                                           self->config.parent_ranks[self->root]);
}

static weft_status watch_lookup(void *self)
{
    return exit_reason_of_root(self) ? WEFT_ERR_PEER_LOST : watch_root(self);
}

/* Joining may have to be retried, because the root may still be in an earlier bootstrap of the same
 * ranks. */
static weft_status attempt_by_parent(weft_bootstrap *self)
{
    const weft_tcp_wait wait = {-1, self->deadline, watch_lookup, self};
    weft_sockaddr root = self->parent.infos[self->config.parent_ranks[self->root]].address;

    if (self->root == self->config.rank)
        return self->listener >= 0 ? weft_root_run(self) : self->config.failure.status;
    const weft_status status = weft_router_lookup(self->parent.router, self->root_id, wait, &root);
    if (status == WEFT_ERR_PEER_LOST)
        return exit_reason_of_root(self) ? diagnose_root(self, status, exit_reason_of_root(self))
                                         : WEFT_RETRY;
    if (status == WEFT_ERR_TIMEOUT || status == WEFT_ERR_INTERRUPTED)
        return diagnose_root(self, status, WEFT_NEVER_ARRIVED);
    return status == WEFT_OK ? join(self, &root) : status;
}

/* ---- Either */

static weft_status explain(weft_bootstrap *self, const char *last_error)
{
    const weft_group_config *config = &self->config;

    if (!config->store)
        return diagnose_root(self, WEFT_ERR_TIMEOUT, WEFT_NEVER_ARRIVED);
    return weft_fail(WEFT_ERR_TIMEOUT,
                     "%s timed out in start-up (its timeout is %g s): the hosts do not reach "
                     "each other (%s). This rank is at %s; WEFT_INTERFACE chooses another network",
                     weft_rank_name(config->job_ranks, config->rank).chars,
                     (double)config->timeout_ms / 1000, last_error,
                     weft_sockaddr_text(&self->address).chars);
}

weft_status weft_tcp_bootstrap_run(weft_bootstrap *self)
{
    weft_group_config *config = &self->config;
    weft_status status;

    if (config->store) {
        config->watch = check_not_replaced;
        config->context = self;
        status = weft_bootstrap_run(self, self->listener >= 0, attempt_by_store, explain);
    } else {
        self->root_id = config->key.address;
        for (int rank = 1; rank < config->size; rank++)
            if (config->parent_ranks[rank] < config->parent_ranks[self->root])
                self->root = rank;
        status = weft_bootstrap_run(self, self->root == config->rank, attempt_by_parent, explain);
    }
    if (config->parent) {
        self->reservation.port = 0;
        weft_fd_close(self->listener);
        self->listener = -1;
    }
    return status;
}

static weft_status start_listening(weft_bootstrap *self, const char *route_host)
{
    const weft_group_config *config = &self->config;
    weft_peer_info *info = &self->infos[config->rank];
    /* A rank that cannot join waits for no name. */
    const uint64_t timeout_ms = config->failure.status == WEFT_OK ? config->timeout_ms : 0;

    if (config->parent) {
        *info = self->parent.infos[config->parent_ranks[config->rank]];
        self->address = weft_sockaddr_at(info->address, 0);
    } else {
        WEFT_TRY(weft_host_hash_find(config->label, &info->host_hash));
        WEFT_TRY(
            weft_interface_for(route_host, timeout_ms, config->spans_networks, &self->interface));
        self->address = self->interface.address;
    }
    info->process = weft_process_id();
    weft_cpus_find(&self->cpus);
    info->prefers_pytorch = weft_amx_prefers_pytorch();
    WEFT_TRY(weft_hmac_load(NULL));
    return weft_tcp_listen(&self->address, &self->listener);
}

weft_bootstrap *weft_tcp_bootstrap_open(const weft_group_config *config, const char *route_host,
                                        weft_bootstrap_parent parent)
{
    weft_bootstrap *self = weft_calloc(sizeof *self, "start-up");
    weft_peer_info *infos = weft_calloc((size_t)config->size * sizeof *infos, "start-up");

    if (!self || !infos) {
        free(self);
        free(infos);
        return NULL;
    }
    *self = (weft_bootstrap){*config, .listener = -1, .parent = parent, .infos = infos};
    weft_bootstrap_set_failure(self, start_listening(self, route_host));
    if (parent.router) {
        self->reservation.address = config->key.address;
        self->reservation.port = weft_sockaddr_port(&self->address);
        weft_router_reserve(parent.router, &self->reservation);
        self->infos[config->rank].group_id = self->reservation.id;
    } else {
        self->infos[config->rank].address = self->address;
    }
    return self;
}

void weft_tcp_bootstrap_close(weft_bootstrap *self)
{
    if (!self)
        return;
    if (self->parent.router)
        weft_router_unreserve(self->parent.router, &self->reservation);
    weft_fd_close(self->listener);
    free(self->infos);
    free(self);
}
