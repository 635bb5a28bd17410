/* Finding the hub, and the guest's side of the meeting. */
#include "bootstrap/join.h"

#include "base/process.h"
#include "base/wait.h"
#include "net/handshake.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* A hub that is slower to welcome is passed over, which it notices. One that is slower to give a
 * verdict on a guest's timeout is blamed for it. */
enum { WELCOME_MS = 3000, VERDICT_MS = 1000, ENTRY_BYTES = 96, RETRY_MICROSECONDS = 1000 };

/* A user's jobs may share a secret, but not an address. */
weft_status weft_root_secret(const weft_bootstrap *meeting, const weft_sockaddr *address,
                             weft_secret *secret)
{
    const weft_key *key = &meeting->config.key;

    WEFT_TRY(weft_hmac(&key->secret, "hub", &key->address, sizeof key->address, secret));
    return weft_handshake_secret(secret, address, secret);
}

weft_status weft_meeting_conclude(weft_bootstrap *meeting, const weft_join_reply *verdict)
{
    meeting->id = verdict->id;
    return weft_hmac(&meeting->config.key.secret, "group", &verdict->salt, sizeof verdict->salt,
                     &meeting->secret);
}

/* With a good verdict come the cards. It fails only if the hub does not answer. */
static weft_status receive_verdict(weft_bootstrap *meeting, weft_tcp_wait *line, weft_visit *visit,
                                   weft_join_reply *verdict)
{
    weft_status status = weft_tcp_receive(line, verdict, sizeof *verdict);

    if (status == WEFT_ERR_TIMEOUT || status == WEFT_ERR_INTERRUPTED) {
        visit->gave_up = status;
        line->deadline = weft_after(weft_now(), VERDICT_MS);
        WEFT_TRY(weft_tcp_send(line, visit, sizeof *visit));
        if (status == WEFT_ERR_TIMEOUT)
            status = weft_tcp_receive(line, verdict, sizeof *verdict);
    }
    WEFT_TRY(status);
    verdict->error.message[sizeof verdict->error.message - 1] = '\0';
    if (verdict->error.status != WEFT_OK)
        return WEFT_OK;
    line->deadline = weft_max(line->deadline, weft_after(weft_now(), WELCOME_MS));
    return weft_tcp_receive(line, meeting->infos,
                            (size_t)meeting->config.size * sizeof(weft_peer_info));
}

typedef struct silence {
    int rank;
    const char *state;
} silence;

static bool is_silent(const void *context, int rank, weft_text *state)
{
    const silence *self = context;

    weft_text_add(state, "%s", self->state);
    return rank == self->rank;
}

/* Words the failure of a wait for the hub, which is `rank`. */
static weft_status blame_hub(const weft_bootstrap *meeting, weft_status status, silence hub)
{
    const weft_rank_names names = weft_bootstrap_names(meeting, meeting->config.rank);

    if (status == WEFT_ERR_PEER_LOST)
        return weft_diagnose_loss(names, hub.rank, WEFT_DIED, "start-up");
    weft_diagnose_wait(names, status, "start-up", meeting->config.timeout_ms, is_silent, &hub);
    return status;
}

/* A guest's wait for the hub. */
typedef struct hub_wait {
    const weft_bootstrap *meeting;
    int hub;
} hub_wait;

static bool is_hub(const void *context, int rank)
{
    return rank == ((const hub_wait *)context)->hub;
}

static weft_status watch_hub(void *context)
{
    const hub_wait *self = context;

    weft_node_publish_wait(self->meeting->config.start_up, WEFT_IN_COLLECTIVE, (weft_hop){0},
                           is_hub, self);
    return WEFT_OK;
}

static weft_status converse(weft_bootstrap *meeting, const weft_sockaddr *hub, weft_tcp_wait *line,
                            const weft_secret *secret, uint64_t number)
{
    weft_visit visit;
    weft_join_ack welcome;
    weft_join_reply verdict;

    memset(&visit, 0, sizeof visit); /* its padding travels too */
    visit.request = weft_join_request_make(&meeting->config);
    visit.request.failure = meeting->config.failure;
    visit.hub = number;
    visit.info = meeting->info;
    visit.process = getpid();
    visit.timeout_ms = meeting->config.timeout_ms;

    weft_status status = weft_handshake_connect(hub, secret, line);
    if (status == WEFT_ERR_RESOURCE)
        return status;
    if (status == WEFT_OK)
        status = weft_tcp_send(line, &visit, sizeof visit);
    if (status == WEFT_OK)
        status = weft_tcp_receive(line, &welcome, sizeof welcome);
    if (status == WEFT_ERR_INTERRUPTED)
        return blame_hub(meeting, status, (silence){-1, ""});
    if (status != WEFT_OK)
        return WEFT_RETRY;
    if (welcome.hub != number || welcome.rank < 0 || welcome.rank >= WEFT_MAX_RANKS)
        return weft_fail(WEFT_RETRY, "something else answers there");
    WEFT_TRY(weft_error_raise(&meeting->config.failure));

    hub_wait wait = {meeting, (int)welcome.rank % meeting->config.size};
    status = receive_verdict(
        meeting, &(weft_tcp_wait){line->fd, meeting->deadline, watch_hub, &wait}, &visit, &verdict);
    if (status != WEFT_OK)
        return blame_hub(meeting, status, (silence){wait.hub, WEFT_NO_ANSWER});
    WEFT_TRY(weft_error_raise(&verdict.error));
    return weft_meeting_conclude(meeting, &verdict);
}

/* Fails with WEFT_RETRY if that hub is not there, or has stepped down. */
static weft_status visit(weft_bootstrap *meeting, const weft_sockaddr *hub, uint64_t number)
{
    const weft_text name = weft_sockaddr_text(hub);
    weft_secret secret;

    WEFT_TRY(weft_root_secret(meeting, hub, &secret));
    weft_tcp_wait line = {-1, weft_after(weft_now(), WELCOME_MS)};
    const weft_status status = converse(meeting, hub, &line, &secret, number);
    weft_fd_close(line.fd);
    return status == WEFT_RETRY ? weft_in(name.chars, status) : status;
}

/* ---- A job's first group */

typedef struct search {
    weft_bootstrap *meeting;
    uint64_t index; /* of the entry in the store */
    weft_error outcome;
} search;

static weft_status agree_on_entry(const search *self, uint64_t index, char entry[ENTRY_BYTES])
{
    char name[32];

    snprintf(name, sizeof name, "weft-hub-%" PRIu64, index);
    return weft_store_agree(self->meeting->config.store, name, entry, ENTRY_BYTES);
}

/* Entries are written in order, so doubling steps pass those of many earlier runs quickly. */
static weft_status skip_to_last_entry(search *self)
{
    for (uint64_t step = 1; step > 0;) {
        char entry[ENTRY_BYTES] = "";
        WEFT_TRY(agree_on_entry(self, self->index + step, entry));
        self->index += entry[0] != '\0' ? step : 0;
        step = entry[0] != '\0' ? 2 * step : step / 2;
    }
    return WEFT_OK;
}

static weft_status check_not_passed_over(void *context)
{
    const search *self = context;
    char next[ENTRY_BYTES] = "";

    WEFT_TRY(agree_on_entry(self, self->index + 1, next));
    return next[0] == '\0' ? WEFT_OK : weft_fail(WEFT_RETRY, "a rank could not reach the hub");
}

bool weft_root_entry_parse(const char *entry, uint64_t *number, weft_sockaddr *hub)
{
    char *rest;

    *number = strtoull(entry, &rest, 16);
    return *rest == ' ' && weft_sockaddr_parse(rest + 1, hub) == WEFT_OK;
}

static weft_status try_last_entry(search *self)
{
    weft_bootstrap *meeting = self->meeting;
    const weft_text address = weft_sockaddr_text(&meeting->address);
    const uint64_t number =
        weft_hash(weft_hash_text(meeting->info.where.host, address.chars), weft_monotonic());
    char own[ENTRY_BYTES] = "", entry[ENTRY_BYTES];
    uint64_t theirs;
    weft_sockaddr hub;

    if (meeting->listener >= 0)
        snprintf(own, sizeof own, "%016" PRIx64 " %.64s", number, address.chars);
    memcpy(entry, own, sizeof own);
    WEFT_TRY(skip_to_last_entry(self));
    WEFT_TRY(agree_on_entry(self, self->index, entry));
    if (strcmp(entry, own) == 0)
        return own[0] == '\0' ? WEFT_RETRY
                              : weft_root_run(meeting, number, check_not_passed_over, self);

    const weft_status status =
        weft_root_entry_parse(entry, &theirs, &hub) ? visit(meeting, &hub, theirs) : WEFT_RETRY;
    self->index += status == WEFT_RETRY;
    return status;
}

static weft_poll poll_search(void *context)
{
    search *self = context;

    weft_error_keep(&self->outcome, try_last_entry(self));
    return self->outcome.status == WEFT_RETRY ? WEFT_POLL_IDLE : WEFT_POLL_DONE;
}

static weft_status meet_by_store(weft_bootstrap *meeting)
{
    const weft_group_config *config = &meeting->config;
    search self = {meeting};
    const weft_status status = weft_wait(
        &(weft_waiter){.poll = poll_search,
                       .context = &self,
                       .timeout_ms = meeting->listener >= 0 ? config->timeout_ms : WEFT_REPORT_MS,
                       .may_block = true});

    if (status != WEFT_ERR_TIMEOUT)
        return status != WEFT_OK ? status : weft_error_raise(&self.outcome);
    const weft_text own = weft_sockaddr_text(&meeting->address);
    return weft_fail(status,
                     "%s timed out in start-up (its timeout is %g s): the hosts do not reach "
                     "each other (%s). This rank is at %s; WEFT_INTERFACE chooses another network",
                     weft_rank_name(config->job_ranks, config->rank).chars,
                     (double)config->timeout_ms / 1000, self.outcome.message, own.chars);
}

/* ---- A subgroup */

static const char *exit_reason_of(const hub_wait *self)
{
    return weft_remote_monitor_exit_reason(self->meeting->parent,
                                           self->meeting->config.parent_ranks[self->hub]);
}

static weft_status watch_lookup(void *context)
{
    return exit_reason_of(context) ? WEFT_ERR_PEER_LOST : watch_hub(context);
}

static weft_status meet_by_parent(weft_bootstrap *meeting)
{
    const weft_group_config *config = &meeting->config;
    const uint64_t number = config->key.address;
    weft_status status = WEFT_RETRY;
    int hub = 0;

    for (int rank = 1; rank < config->size; rank++)
        hub = config->parent_ranks[rank] < config->parent_ranks[hub] ? rank : hub;
    if (hub == config->rank)
        return meeting->listener >= 0 ? weft_root_run(meeting, number, NULL, NULL)
                                      : weft_error_raise(&config->failure);
    if (config->failure.status != WEFT_OK)
        meeting->deadline = weft_after(weft_now(), WEFT_REPORT_MS);
    /* The hub may still be in an earlier meeting of the same ranks. */
    for (hub_wait wait = {meeting, hub}; status == WEFT_RETRY;) {
        const weft_tcp_wait how = {-1, meeting->deadline, watch_lookup, &wait};
        weft_sockaddr address = meeting->parent_infos[config->parent_ranks[hub]].address;
        status = weft_now() < meeting->deadline
                     ? weft_router_lookup(meeting->router, number, how, &address)
                     : WEFT_ERR_TIMEOUT;
        if (status == WEFT_ERR_PEER_LOST && exit_reason_of(&wait))
            return weft_diagnose_loss(weft_bootstrap_names(meeting, config->rank), hub,
                                      exit_reason_of(&wait), "start-up");
        if (status == WEFT_ERR_TIMEOUT || status == WEFT_ERR_INTERRUPTED)
            return blame_hub(meeting, status, (silence){hub, WEFT_NEVER_ARRIVED});
        if (status == WEFT_OK)
            status = visit(meeting, &address, number);
        else if (status == WEFT_ERR_PEER_LOST)
            status = WEFT_RETRY;
        if (status == WEFT_RETRY)
            usleep(RETRY_MICROSECONDS);
    }
    return status;
}

weft_status weft_meet_across_hosts(weft_bootstrap *meeting)
{
    const weft_error *own_failure = &meeting->config.failure;

    meeting->deadline = weft_after(weft_now(), meeting->config.timeout_ms);
    const weft_status status = meeting->parent ? meet_by_parent(meeting) : meet_by_store(meeting);
    return own_failure->status != WEFT_OK && status != WEFT_ERR_INTERRUPTED
               ? weft_error_raise(own_failure)
               : status;
}
