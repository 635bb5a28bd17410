/* The messages of the bootstrap, and the rules by which the root admits a joiner. Their layout
 * never changes, because builds with different protocols must be able to refuse each other. */
#ifndef WEFT_BOOTSTRAP_JOIN_REQUEST_H
#define WEFT_BOOTSTRAP_JOIN_REQUEST_H

#include "bootstrap/config.h"
#include "net/topology.h"

/* Rises with every change of the layout of shared memory or of any message between ranks. */
#define WEFT_PROTOCOL 8

typedef struct weft_join_request {
    weft_secret secret; /* on a Unix socket. Over TCP it is zero, and a handshake comes first */
    char version[32];   /* with the protocol, since builds without one compare only this text */
    char backend[8];
    int32_t rank, size;
    uint64_t order;
    uint64_t thread;
    weft_error failure; /* why this rank cannot join */

    /* The rest serves only over TCP. */
    uint64_t root_id; /* names the root, since ports are reused */
    weft_peer_info info;
    weft_cpus cpus;
    int32_t process;
    /* A joiner that gives up repeats its request with these. Only the root knows who is missing. */
    weft_status gave_up;
    uint64_t timeout_ms;
} weft_join_request;

/* Over TCP the root sends this at once. */
typedef struct weft_join_ack {
    uint64_t root_id;
    int64_t rank;
} weft_join_ack;

/* On a Unix socket a good reply comes at once, with the memfd. Over TCP it comes when all ranks
 * have joined, and every rank's weft_peer_info follows, and then the joiner's weft_cpu_sharing. */
typedef struct weft_join_reply {
    weft_error error;
    uint64_t id;
    weft_secret salt; /* keeps the group's secret from whoever reads the store */
} weft_join_reply;

void weft_join_request_init(weft_join_request *request, const weft_group_config *config);

/* Fails if the group cannot form with this request from `process`, whose texts it first terminates.
 * `claims` records the process that has come as each rank, and starts as zeros. */
weft_status weft_join_request_check(int *claims, const weft_group_config *config,
                                    weft_join_request *request, int process);

#endif
