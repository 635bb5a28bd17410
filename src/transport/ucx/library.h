/* UCX's functions, found at run time, so that one host needs no UCX and any release will do. */
#ifndef WEFT_TRANSPORT_UCX_LIBRARY_H
#define WEFT_TRANSPORT_UCX_LIBRARY_H

#include "base/library.h"
#include "transport/transport.h"

#include <ucp/api/ucp.h>

#define WEFT_UCX_FUNCTIONS(X)         \
    X(ucp_am_data_release)            \
    X(ucp_am_recv_data_nbx)           \
    X(ucp_am_send_nbx)                \
    X(ucp_cleanup)                    \
    X(ucp_config_modify)              \
    X(ucp_config_read)                \
    X(ucp_config_release)             \
    X(ucp_ep_close_nbx)               \
    X(ucp_ep_create)                  \
    X(ucp_ep_flush_nbx)               \
    X(ucp_get_version)                \
    X(ucp_get_version_string)         \
    X(ucp_init_version)               \
    X(ucp_request_check_status)       \
    X(ucp_request_free)               \
    X(ucp_worker_arm)                 \
    X(ucp_worker_create)              \
    X(ucp_worker_destroy)             \
    X(ucp_worker_get_efd)             \
    X(ucp_worker_progress)            \
    X(ucp_worker_query)               \
    X(ucp_worker_release_address)     \
    X(ucp_worker_set_am_recv_handler) \
    X(ucs_status_string)

/* Filled once weft_ucx_load has succeeded. */
extern struct weft_ucx {
    WEFT_UCX_FUNCTIONS(WEFT_SYMBOL_MEMBER)
} weft_ucx;

/* As `load` of weft_transport_ops. */
weft_status weft_ucx_load(const char **version);

/* Keeps UCX's log lines on the calling thread from being printed, unless UCX_LOG_LEVEL is set. UCX
 * logs events such as a peer's death, which weft reports itself. */
void weft_ucx_capture_log(void);

/* Fails with `status` in words, and with the last captured log line. */
weft_status weft_ucx_fail(const char *doing, ucs_status_t status);

/* Adds a user of the job's ucp_context_h, making it for the first. The user's UCX_* variables take
 * precedence over weft's settings, except those on which the transport's correctness rests. */
weft_status weft_ucx_context_retain(weft_transport_context *context);
void weft_ucx_context_release(weft_transport_context *context);

#endif
