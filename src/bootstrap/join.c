#include "bootstrap/join.h"

/* How long a rank that cannot join looks for a root to tell. */
enum { REPORT_MS = 500 };

typedef struct attempts {
    weft_bootstrap *bootstrap;
    weft_status (*attempt)(weft_bootstrap *);
    weft_error last;
} attempts;

/* On a Unix socket, WEFT_RETRY is final, and sends the ranks to the network. An attempt there that
 * finds no root succeeds without a segment. */
static weft_poll poll_attempt(void *context)
{
    attempts *self = context;
    const weft_bootstrap *bootstrap = self->bootstrap;
    const weft_status status = self->attempt(self->bootstrap);

    weft_error_keep(&self->last, status);
    if (bootstrap->config.failure.status != WEFT_OK && weft_now() >= bootstrap->deadline)
        return WEFT_POLL_DONE;
    const bool repeats =
        bootstrap->local ? status == WEFT_OK && !bootstrap->local->segment : status == WEFT_RETRY;
    return repeats ? WEFT_POLL_IDLE : WEFT_POLL_DONE;
}

weft_status weft_bootstrap_run(weft_bootstrap *self, bool may_be_root,
                               weft_status (*attempt)(weft_bootstrap *),
                               weft_status (*explain)(weft_bootstrap *, const char *last_error))
{
    const weft_group_config *config = &self->config;
    const bool only_reports = config->failure.status != WEFT_OK && !may_be_root;
    attempts all = {self, attempt};

    self->deadline = weft_after(weft_now(), only_reports ? REPORT_MS : config->timeout_ms);
    weft_status status = weft_wait(&(weft_waiter){.poll = poll_attempt,
                                                  .context = &all,
                                                  .timeout_ms = config->timeout_ms,
                                                  .may_block = config->store != NULL});
    if (status == WEFT_ERR_TIMEOUT)
        status = explain(self, all.last.message);
    else if (status == WEFT_OK)
        status = weft_error_raise(&all.last);
    return config->failure.status != WEFT_OK && status != WEFT_ERR_INTERRUPTED
               ? weft_error_raise(&config->failure)
               : status;
}

void weft_bootstrap_set_failure(weft_bootstrap *self, weft_status status)
{
    if (self->config.failure.status != WEFT_OK || status == WEFT_OK)
        return;
    weft_error_keep(&self->config.failure, status);
    self->deadline = weft_after(weft_now(), REPORT_MS);
}

/* A user's jobs may share a secret, but not a key's address. All protocols use this label. */
weft_status weft_root_secret(const weft_bootstrap *self, const weft_sockaddr *address,
                             weft_secret *secret)
{
    const weft_key *key = &self->config.key;

    WEFT_TRY(weft_hmac(&key->secret, "hub", &key->address, sizeof key->address, secret));
    return weft_handshake_secret(secret, address, secret);
}

weft_status weft_bootstrap_finish(weft_bootstrap *self, const weft_join_reply *reply)
{
    self->id = reply->id;
    return weft_hmac(&self->config.key.secret, "group", &reply->salt, sizeof reply->salt,
                     &self->secret);
}

weft_status weft_bootstrap_watch_local(void *monitor)
{
    weft_local_monitor *local = &((weft_monitor *)monitor)->local;
    const bool scans = weft_local_monitor_takes_scan(local);

    for (int rank = 0; scans && rank < local->size; rank++)
        if (weft_local_monitor_is_gone(local, rank) && !atomic_load(&local->control->open))
            return weft_monitor_lose_local(monitor, rank, "start-up");
    if (local->node)
        weft_node_publish_wait(local->node, WEFT_IN_COLLECTIVE, (weft_hop){0},
                               weft_bootstrap_is_absent, local);
    return WEFT_OK;
}

weft_status weft_bootstrap_give_up_local(const weft_bootstrap *self, weft_status status)
{
    return weft_monitor_give_up_local(self->monitor, status, (weft_text){"start-up"},
                                      self->config.timeout_ms, weft_bootstrap_is_absent,
                                      self->local);
}
