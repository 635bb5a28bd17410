/* A connection opens with a greeting each way, sent once its sender's endpoint is up. So UCX's own
 * handshake, which comes with the first larger message, never finds an endpoint half made. If it
 * did and the peer died just then, UCX 1.13 would abort the process. */
#include "transport/transport.h"

#include "base/wait.h"
#include "transport/ucx/library.h"

#include <stdlib.h>
#include <string.h>

enum { MESSAGE_ID = 0, GREETING_ID = 1, CLOSING_MS = 1000 };

typedef struct link {
    ucp_ep_h endpoint;
    ucs_status_t fault;
    void *request; /* of its flush or its closing */
    void *address; /* from a greeting, until there is an endpoint */
    bool has_greeted, is_greeted;
    /* It stays set, since UCX sends an offer's data later, by itself. Fetching counts too, since
     * the peer's send waits to hear of it. */
    bool needs_flush;
} link;

typedef struct greeting {
    uint64_t token;
    int64_t rank;
} greeting;

struct weft_transport {
    ucp_context_h context;
    ucp_worker_h worker;
    ucp_worker_attr_t attributes;
    int descriptor;
    weft_transport_handler *handler;
    void *handler_context;
    greeting greeting;
    int peers;
    bool is_connecting; /* some link may have yet to greet */
    link links[];
};

static bool has_token(const weft_transport *transport, const void *head)
{
    uint64_t token;

    memcpy(&token, head, sizeof token);
    return token == transport->greeting.token;
}

static ucs_status_t on_message(void *context, const void *head, size_t head_bytes, void *data,
                               size_t bytes, const ucp_am_recv_param_t *param)
{
    const weft_transport *transport = context;
    const bool offered = (param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) != 0;

    if (head_bytes != WEFT_TRANSPORT_HEAD_BYTES || !has_token(transport, head))
        return UCS_OK;
    transport->handler(transport->handler_context, head, data, bytes, offered);
    return offered ? UCS_INPROGRESS : UCS_OK;
}

static ucs_status_t on_greeting(void *context, const void *head, size_t head_bytes, void *address,
                                size_t bytes, const ucp_am_recv_param_t *param)
{
    weft_transport *transport = context;
    greeting peer = {.rank = -1};

    if (head_bytes == sizeof peer && has_token(transport, head) &&
        !(param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV))
        memcpy(&peer, head, sizeof peer);
    if (peer.rank < 0 || peer.rank >= transport->peers || transport->links[peer.rank].is_greeted)
        return UCS_OK;
    link *from = &transport->links[peer.rank];
    from->is_greeted = transport->is_connecting = true;
    if ((from->address = malloc(bytes)))
        memcpy(from->address, address, bytes);
    else
        from->fault = UCS_ERR_NO_MEMORY;
    return UCS_OK;
}

static ucs_status_t set_handler(weft_transport *transport, unsigned id,
                                ucp_am_recv_callback_t function)
{
    const ucp_am_handler_param_t handler = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                      UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
        .id = id,
        .flags = UCP_AM_FLAG_WHOLE_MSG,
        .cb = function,
        .arg = transport};
    return weft_ucx.ucp_worker_set_am_recv_handler(transport->worker, &handler);
}

static ucs_status_t start_worker(weft_transport *transport)
{
    const ucp_worker_params_t params = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                        .thread_mode = UCS_THREAD_MODE_SERIALIZED};
    ucs_status_t status =
        weft_ucx.ucp_worker_create(transport->context, &params, &transport->worker);

    transport->attributes.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS;
    if (status == UCS_OK)
        status = set_handler(transport, MESSAGE_ID, on_message);
    if (status == UCS_OK)
        status = set_handler(transport, GREETING_ID, on_greeting);
    if (status == UCS_OK)
        status = weft_ucx.ucp_worker_get_efd(transport->worker, &transport->descriptor);
    if (status == UCS_OK)
        status = weft_ucx.ucp_worker_query(transport->worker, &transport->attributes);
    if (status == UCS_OK && transport->attributes.address_length > WEFT_TRANSPORT_ADDRESS_BYTES)
        status = UCS_ERR_EXCEEDS_LIMIT;
    return status;
}

weft_status weft_transport_open(const weft_interface *interface, int rank, int peers,
                                uint64_t token, weft_transport_handler *handler, void *context,
                                weft_transport **transport)
{
    weft_transport *self =
        weft_calloc(sizeof *self + (size_t)peers * sizeof(link), "a group's links");
    weft_status status = self ? weft_ucx_open(interface, &self->context) : WEFT_ERR_RESOURCE;

    if (status != WEFT_OK) {
        free(self);
        return status;
    }
    self->handler = handler;
    self->handler_context = context;
    self->greeting = (greeting){token, rank};
    self->peers = peers;

    const ucs_status_t started = start_worker(self);
    if (started != UCS_OK) {
        status = weft_ucx_fail("start its worker", started);
        weft_transport_close(self);
        return status;
    }
    *transport = self;
    return WEFT_OK;
}

const void *weft_transport_address(const weft_transport *transport, size_t *bytes)
{
    *bytes = transport->attributes.address_length;
    return transport->attributes.address;
}

static void on_fault(void *context, ucp_ep_h endpoint, ucs_status_t status)
{
    (void)endpoint;
    ((link *)context)->fault = status;
}

void weft_transport_connect(weft_transport *transport, int peer, const void *address)
{
    link *to = &transport->links[peer];
    const ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS |
                                                  UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                                                  UCP_EP_PARAM_FIELD_ERR_HANDLER,
                                    .address = address,
                                    .err_mode = UCP_ERR_HANDLING_MODE_PEER,
                                    .err_handler = {on_fault, to}};

    if (to->endpoint || to->fault != UCS_OK)
        return;
    weft_ucx_hush();
    to->fault = weft_ucx.ucp_ep_create(transport->worker, &params, &to->endpoint);
    if (to->fault == UCS_OK)
        to->request = weft_ucx.ucp_ep_flush_nbx(to->endpoint, &(ucp_request_param_t){0});
    else
        to->endpoint = NULL;
    transport->is_connecting = true;
}

/* Frees the link's request if it has ended, or `anyway`. Says whether none is left. */
static bool reap(link *self, bool anyway)
{
    if (!UCS_PTR_IS_PTR(self->request))
        return true;
    if (!anyway && weft_ucx.ucp_request_check_status(self->request) == UCS_INPROGRESS)
        return false;
    weft_ucx.ucp_request_free(self->request);
    self->request = NULL;
    return true;
}

static void greet(weft_transport *transport, link *to)
{
    const ucp_request_param_t eagerly = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                         .flags = UCP_AM_SEND_FLAG_EAGER};

    to->has_greeted = true;
    to->request = weft_ucx.ucp_am_send_nbx(
        to->endpoint, GREETING_ID, &transport->greeting, sizeof transport->greeting,
        transport->attributes.address, transport->attributes.address_length, &eagerly);
    reap(to, true);
}

/* Says whether any link got further. */
static bool go_on_connecting(weft_transport *transport)
{
    bool moved = false;

    transport->is_connecting = false;
    for (link *each = transport->links; each < transport->links + transport->peers; each++) {
        if (each->address) {
            weft_transport_connect(transport, (int)(each - transport->links), each->address);
            free(each->address);
            each->address = NULL;
            moved = true;
        }
        if (!each->endpoint || each->has_greeted || each->fault != UCS_OK)
            continue;
        if (reap(each, false))
            greet(transport, each);
        moved |= each->has_greeted;
        transport->is_connecting |= !each->has_greeted;
    }
    return moved;
}

bool weft_transport_is_connected(const weft_transport *transport, int peer)
{
    const link *to = &transport->links[peer];
    return (to->has_greeted && to->is_greeted) || to->fault != UCS_OK;
}

const char *weft_transport_fault(const weft_transport *transport, int peer)
{
    const ucs_status_t fault = transport->links[peer].fault;
    return fault == UCS_OK ? NULL : weft_ucx.ucs_status_string(fault);
}

static void on_sent(void *request, ucs_status_t status, void *context)
{
    weft_completion *completion = context;

    weft_ucx.ucp_request_free(request);
    completion->end(completion, status == UCS_OK);
}

static void on_fetched(void *request, ucs_status_t status, size_t bytes, void *completion)
{
    (void)bytes;
    on_sent(request, status, completion);
}

/* Anything but a request means that the operation is over. */
static void end_unless_pending(ucs_status_ptr_t outcome, weft_completion *completion)
{
    if (!UCS_PTR_IS_PTR(outcome))
        completion->end(completion, outcome == NULL);
}

enum {
    ERRAND_FIELDS = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA |
    UCP_OP_ATTR_FIELD_MEMORY_TYPE
};

void weft_transport_send(weft_transport *transport, int peer, void *head, const void *data,
                         size_t bytes, bool offered, weft_completion *completion)
{
    link *to = &transport->links[peer];
    const ucp_request_param_t param = {.op_attr_mask = ERRAND_FIELDS | UCP_OP_ATTR_FIELD_FLAGS,
                                       .flags =
                                           offered ? UCP_AM_SEND_FLAG_RNDV : UCP_AM_SEND_FLAG_EAGER,
                                       .cb.send = on_sent,
                                       .user_data = completion,
                                       .memory_type = UCS_MEMORY_TYPE_HOST};

    weft_ucx_hush();
    to->needs_flush = true;
    memcpy(head, &transport->greeting.token, sizeof transport->greeting.token);
    if (to->fault != UCS_OK)
        completion->end(completion, false);
    else
        end_unless_pending(weft_ucx.ucp_am_send_nbx(to->endpoint, MESSAGE_ID, head,
                                                    WEFT_TRANSPORT_HEAD_BYTES, data, bytes, &param),
                           completion);
}

void weft_transport_fetch(weft_transport *transport, int peer, void *claim, void *data,
                          size_t bytes, weft_completion *completion)
{
    const ucp_request_param_t param = {.op_attr_mask = ERRAND_FIELDS,
                                       .cb.recv_am = on_fetched,
                                       .user_data = completion,
                                       .memory_type = UCS_MEMORY_TYPE_HOST};

    weft_ucx_hush();
    transport->links[peer].needs_flush = true;
    end_unless_pending(weft_ucx.ucp_am_recv_data_nbx(transport->worker, claim, data, bytes, &param),
                       completion);
}

void weft_transport_drop(weft_transport *transport, int peer, void *claim)
{
    weft_ucx_hush();
    transport->links[peer].needs_flush = true;
    weft_ucx.ucp_am_data_release(transport->worker, claim);
}

bool weft_transport_progress(weft_transport *transport)
{
    weft_ucx_hush();
    const bool moved = weft_ucx.ucp_worker_progress(transport->worker) > 0;
    return (transport->is_connecting && go_on_connecting(transport)) || moved;
}

bool weft_transport_arm(weft_transport *transport)
{
    return weft_ucx.ucp_worker_arm(transport->worker) == UCS_OK;
}

int weft_transport_descriptor(const weft_transport *transport)
{
    return transport->descriptor;
}

static bool reap_all(weft_transport *transport, bool anyway)
{
    bool none_left = true;

    for (link *each = transport->links; each < transport->links + transport->peers; each++)
        none_left &= reap(each, anyway);
    return none_left;
}

static weft_poll poll_requests(void *context)
{
    weft_transport *transport = context;

    while (!reap_all(transport, false))
        if (weft_ucx.ucp_worker_progress(transport->worker) == 0 && weft_transport_arm(transport))
            return WEFT_POLL_IDLE;
    return WEFT_POLL_DONE;
}

static void await_requests(weft_transport *transport)
{
    weft_error kept;

    weft_error_keep(&kept, WEFT_ERR_SYSTEM); /* a timeout here is nobody's error */
    weft_wait(&(weft_waiter){.poll = poll_requests,
                             .context = transport,
                             .fds = &(struct pollfd){transport->descriptor, POLLIN, 0},
                             .fd_count = 1,
                             .timeout_ms = CLOSING_MS,
                             .uninterruptible = true});
    weft_error_raise(&kept);
    reap_all(transport, true);
}

void weft_transport_flush(weft_transport *transport)
{
    weft_ucx_hush();
    for (link *each = transport->links; each < transport->links + transport->peers; each++) {
        if (!each->needs_flush || each->fault != UCS_OK)
            continue;
        reap(each, true);
        each->request = weft_ucx.ucp_ep_flush_nbx(each->endpoint, &(ucp_request_param_t){0});
    }
}

bool weft_transport_is_flushed(weft_transport *transport, int peer)
{
    link *to = &transport->links[peer];
    return !to->has_greeted || to->fault != UCS_OK || reap(to, false);
}

void weft_transport_close(weft_transport *transport)
{
    const ucp_request_param_t by_force = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                          .flags = UCP_EP_CLOSE_FLAG_FORCE};

    weft_ucx_hush();
    reap_all(transport, true);
    for (link *each = transport->links; each < transport->links + transport->peers; each++)
        if (each->endpoint)
            each->request = weft_ucx.ucp_ep_close_nbx(each->endpoint, &by_force);
    await_requests(transport);
    if (transport->attributes.address)
        weft_ucx.ucp_worker_release_address(transport->worker, transport->attributes.address);
    if (transport->worker)
        weft_ucx.ucp_worker_destroy(transport->worker);
    weft_ucx_close(transport->context);
    for (int peer = 0; peer < transport->peers; peer++)
        free(transport->links[peer].address);
    free(transport);
}
