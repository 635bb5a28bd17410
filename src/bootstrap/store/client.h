/* A store at a TCP port: torchrun's, PyTorch's or rank 0's. */
#ifndef WEFT_BOOTSTRAP_STORE_CLIENT_H
#define WEFT_BOOTSTRAP_STORE_CLIENT_H

#include "bootstrap/store/job_secret.h"
#include "net/tcp.h"

#include <weft/group.h>

typedef struct weft_store_client {
    weft_sockaddr server;
    uint64_t timeout_ms; /* for which a proposal is tried again, since the server may come later */
    const weft_job_secret *job;
    /* The server is PyTorch's, which knows no handshake. Otherwise the first request finds out. */
    bool is_pytorchs;
    const char *host; /* optional: the server's name, looked up again while nobody answers */

    bool is_connected; /* to rank 0's server, by `fd` */
    int fd;
} weft_store_client;

/* `client` must outlive the store, and be closed afterwards. */
weft_store weft_tcp_store(weft_store_client *client);
void weft_store_client_close(weft_store_client *client);

#endif
