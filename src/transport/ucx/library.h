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

/* Filled once weft_transport_load has succeeded. */
extern struct weft_ucx {
    WEFT_UCX_FUNCTIONS(WEFT_SYMBOL_MEMBER)
} weft_ucx;

/* UCX prints its complaints, such as that a peer has died, which weft reports itself. So unless
 * UCX_LOG_LEVEL is set, they are held back on a thread that has called this. */
void weft_ucx_hush(void);

/* Fails with `status` in words, and with the last thing that UCX wanted to print. */
weft_status weft_ucx_fail(const char *doing, ucs_status_t status);

/* A context for `interface`. The user's UCX_* variables take precedence over weft's choices, but
 * for those on which the wire's correctness rests. */
weft_status weft_ucx_open(const weft_interface *interface, ucp_context_h *context);
void weft_ucx_close(ucp_context_h context);

#endif
