#include "base/settings.h"

#include "base/error.h"
#include "base/numbers.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum { DEFAULT_TIMEOUT_MS = 10 * 60 * 1000, MAX_OPTIONS_BYTES = 4096 };

const char *weft_setting(const char *name)
{
    const char *text = getenv(name);
    return text && *text ? text : NULL;
}

weft_status weft_setting_number(const char *name, int64_t least, int64_t most, int64_t *value)
{
    const char *text = getenv(name);
    char *end;

    if (!text)
        return WEFT_OK;
    errno = 0;
    const int64_t number = strtoll(text, &end, 10);
    if (errno != 0 || end == text || *end != '\0' || number < least || number > most)
        return weft_fail(WEFT_ERR_INVALID,
                         "%s is \"%s\", but must be a whole number from %" PRId64 " to %" PRId64,
                         name, text, least, most);
    *value = number;
    return WEFT_OK;
}

weft_status weft_setting_flag(const char *name, bool *value)
{
    static const char *const words[][2] = {
        {"0", "1"}, {"n", "y"}, {"no", "yes"}, {"f", "t"}, {"false", "true"}};
    const char *text = getenv(name);

    if (!text)
        return WEFT_OK;
    for (size_t i = 0; i < WEFT_COUNT_OF(words); i++) {
        if (strcasecmp(text, words[i][0]) == 0 || strcasecmp(text, words[i][1]) == 0) {
            *value = strcasecmp(text, words[i][1]) == 0;
            return WEFT_OK;
        }
    }
    return weft_fail(WEFT_ERR_INVALID,
                     "%s is \"%s\", but must be 1, y, yes, t or true, or 0, n, no, f or false",
                     name, text);
}

weft_status weft_setting_switch(const char *name, weft_switch *value)
{
    bool is_on = false;

    WEFT_TRY(weft_setting_flag(name, &is_on));
    *value = !getenv(name) ? WEFT_SWITCH_AUTO : is_on ? WEFT_SWITCH_ON : WEFT_SWITCH_OFF;
    return WEFT_OK;
}

weft_status weft_setting_timeout(uint64_t timeout_ms, uint64_t *value)
{
    int64_t fallback = DEFAULT_TIMEOUT_MS;
    const weft_status status = weft_setting_number("WEFT_TIMEOUT_MS", 1, INT64_MAX, &fallback);

    *value = timeout_ms != 0 ? timeout_ms : (uint64_t)fallback;
    return status;
}

static bool is_struct_size(size_t size)
{
    return size >= sizeof size && size <= MAX_OPTIONS_BYTES;
}

static weft_status check_size(size_t size, const char *name)
{
    if (is_struct_size(size))
        return WEFT_OK;
    return weft_fail(WEFT_ERR_INVALID, "%s.size is %zu, but must be the size of the struct", name,
                     size);
}

weft_status weft_check_results(const void *given, const char *name)
{
    if (!given)
        return weft_fail(WEFT_ERR_INVALID, "%s is NULL", name);
    return check_size(*(const size_t *)given, name);
}

void weft_write_results(void *given, const void *results, size_t size)
{
    const size_t given_size = given ? *(size_t *)given : 0;

    if (!is_struct_size(given_size))
        return;
    memset(given, 0, given_size);
    memcpy(given, results, weft_min(size, given_size));
    *(size_t *)given = given_size;
}

weft_status weft_read_options(const void *given, void *options, size_t size, const char *name)
{
    memset(options, 0, size);
    if (!given)
        return WEFT_OK;
    const size_t given_size = *(const size_t *)given;
    WEFT_TRY(check_size(given_size, name));
    for (size_t i = size; i < given_size; i++)
        if (((const char *)given)[i] != 0)
            return weft_fail(WEFT_ERR_INVALID, "%s sets a field at byte %zu, which weft %s lacks",
                             name, i, weft_version());
    memcpy(options, given, weft_min(size, given_size));
    return WEFT_OK;
}

weft_status weft_check_range(const char *name, int64_t value, int64_t least, int64_t most)
{
    if (value >= least && value <= most)
        return WEFT_OK;
    return weft_fail(WEFT_ERR_INVALID,
                     "%s is %" PRId64 ", but must be from %" PRId64 " to %" PRId64, name, value,
                     least, most);
}
