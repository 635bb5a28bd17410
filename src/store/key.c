#include "store/key.h"

#include "base/error.h"
#include "base/numbers.h"

#include <stdio.h>
#include <string.h>
#include <sys/random.h>

static const char digits[] = "0123456789abcdef";

weft_status weft_key_generate(char text[WEFT_KEY_TEXT_BYTES])
{
    unsigned char bytes[sizeof(weft_key)];

    if (getrandom(bytes, sizeof bytes, 0) != (ssize_t)sizeof bytes)
        return weft_fail_errno("cannot get random bytes for a key");
    for (size_t i = 0; i < sizeof bytes; i++)
        snprintf(text + 2 * i, 3, "%02x", bytes[i]);
    return WEFT_OK;
}

weft_status weft_key_parse(const char *text, const char *source, weft_key *key)
{
    const size_t length = WEFT_KEY_TEXT_BYTES - 1;
    uint64_t words[4] = {0};

    if (strspn(text, digits) != length || text[length] != '\0')
        return weft_fail(WEFT_ERR_INVALID, "%s must be %zu lower-case hexadecimal digits", source,
                         length);
    for (size_t i = 0; i < length; i++)
        words[i / 16] = words[i / 16] << 4 | (uint64_t)(strchr(digits, text[i]) - digits);
    *key = (weft_key){{words[0], words[1]}, {words[2], words[3]}};
    return WEFT_OK;
}

weft_status weft_store_agree(const weft_store *store, const char *name, char *value,
                             size_t capacity)
{
    if (!store->agree)
        return weft_fail(WEFT_ERR_INVALID, "the store's agree function is NULL");
    weft_describe("the store failed without a message");
    const weft_status status = store->agree(store->context, name, value, capacity);
    if (status != WEFT_OK) /* meetings use that one status to say "go on elsewhere" */
        return status == WEFT_ERR_FUNCTION ? WEFT_ERR_SYSTEM : status;
    value[capacity - 1] = '\0';
    return WEFT_OK;
}

weft_status weft_key_agree(const weft_store *store, weft_key *key)
{
    char text[2 * WEFT_KEY_TEXT_BYTES] = "";

    WEFT_TRY(weft_key_generate(text));
    WEFT_TRY(weft_store_agree(store, "weft-key", text, sizeof text));
    return weft_key_parse(text, "the store's entry weft-key", key);
}

weft_key weft_key_derive(weft_key parent, uint64_t label)
{
    parent.address[0] = weft_hash(parent.address[0], label);
    parent.address[1] = weft_hash(parent.address[1], label);
    return parent;
}
