/* A store at a TCP port: torchrun's, PyTorch's or rank 0's. */
#ifndef WEFT_STORE_CLIENT_H
#define WEFT_STORE_CLIENT_H

#include "store/tcp.h"

#include <weft/group.h>

typedef struct weft_store_client {
    weft_endpoint server;
    uint64_t timeout_ms; /* for which a proposal is tried again, since the server may come later */
} weft_store_client;

/* `client` must outlive the store. */
weft_store weft_tcp_store(weft_store_client *client);

#endif
