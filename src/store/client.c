#include "store/client.h"

#include "base/numbers.h"
#include "base/process.h"
#include "base/wait.h"
#include "store/protocol.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

enum { TRY_MS = 3000, LONGEST_PAUSE_MS = 200 };

typedef struct query {
    const weft_store_client *client;
    weft_store_request request;
    char stored[WEFT_STORE_TEXT_BYTES];
    uint64_t began, next_try;
    weft_error outcome;
} query;

static weft_status converse(query *self, const weft_tcp_wait *line)
{
    char bytes[WEFT_STORE_REQUEST_BYTES];
    uint64_t length;

    WEFT_TRY(weft_tcp_send(line, bytes, weft_store_request_write(&self->request, bytes)));
    WEFT_TRY(weft_tcp_receive(line, &length, sizeof length));
    if (length >= sizeof self->stored)
        return weft_fail(WEFT_ERR_INVALID, "what answers there is no store of this job");
    self->stored[length] = '\0';
    return weft_tcp_receive(line, self->stored, length);
}

static weft_status try_once(query *self)
{
    const weft_tcp_wait line = {weft_tcp_dial(&self->client->server),
                                weft_after(weft_now(), weft_min(TRY_MS, self->client->timeout_ms))};
    const weft_status status =
        line.fd < 0 ? weft_fail(WEFT_ERR_PEER_LOST, "%s", strerror(errno)) : converse(self, &line);

    weft_fd_close(line.fd);
    return status;
}

static bool is_out_of_reach(weft_status status)
{
    return status == WEFT_ERR_PEER_LOST || status == WEFT_ERR_TIMEOUT;
}

/* The pauses grow, so that thousands of early ranks do not flood a late server's host. */
static weft_poll poll_query(void *context)
{
    query *self = context;

    if (weft_now() < self->next_try)
        return WEFT_POLL_IDLE;
    weft_error_keep(&self->outcome, try_once(self));
    const uint64_t now = weft_now();
    self->next_try = now + weft_min((now - self->began) / 4, LONGEST_PAUSE_MS * WEFT_MILLISECOND);
    /* A look is repeated by its caller, who has other things to watch. */
    return is_out_of_reach(self->outcome.status) && self->request.value[0] != '\0' ? WEFT_POLL_IDLE
                                                                                   : WEFT_POLL_DONE;
}

static weft_status agree(void *context, const char *key, char *value, size_t capacity)
{
    query self = {.client = context, .began = weft_now()};
    const weft_text server = weft_endpoint_text(&self.client->server);

    /* PyTorch's own clients put this slash before their keys. */
    snprintf(self.request.key, sizeof self.request.key, "/%s", key);
    snprintf(self.request.value, sizeof self.request.value, "%s", value);
    const weft_status status = weft_wait(&(weft_waiter){
        .poll = poll_query, .context = &self, .timeout_ms = self.client->timeout_ms});
    if (status == WEFT_ERR_TIMEOUT)
        return weft_fail(status,
                         "the store at %s did not answer within %g s (%s): check that rank 0 or "
                         "torchrun runs there",
                         server.chars, (double)self.client->timeout_ms / 1000,
                         self.outcome.message);
    WEFT_TRY(status);
    if (self.outcome.status == WEFT_OK)
        snprintf(value, capacity, "%s", self.stored);
    else if (!is_out_of_reach(self.outcome.status))
        return weft_fail(self.outcome.status, "the store at %s: %s", server.chars,
                         self.outcome.message);
    return WEFT_OK;
}

weft_store weft_tcp_store(weft_store_client *client)
{
    return (weft_store){agree, client};
}
