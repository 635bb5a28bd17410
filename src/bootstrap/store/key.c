#include "bootstrap/store/key.h"

#include "base/numbers.h"

#include <string.h>

weft_status weft_store_agree(const weft_store *store, const char *name, char *value,
                             size_t capacity)
{
    if (!store->agree)
        return weft_fail(WEFT_ERR_INVALID, "the store's agree function is NULL");
    weft_describe("the store failed without a message");
    const weft_status status = store->agree(store->context, name, value, capacity);
    if (status != WEFT_OK) /* WEFT_ERR_FUNCTION would be taken for WEFT_RETRY */
        return status == WEFT_ERR_FUNCTION ? WEFT_ERR_SYSTEM : status;
    value[capacity - 1] = '\0';
    return WEFT_OK;
}

weft_status weft_key_agree(const weft_store *store, weft_key *key)
{
    char text[2 * WEFT_SECRET_TEXT_BYTES] = "";

    WEFT_TRY(weft_secret_generate(text));
    WEFT_TRY(weft_store_agree(store, WEFT_KEY_ENTRY, text, sizeof text));
    WEFT_TRY(weft_secret_parse(text, "the store's entry " WEFT_KEY_ENTRY, &key->secret));
    key->address = weft_secret_digest(&key->secret);
    return WEFT_OK;
}

weft_key weft_key_derive(weft_key parent, uint64_t label)
{
    parent.address = weft_hash(parent.address, label);
    return parent;
}

void weft_report_turned_away(weft_status status)
{
    enum { OPERATION_BYTES = 32 }; /* for the name that goes in front later */
    static const char words[] = ". A process of another user or without the job's secret was "
                                "turned away. If it is one of the ranks, " WEFT_SECRET_ADVICE;

    if (status == WEFT_ERR_TIMEOUT && !strstr(weft_last_error(), words))
        weft_describe("%.*s%s", (int)(WEFT_MESSAGE_BYTES - OPERATION_BYTES - sizeof words),
                      weft_last_error(), words);
}
