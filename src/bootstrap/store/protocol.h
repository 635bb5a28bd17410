/* The part of PyTorch's TCPStore protocol that a weft_store needs, so that one client serves both
 * torchrun's store and weft's own. A request is
 *
 *   0, a magic number (4 bytes), 2 (compare and set), the key, "" (what it expects), the value
 *
 * Each string follows its length (8 bytes). The reply is one such string: what is stored.
 *
 * weft's server first needs a handshake, whose messages travel as the keys of requests without a
 * value, and as its reply. To PyTorch's server the first is a read that finds nothing. That server
 * takes one request a connection, and weft's any number. */
#ifndef WEFT_BOOTSTRAP_STORE_PROTOCOL_H
#define WEFT_BOOTSTRAP_STORE_PROTOCOL_H

#include "net/handshake.h"

enum {
    WEFT_STORE_TEXT_BYTES = 128, /* room for a key or a value, with its final zero */
    WEFT_STORE_REQUEST_BYTES = 6 + 3 * 8 + 2 * (WEFT_STORE_TEXT_BYTES - 1),
};

typedef struct weft_store_request {
    char key[WEFT_STORE_TEXT_BYTES], value[WEFT_STORE_TEXT_BYTES];
} weft_store_request;

typedef enum weft_parse { WEFT_INCOMPLETE, WEFT_PARSED, WEFT_MALFORMED } weft_parse;

/* Parses the first request in any bytes, of which it takes `*taken`. It never finds
 * WEFT_STORE_REQUEST_BYTES of them incomplete. */
weft_parse weft_store_request_parse(const char *bytes, size_t count, weft_store_request *request,
                                    size_t *taken);

/* A handshake's message as a key or a value, and back. */
void weft_store_proof_format(const weft_proof *proof, char text[WEFT_STORE_TEXT_BYTES]);
bool weft_store_proof_parse(const char *text, weft_proof *proof);

/* Each returns the bytes written, which are at most WEFT_STORE_REQUEST_BYTES. */
size_t weft_store_request_write(const weft_store_request *request, char *bytes);
size_t weft_store_string_write(const char *text, char *bytes);

#endif
