/* The transport over UCX's active messages: a worker for each group, on a context for each job.
 *
 * A connection opens with a wireup message each way, sent once the sender's endpoint is up. UCX's
 * own handshake comes with the first larger message, and so never finds a half-made endpoint. If it
 * did, and the peer died just then, UCX 1.13 would abort the process. */
#include "base/numbers.h"
#include "base/wait.h"
#include "transport/ucx/library.h"

#include <stdlib.h>
#include <string.h>

enum { MESSAGE_ID = 0, WIREUP_ID = 1, CLOSE_TIMEOUT_MS = 1000 };

typedef struct endpoint {
    ucp_ep_h handle;
    ucs_status_t error;
    void *request; /* of a flush or a close */
    void *address; /* from the peer's wireup message, until `handle` is made */
    bool has_sent_wireup, has_received_wireup;
    /* Never cleared, since UCX sends a rendezvous' data later, by itself. Receiving such data sets
     * it too, since the peer's send waits for the acknowledgement. */
    bool needs_flush;
} endpoint;

typedef struct wireup {
    uint64_t token;
    int64_t rank;
} wireup;

typedef struct worker {
    weft_transport base;
    weft_transport_setup setup;
    ucp_worker_h handle;
    ucp_worker_attr_t attributes;
    int event_fd;
    wireup wireup;
    bool is_connecting; /* some endpoint may have yet to send its wireup message */
    endpoint endpoints[];
} worker;

static worker *worker_of(const weft_transport *transport)
{
    return (worker *)transport;
}

static bool has_token(const worker *self, const void *header)
{
    return memcmp(header, &self->setup.token, sizeof self->setup.token) == 0;
}

static ucs_status_t on_message(void *argument, const void *header, size_t header_bytes, void *data,
                               size_t bytes, const ucp_am_recv_param_t *param)
{
    const worker *self = argument;
    const bool is_rndv = (param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) != 0;

    if (header_bytes != WEFT_TRANSPORT_HEADER_BYTES || !has_token(self, header))
        return UCS_OK;
    self->setup.handler(self->setup.argument, header, data, bytes, is_rndv);
    return is_rndv ? UCS_INPROGRESS : UCS_OK;
}

static ucs_status_t on_wireup(void *argument, const void *header, size_t header_bytes,
                              void *address, size_t bytes, const ucp_am_recv_param_t *param)
{
    worker *self = argument;
    wireup peer = {.rank = -1};

    if (header_bytes == sizeof peer && has_token(self, header) &&
        !(param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV))
        memcpy(&peer, header, sizeof peer);
    if (peer.rank < 0 || peer.rank >= self->setup.size ||
        self->endpoints[peer.rank].has_received_wireup)
        return UCS_OK;
    endpoint *from = &self->endpoints[peer.rank];
    from->has_received_wireup = self->is_connecting = true;
    if ((from->address = malloc(bytes)))
        memcpy(from->address, address, bytes);
    else
        from->error = UCS_ERR_NO_MEMORY;
    return UCS_OK;
}

static const void *ucx_address(const weft_transport *transport, size_t *bytes)
{
    *bytes = worker_of(transport)->attributes.address_length;
    return worker_of(transport)->attributes.address;
}

static void on_error(void *argument, ucp_ep_h handle, ucs_status_t status)
{
    (void)handle;
    ((endpoint *)argument)->error = status;
}

static void ucx_connect(weft_transport *transport, int peer, const void *address)
{
    worker *self = worker_of(transport);
    endpoint *to = &self->endpoints[peer];
    const ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS |
                                                  UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                                                  UCP_EP_PARAM_FIELD_ERR_HANDLER,
                                    .address = address,
                                    .err_mode = UCP_ERR_HANDLING_MODE_PEER,
                                    .err_handler = {on_error, to}};

    if (to->handle || to->error != UCS_OK)
        return;
    weft_ucx_capture_log();
    to->error = weft_ucx.ucp_ep_create(self->handle, &params, &to->handle);
    if (to->error == UCS_OK)
        to->request = weft_ucx.ucp_ep_flush_nbx(to->handle, &(ucp_request_param_t){0});
    else
        to->handle = NULL;
    self->is_connecting = true;
}

/* Frees the endpoint's request if it has completed, or by `force`. Returns whether none is left. */
static bool free_request(endpoint *self, bool force)
{
    if (!UCS_PTR_IS_PTR(self->request))
        return true;
    if (!force && weft_ucx.ucp_request_check_status(self->request) == UCS_INPROGRESS)
        return false;
    weft_ucx.ucp_request_free(self->request);
    self->request = NULL;
    return true;
}

static void send_wireup(worker *self, endpoint *to)
{
    const ucp_request_param_t eager = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                       .flags = UCP_AM_SEND_FLAG_EAGER};

    to->has_sent_wireup = true;
    to->request =
        weft_ucx.ucp_am_send_nbx(to->handle, WIREUP_ID, &self->wireup, sizeof self->wireup,
                                 self->attributes.address, self->attributes.address_length, &eager);
    free_request(to, true);
}

static bool progress_wireup(worker *self)
{
    bool moved = false;

    self->is_connecting = false;
    for (int peer = 0; peer < self->setup.size; peer++) {
        endpoint *each = &self->endpoints[peer];
        if (each->address) {
            ucx_connect(&self->base, peer, each->address);
            free(each->address);
            each->address = NULL;
            moved = true;
        }
        if (!each->handle || each->has_sent_wireup || each->error != UCS_OK)
            continue;
        if (free_request(each, false))
            send_wireup(self, each);
        moved |= each->has_sent_wireup;
        self->is_connecting |= !each->has_sent_wireup;
    }
    return moved;
}

static bool ucx_is_connected(const weft_transport *transport, int peer)
{
    const endpoint *to = &worker_of(transport)->endpoints[peer];
    return (to->has_sent_wireup && to->has_received_wireup) || to->error != UCS_OK;
}

static const char *ucx_error(const weft_transport *transport, int peer)
{
    const ucs_status_t error = worker_of(transport)->endpoints[peer].error;
    return error == UCS_OK ? NULL : weft_ucx.ucs_status_string(error);
}

static void on_sent(void *request, ucs_status_t status, void *argument)
{
    weft_completion *completion = argument;

    weft_ucx.ucp_request_free(request);
    completion->on_done(completion, status == UCS_OK);
}

static void on_received(void *request, ucs_status_t status, size_t bytes, void *completion)
{
    (void)bytes;
    on_sent(request, status, completion);
}

/* UCX returns a request only for an operation that is still pending. */
static void complete_unless_pending(ucs_status_ptr_t outcome, weft_completion *completion)
{
    if (!UCS_PTR_IS_PTR(outcome))
        completion->on_done(completion, outcome == NULL);
}

enum {
    COMPLETION_FIELDS = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA |
    UCP_OP_ATTR_FIELD_MEMORY_TYPE
};

/* The worker, for an operation with `peer` that the next flush must cover. */
static worker *use_endpoint(weft_transport *transport, int peer)
{
    weft_ucx_capture_log();
    worker_of(transport)->endpoints[peer].needs_flush = true;
    return worker_of(transport);
}

static void ucx_send(weft_transport *transport, int peer, void *header, const void *data,
                     size_t bytes, bool is_rndv, weft_completion *completion)
{
    const worker *self = use_endpoint(transport, peer);
    const endpoint *to = &self->endpoints[peer];
    const ucp_request_param_t param = {.op_attr_mask = COMPLETION_FIELDS | UCP_OP_ATTR_FIELD_FLAGS,
                                       .flags =
                                           is_rndv ? UCP_AM_SEND_FLAG_RNDV : UCP_AM_SEND_FLAG_EAGER,
                                       .cb.send = on_sent,
                                       .user_data = completion,
                                       .memory_type = UCS_MEMORY_TYPE_HOST};

    memcpy(header, &self->setup.token, sizeof self->setup.token);
    if (to->error != UCS_OK)
        completion->on_done(completion, false);
    else
        complete_unless_pending(weft_ucx.ucp_am_send_nbx(to->handle, MESSAGE_ID, header,
                                                         WEFT_TRANSPORT_HEADER_BYTES, data, bytes,
                                                         &param),
                                completion);
}

static void ucx_recv_data(weft_transport *transport, int peer, void *rndv_desc, void *data,
                          size_t bytes, weft_completion *completion)
{
    const ucp_request_param_t param = {.op_attr_mask = COMPLETION_FIELDS,
                                       .cb.recv_am = on_received,
                                       .user_data = completion,
                                       .memory_type = UCS_MEMORY_TYPE_HOST};

    complete_unless_pending(weft_ucx.ucp_am_recv_data_nbx(use_endpoint(transport, peer)->handle,
                                                          rndv_desc, data, bytes, &param),
                            completion);
}

static void ucx_release_data(weft_transport *transport, int peer, void *rndv_desc)
{
    weft_ucx.ucp_am_data_release(use_endpoint(transport, peer)->handle, rndv_desc);
}

static bool ucx_progress(weft_transport *transport)
{
    worker *self = worker_of(transport);

    weft_ucx_capture_log();
    const bool moved = weft_ucx.ucp_worker_progress(self->handle) > 0;
    return (self->is_connecting && progress_wireup(self)) || moved;
}

static int ucx_arm(weft_transport *transport)
{
    const worker *self = worker_of(transport);
    return weft_ucx.ucp_worker_arm(self->handle) == UCS_OK ? self->event_fd : -1;
}

static void ucx_flush(weft_transport *transport)
{
    worker *self = worker_of(transport);

    weft_ucx_capture_log();
    for (endpoint *each = self->endpoints; each < self->endpoints + self->setup.size; each++) {
        if (!each->needs_flush || each->error != UCS_OK)
            continue;
        free_request(each, true);
        each->request = weft_ucx.ucp_ep_flush_nbx(each->handle, &(ucp_request_param_t){0});
    }
}

static bool ucx_is_flushed(weft_transport *transport, int peer)
{
    endpoint *to = &worker_of(transport)->endpoints[peer];
    return !to->has_sent_wireup || to->error != UCS_OK || free_request(to, false);
}

static bool free_requests(worker *self, bool force)
{
    bool none_left = true;

    for (int peer = 0; peer < self->setup.size; peer++)
        none_left &= free_request(&self->endpoints[peer], force);
    return none_left;
}

static weft_poll poll_requests(void *argument)
{
    worker *self = argument;

    while (!free_requests(self, false))
        if (weft_ucx.ucp_worker_progress(self->handle) == 0 && ucx_arm(&self->base) >= 0)
            return WEFT_POLL_IDLE;
    return WEFT_POLL_DONE;
}

static void ucx_close(weft_transport *transport)
{
    const ucp_request_param_t force = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                       .flags = UCP_EP_CLOSE_FLAG_FORCE};
    worker *self = worker_of(transport);

    weft_ucx_capture_log();
    free_requests(self, true);
    for (endpoint *each = self->endpoints; each < self->endpoints + self->setup.size; each++)
        if (each->handle)
            each->request = weft_ucx.ucp_ep_close_nbx(each->handle, &force);
    const weft_error kept = weft_error_save();
    weft_wait(&(weft_waiter){.poll = poll_requests,
                             .context = self,
                             .fds = &(struct pollfd){self->event_fd, POLLIN, 0},
                             .fd_count = 1,
                             .timeout_ms = CLOSE_TIMEOUT_MS,
                             .uninterruptible = true});
    weft_error_raise(&kept);
    free_requests(self, true);
    if (self->attributes.address)
        weft_ucx.ucp_worker_release_address(self->handle, self->attributes.address);
    if (self->handle)
        weft_ucx.ucp_worker_destroy(self->handle);
    weft_ucx_context_release(self->setup.context);
    for (int peer = 0; peer < self->setup.size; peer++)
        free(self->endpoints[peer].address);
    free(self);
}

static ucs_status_t set_handler(worker *self, unsigned id, ucp_am_recv_callback_t function)
{
    const ucp_am_handler_param_t handler = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                      UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
        .id = id,
        .flags = UCP_AM_FLAG_WHOLE_MSG,
        .cb = function,
        .arg = self};
    return weft_ucx.ucp_worker_set_am_recv_handler(self->handle, &handler);
}

static ucs_status_t start_worker(worker *self)
{
    const ucp_worker_params_t params = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                        .thread_mode = UCS_THREAD_MODE_SERIALIZED};
    ucs_status_t status =
        weft_ucx.ucp_worker_create(self->setup.context->handle, &params, &self->handle);

    self->attributes.field_mask =
        UCP_WORKER_ATTR_FIELD_ADDRESS | UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER;
    if (status == UCS_OK)
        status = set_handler(self, MESSAGE_ID, on_message);
    if (status == UCS_OK)
        status = set_handler(self, WIREUP_ID, on_wireup);
    if (status == UCS_OK)
        status = weft_ucx.ucp_worker_get_efd(self->handle, &self->event_fd);
    if (status == UCS_OK)
        status = weft_ucx.ucp_worker_query(self->handle, &self->attributes);
    if (status == UCS_OK && self->attributes.address_length > WEFT_TRANSPORT_ADDRESS_BYTES)
        status = UCS_ERR_EXCEEDS_LIMIT;
    return status;
}

static const weft_transport_ops ops;

static weft_status ucx_open(const weft_transport_setup *setup, weft_transport **transport)
{
    worker *self =
        weft_calloc(sizeof *self + (size_t)setup->size * sizeof(endpoint), "a group's links");
    weft_status status = self ? weft_ucx_context_retain(setup->context) : WEFT_ERR_RESOURCE;

    if (status != WEFT_OK) {
        free(self);
        return status;
    }
    self->base.ops = &ops;
    self->setup = *setup;
    self->wireup = (wireup){setup->token, setup->rank};

    const ucs_status_t started = start_worker(self);
    if (started != UCS_OK) {
        status = weft_ucx_fail("start its worker", started);
        ucx_close(&self->base);
        return status;
    }
    /* Over TCP a rendezvous saves no copy, so whatever fits one segment goes eagerly. A header may
     * fill the shortest segment of the worker's transports, which with RDMA is a few KiB. */
    self->base.eager_bytes = weft_max(self->attributes.max_am_header, WEFT_TRANSPORT_EAGER_BYTES);
    *transport = &self->base;
    return WEFT_OK;
}

static const weft_transport_ops ops = {
    .name = "UCX",
    .load = weft_ucx_load,
    .open = ucx_open,
    .address = ucx_address,
    .connect = ucx_connect,
    .is_connected = ucx_is_connected,
    .error = ucx_error,
    .send = ucx_send,
    .recv_data = ucx_recv_data,
    .release_data = ucx_release_data,
    .progress = ucx_progress,
    .arm = ucx_arm,
    .flush = ucx_flush,
    .is_flushed = ucx_is_flushed,
    .close = ucx_close,
};

const weft_transport_ops *weft_network = &ops;
