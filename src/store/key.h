/* A group's key: where its ranks meet, and the proof that they belong. */
#ifndef WEFT_STORE_KEY_H
#define WEFT_STORE_KEY_H

#include <weft/group.h>

/* The address becomes a socket's name, which any user can list. The secret does not. */
typedef struct weft_key {
    uint64_t address[2];
    uint64_t secret[2];
} weft_key;

enum { WEFT_KEY_TEXT_BYTES = 2 * sizeof(weft_key) + 1 };

/* Makes a random key, as hexadecimal text. */
weft_status weft_key_generate(char text[WEFT_KEY_TEXT_BYTES]);

/* `source` is what the message calls the text. */
weft_status weft_key_parse(const char *text, const char *source, weft_key *key);

/* Calls a store that may be the caller's, and so may forget its message or its final zero. */
weft_status weft_store_agree(const weft_store *store, const char *name, char *value,
                             size_t capacity);

/* Every rank proposes a key and gets the first one proposed. So no rank waits for another here,
 * and a key left by an earlier run serves as well as a new one. */
weft_status weft_key_agree(const weft_store *store, weft_key *key);

/* The key of another group of the same job. */
weft_key weft_key_derive(weft_key parent, uint64_t label);

#endif
