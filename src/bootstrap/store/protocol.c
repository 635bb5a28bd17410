#include "bootstrap/store/protocol.h"

#include "base/numbers.h"

#include <string.h>

/* PyTorch writes numbers in the host's order, which is little-endian wherever weft runs. */
static const unsigned char opening[] = {0, 0xce, 0xf7, 0x85, 0x3c, 2};

typedef struct cursor {
    const char *bytes;
    size_t left;
} cursor;

static weft_parse parse_string(cursor *at, char *text, size_t capacity)
{
    uint64_t length;

    if (at->left < sizeof length)
        return WEFT_INCOMPLETE;
    memcpy(&length, at->bytes, sizeof length);
    if (length >= capacity)
        return WEFT_MALFORMED;
    if (at->left - sizeof length < length)
        return WEFT_INCOMPLETE;
    memcpy(text, at->bytes + sizeof length, length);
    text[length] = '\0';
    at->bytes += sizeof length + length;
    at->left -= sizeof length + length;
    return strlen(text) == length ? WEFT_PARSED : WEFT_MALFORMED;
}

weft_parse weft_store_request_parse(const char *bytes, size_t count, weft_store_request *request,
                                    size_t *taken)
{
    char expected[1];

    if (memcmp(bytes, opening, weft_min(count, sizeof opening)) != 0)
        return WEFT_MALFORMED;
    if (count < sizeof opening)
        return WEFT_INCOMPLETE;

    cursor at = {bytes + sizeof opening, count - sizeof opening};
    weft_parse outcome = parse_string(&at, request->key, sizeof request->key);
    if (outcome == WEFT_PARSED)
        outcome = parse_string(&at, expected, sizeof expected);
    if (outcome == WEFT_PARSED)
        outcome = parse_string(&at, request->value, sizeof request->value);
    *taken = count - at.left;
    return outcome;
}

static const char proof_prefix[] = "/weft-proof-";

void weft_store_proof_format(const weft_proof *proof, char text[WEFT_STORE_TEXT_BYTES])
{
    text = stpcpy(text, proof_prefix);
    weft_words_format(proof->nonce, WEFT_COUNT_OF(proof->nonce), text);
    weft_words_format(proof->mac.words, WEFT_SECRET_WORDS, text + strlen(text));
}

bool weft_store_proof_parse(const char *text, weft_proof *proof)
{
    if (strncmp(text, proof_prefix, strlen(proof_prefix)) != 0)
        return false;
    text = weft_words_parse(text + strlen(proof_prefix), proof->nonce, WEFT_COUNT_OF(proof->nonce));
    text = text ? weft_words_parse(text, proof->mac.words, WEFT_SECRET_WORDS) : NULL;
    return text && *text == '\0';
}

size_t weft_store_string_write(const char *text, char *bytes)
{
    const uint64_t length = strlen(text);

    memcpy(bytes, &length, sizeof length);
    /* NOLINTNEXTLINE(bugprone-not-null-terminated-result): the length goes before it instead */
    memcpy(bytes + sizeof length, text, length);
    return sizeof length + length;
}

size_t weft_store_request_write(const weft_store_request *request, char *bytes)
{
    size_t count = sizeof opening;

    memcpy(bytes, opening, sizeof opening);
    count += weft_store_string_write(request->key, bytes + count);
    count += weft_store_string_write("", bytes + count);
    return count + weft_store_string_write(request->value, bytes + count);
}
