/* Mutual authentication on a new TCP connection, by challenge and response. The client and the
 * server alternate, and each message holds an HMAC of its number and of the nonces so far:
 *
 *   1  client  its nonce   the server can tell a peer from an outsider without waiting
 *   2  server  its nonce   the client now knows that the server has the secret
 *   3  client              the server now knows that message 1 was no replay */
#ifndef WEFT_NET_HANDSHAKE_H
#define WEFT_NET_HANDSHAKE_H

#include "base/secret.h"
#include "net/tcp.h"

enum { WEFT_HANDSHAKE_MESSAGES = 3 };

typedef struct weft_proof {
    uint64_t nonce[2];
    weft_secret mac;
} weft_proof;

typedef struct weft_handshake {
    weft_secret secret;
    bool is_client;

    /* The rest starts as zero. */
    int messages; /* sent or verified */
    uint64_t nonces[2][2];
    weft_proof incoming;
    size_t received;
} weft_handshake;

/* The secret for connections to `server` alone, so that nobody can relay a handshake to it from a
 * port of their own. */
weft_status weft_handshake_secret(const weft_secret *secret, const weft_sockaddr *server,
                                  weft_secret *bound);

/* One message at a time, for a caller that moves them itself. Verifying fails with
 * WEFT_ERR_REFUSED. A server then answers with zeros, which tells the client so. */
weft_status weft_handshake_compose(weft_handshake *self, weft_proof *message);
weft_status weft_handshake_verify(weft_handshake *self, const weft_proof *message);

/* Goes as far as it can without waiting. A wrong proof is WEFT_IO_CLOSED with EACCES. */
weft_io weft_handshake_advance(weft_handshake *self, int fd);

/* Connects `wait->fd` and runs the client's side. Close the descriptor after a failure too. */
weft_status weft_handshake_connect(const weft_sockaddr *server, const weft_secret *secret,
                                   weft_tcp_wait *wait);

static inline bool weft_handshake_is_done(const weft_handshake *self)
{
    return self->messages == WEFT_HANDSHAKE_MESSAGES;
}

/* On a server: whether the client has shown no proof yet. */
static inline bool weft_handshake_is_unverified(const weft_handshake *self)
{
    return self->messages == 0;
}

#endif
