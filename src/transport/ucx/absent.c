/* The transport of a build without UCX. It never opens, so it needs no other operation. */
#include "transport/transport.h"

static weft_status refuse_load(const char **version)
{
    (void)version;
    return weft_fail(WEFT_ERR_SYSTEM,
                     "a group across hosts needs UCX, but weft was built without it: install "
                     "libucx-dev (Debian, Ubuntu), ucx-devel (Fedora) or conda-forge's ucx, and "
                     "build weft again");
}

static weft_status refuse_open(const weft_transport_setup *setup, weft_transport **transport)
{
    (void)setup, (void)transport;
    return refuse_load(NULL);
}

const weft_transport_ops *weft_network =
    &(const weft_transport_ops){.name = "UCX", .load = refuse_load, .open = refuse_open};
