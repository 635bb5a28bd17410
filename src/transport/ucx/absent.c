/* The wire of a build without UCX. It never opens, so nothing else here is ever called. */
#include "transport/transport.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"
/* NOLINTBEGIN(misc-unused-parameters, readability-non-const-parameter) */

weft_status weft_transport_load(const char **version)
{
    return weft_fail(WEFT_ERR_SYSTEM,
                     "a group across hosts needs UCX, but weft was built without it: install "
                     "libucx-dev (Debian, Ubuntu), ucx-devel (Fedora) or conda-forge's ucx, and "
                     "build weft again");
}

weft_status weft_transport_open(const weft_interface *interface, int rank, int peers,
                                uint64_t token, weft_transport_handler *handler, void *context,
                                weft_transport **transport)
{
    return weft_transport_load(NULL);
}

const void *weft_transport_address(const weft_transport *transport, size_t *bytes)
{
    return NULL;
}

void weft_transport_connect(weft_transport *transport, int peer, const void *address)
{
}

bool weft_transport_is_connected(const weft_transport *transport, int peer)
{
    return false;
}

const char *weft_transport_fault(const weft_transport *transport, int peer)
{
    return NULL;
}

void weft_transport_send(weft_transport *transport, int peer, void *head, const void *data,
                         size_t bytes, bool offered, weft_completion *completion)
{
}

void weft_transport_fetch(weft_transport *transport, int peer, void *claim, void *data,
                          size_t bytes, weft_completion *completion)
{
}

void weft_transport_drop(weft_transport *transport, int peer, void *claim)
{
}

bool weft_transport_progress(weft_transport *transport)
{
    return false;
}

bool weft_transport_arm(weft_transport *transport)
{
    return false;
}

int weft_transport_descriptor(const weft_transport *transport)
{
    return -1;
}

void weft_transport_flush(weft_transport *transport)
{
}

bool weft_transport_is_flushed(weft_transport *transport, int peer)
{
    return true;
}

void weft_transport_close(weft_transport *transport)
{
}

/* NOLINTEND(misc-unused-parameters, readability-non-const-parameter) */
