/* The wire of a build without UCX. It never opens, so nothing else here is ever called. */
#include "transport/transport.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"
/* NOLINTBEGIN(misc-unused-parameters, readability-non-const-parameter) */

weft_status weft_wire_load(const char **version)
{
    return weft_fail(WEFT_ERR_SYSTEM,
                     "a group across hosts needs UCX, but weft was built without it: install "
                     "libucx-dev (Debian, Ubuntu), ucx-devel (Fedora) or conda-forge's ucx, and "
                     "build weft again");
}

weft_status weft_wire_open(const weft_interface *interface, int rank, int peers, uint64_t token,
                           weft_wire_handler *handler, void *context, weft_wire **wire)
{
    return weft_wire_load(NULL);
}

const void *weft_wire_address(const weft_wire *wire, size_t *bytes)
{
    return NULL;
}

void weft_wire_connect(weft_wire *wire, int peer, const void *address)
{
}

bool weft_wire_is_connected(const weft_wire *wire, int peer)
{
    return false;
}

const char *weft_wire_fault(const weft_wire *wire, int peer)
{
    return NULL;
}

void weft_wire_send(weft_wire *wire, int peer, void *head, const void *data, size_t bytes,
                    bool offered, weft_errand *errand)
{
}

void weft_wire_fetch(weft_wire *wire, int peer, void *claim, void *data, size_t bytes,
                     weft_errand *errand)
{
}

void weft_wire_drop(weft_wire *wire, int peer, void *claim)
{
}

bool weft_wire_progress(weft_wire *wire)
{
    return false;
}

bool weft_wire_arm(weft_wire *wire)
{
    return false;
}

int weft_wire_descriptor(const weft_wire *wire)
{
    return -1;
}

void weft_wire_flush(weft_wire *wire)
{
}

bool weft_wire_is_flushed(weft_wire *wire, int peer)
{
    return true;
}

void weft_wire_close(weft_wire *wire)
{
}

/* NOLINTEND(misc-unused-parameters, readability-non-const-parameter) */
