/* A secret of 256 bits: its text, and HMACs with it. */
#ifndef WEFT_BASE_SECRET_H
#define WEFT_BASE_SECRET_H

#include "base/error.h"

enum { WEFT_SECRET_WORDS = 4, WEFT_WORD_DIGITS = 16 };
enum { WEFT_SECRET_TEXT_BYTES = WEFT_SECRET_WORDS * WEFT_WORD_DIGITS + 1 };

typedef struct weft_secret {
    uint64_t words[WEFT_SECRET_WORDS];
} weft_secret;

/* Where a group's ranks find each other, and the proof that they belong. */
typedef struct weft_key {
    uint64_t address; /* becomes a socket's name, which any user can list */
    weft_secret secret;
} weft_key;

/* What to do when the ranks of a job have different secrets, or none. */
#define WEFT_SECRET_ADVICE \
    "give every rank the same WEFT_KEY, such as the output of `openssl rand -hex 32`"

/* Fills up to 256 bytes from the kernel's generator. */
weft_status weft_random(void *data, size_t bytes);

/* Words as hexadecimal text, and back. Parsing returns the rest of `text`, or NULL. */
void weft_words_format(const uint64_t *words, size_t count, char *text);
const char *weft_words_parse(const char *text, uint64_t *words, size_t count);

/* Makes a random secret, as text. */
weft_status weft_secret_generate(char text[WEFT_SECRET_TEXT_BYTES]);

/* `source` is what the message calls the text. The message never shows the text. */
weft_status weft_secret_parse(const char *text, const char *source, weft_secret *secret);

/* Compares in constant time. */
bool weft_secrets_equal(const weft_secret *a, const weft_secret *b);

/* A public name for the secret, which leaves 192 bits unknown and proves nothing. */
uint64_t weft_secret_digest(const weft_secret *secret);
weft_text weft_secret_name(const weft_secret *secret); /* the same in hexadecimal */

/* Loads libgcrypt, once, or says what to install. */
weft_status weft_hmac_load(const char **version);

/* The HMAC-SHA-256 of `purpose`, a zero byte and `data`. `mac` may be `secret`. */
weft_status weft_hmac(const weft_secret *secret, const char *purpose, const void *data,
                      size_t bytes, weft_secret *mac);

#endif
