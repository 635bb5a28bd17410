#include "bootstrap/store/client.h"

#include "base/numbers.h"
#include "base/process.h"
#include "base/wait.h"
#include "bootstrap/store/protocol.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

enum { TRY_MS = 3000, LONGEST_PAUSE_MS = 200, LOOK_UP_MS = 1000 };

typedef struct query {
    weft_store_client *client;
    weft_store_request request;
    char stored[WEFT_STORE_TEXT_BYTES];
    uint64_t began, next_try, next_look_up;
    weft_error outcome;
} query;

static weft_status send_request(const weft_tcp_wait *connection, const weft_store_request *request)
{
    char bytes[WEFT_STORE_REQUEST_BYTES];
    return weft_tcp_send(connection, bytes, weft_store_request_write(request, bytes));
}

static weft_status ask(const weft_tcp_wait *connection, const weft_store_request *request,
                       char reply[WEFT_STORE_TEXT_BYTES])
{
    uint64_t length;

    WEFT_TRY(send_request(connection, request));
    WEFT_TRY(weft_tcp_receive(connection, &length, sizeof length));
    if (length >= WEFT_STORE_TEXT_BYTES)
        return weft_fail(WEFT_ERR_INVALID, "what answers there is no store of this job");
    reply[length] = '\0';
    return weft_tcp_receive(connection, reply, length);
}

static weft_status compose(weft_handshake *handshake, weft_store_request *request)
{
    weft_proof proof;

    WEFT_TRY(weft_handshake_compose(handshake, &proof));
    weft_store_proof_format(&proof, request->key);
    return WEFT_OK;
}

/* The first reply may show instead that the server is PyTorch's. */
static weft_status authenticate(weft_store_client *client, const weft_tcp_wait *connection)
{
    weft_handshake handshake = {client->job->secret, .is_client = true};
    weft_store_request request = {"", ""};
    char reply[WEFT_STORE_TEXT_BYTES];
    weft_proof proof;

    WEFT_TRY(compose(&handshake, &request));
    WEFT_TRY(ask(connection, &request, reply));
    client->is_pytorchs = reply[0] == '\0';
    if (client->is_pytorchs)
        return WEFT_OK;
    if (!weft_store_proof_parse(reply, &proof))
        return weft_fail(WEFT_ERR_INVALID, "what answers there is no store of this job");
    if (weft_handshake_verify(&handshake, &proof) != WEFT_OK)
        return weft_fail(WEFT_ERR_REFUSED,
                         "this process was turned away, because its secret, from %s, is not rank "
                         "0's. If it is one of the ranks, " WEFT_SECRET_ADVICE,
                         client->job->source.chars);
    WEFT_TRY(compose(&handshake, &request));
    return send_request(connection, &request);
}

void weft_store_client_close(weft_store_client *client)
{
    if (client->is_connected)
        weft_fd_close(client->fd);
    client->is_connected = false;
}

static weft_status connect_to_server(weft_store_client *client, weft_tcp_wait *connection)
{
    connection->fd = client->fd = weft_tcp_connect(&client->server);
    client->is_connected = client->fd >= 0;
    return client->is_connected ? WEFT_OK : weft_fail(WEFT_ERR_PEER_LOST, "%s", strerror(errno));
}

static weft_status exchange(query *self)
{
    weft_store_client *client = self->client;
    weft_tcp_wait connection = {client->fd,
                                weft_after(weft_now(), weft_min(TRY_MS, client->timeout_ms))};

    if (!client->is_connected && !client->is_pytorchs) {
        WEFT_TRY(connect_to_server(client, &connection));
        WEFT_TRY(authenticate(client, &connection));
    }
    if (client->is_pytorchs) {
        weft_store_client_close(client);
        WEFT_TRY(connect_to_server(client, &connection));
    }
    return ask(&connection, &self->request, self->stored);
}

static weft_status try_once(query *self)
{
    const bool was_connected = self->client->is_connected;
    weft_status status = exchange(self);

    /* The server evicts idle connections when it has too many. */
    if (status == WEFT_ERR_PEER_LOST && was_connected) {
        weft_store_client_close(self->client);
        status = exchange(self);
    }
    if (status != WEFT_OK || self->client->is_pytorchs)
        weft_store_client_close(self->client);
    return status;
}

static bool is_out_of_reach(weft_status status)
{
    return status == WEFT_ERR_PEER_LOST || status == WEFT_ERR_TIMEOUT;
}

/* The name may have been that of an earlier container, at another address. */
static void look_up_again(query *self)
{
    weft_store_client *client = self->client;

    if (!client->host || weft_now() < self->next_look_up)
        return;
    /* A failure leaves the address as it is. */
    weft_sockaddr_resolve(client->host, weft_sockaddr_port(&client->server), &client->server);
    self->next_look_up = weft_after(weft_now(), LOOK_UP_MS);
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
    /* A read is not retried here: its caller repeats it, and has other things to watch. */
    if (!is_out_of_reach(self->outcome.status) || self->request.value[0] == '\0')
        return WEFT_POLL_DONE;
    look_up_again(self);
    return WEFT_POLL_IDLE;
}

static weft_status agree(void *context, const char *key, char *value, size_t capacity)
{
    query self = {.client = context, .began = weft_now()};

    /* PyTorch's own clients put this slash before their keys. */
    snprintf(self.request.key, sizeof self.request.key, "/%s", key);
    snprintf(self.request.value, sizeof self.request.value, "%s", value);
    self.next_look_up = weft_after(self.began, LOOK_UP_MS);
    const weft_status status = weft_wait(&(weft_waiter){.poll = poll_query,
                                                        .context = &self,
                                                        .timeout_ms = self.client->timeout_ms,
                                                        .may_block = true});
    const weft_text server = weft_sockaddr_text(&self.client->server);
    if (status == WEFT_ERR_TIMEOUT)
        return weft_fail(status,
                         "the store at %s did not answer within %g s (%s): check that rank 0 or "
                         "torchrun runs there, and was given that address",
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
