/* The eager and rendezvous protocols between hosts, over fragments. The transport has a rendezvous
 * of its own for each fragment, so an RTS needs no CTS. Everything needs the lock of weft_p2p. */
#ifndef WEFT_P2P_NET_H
#define WEFT_P2P_NET_H

#include "p2p/fragment.h"

typedef struct weft_net_p2p {
    weft_fragments fragments;
    weft_matcher *matcher;
    weft_list requests;
    struct weft_net_peer *peers; /* by rank */
} weft_net_p2p;

weft_status weft_net_p2p_open(weft_net_p2p *self, weft_matcher *matcher,
                              weft_transport_context *context, uint64_t token);

/* Closes the transport, after which no buffer is touched. A repeat does nothing. */
void weft_net_p2p_close(weft_net_p2p *self);

void weft_net_p2p_send(weft_net_p2p *self, weft_transfer *send);

/* Starts a receive that has matched this message. */
void weft_net_p2p_receive(weft_net_p2p *self, weft_transfer *receive, const weft_envelope *envelope,
                          const char *payload);

#endif
