#include "base/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static _Thread_local weft_text last_error;

static void text_add(weft_text *text, const char *format, va_list arguments)
{
    const size_t used = strlen(text->chars);
    vsnprintf(text->chars + used, sizeof text->chars - used, format, arguments);
}

weft_text weft_format(const char *format, ...)
{
    weft_text text = {""};
    va_list arguments;
    va_start(arguments, format);
    text_add(&text, format, arguments);
    va_end(arguments);
    return text;
}

void weft_text_add(weft_text *text, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    text_add(text, format, arguments);
    va_end(arguments);
}

void weft_describe(const char *format, ...)
{
    weft_text text = {""};
    va_list arguments;
    va_start(arguments, format);
    text_add(&text, format, arguments);
    va_end(arguments);
    last_error = text;
}

bool weft_describe_errno(const char *format, ...)
{
    const int code = errno;
    const bool out_of_descriptors = code == EMFILE || code == ENFILE;
    char reason[128];
    weft_text text = {""};
    va_list arguments;

    va_start(arguments, format);
    text_add(&text, format, arguments);
    va_end(arguments);
    weft_text_add(&text, ": %s%s", strerror_r(code, reason, sizeof reason),
                  out_of_descriptors ? " (a file descriptor is needed: raise ulimit -n)" : "");
    last_error = text;
    return out_of_descriptors || code == ENOMEM || code == ENOSPC || code == ENOBUFS ||
           code == EAGAIN || code == EFBIG;
}

void weft_error_keep(weft_error *error, weft_status status)
{
    error->status = status;
    if (status != WEFT_OK)
        memcpy(error->message, last_error.chars, sizeof error->message);
}

weft_error weft_error_capture(weft_status status)
{
    weft_error error = {status};
    weft_error_keep(&error, status);
    return error;
}

void *weft_calloc(size_t bytes, const char *purpose)
{
    void *memory = calloc(1, bytes > 0 ? bytes : 1);
    if (!memory)
        weft_describe("cannot allocate %zu bytes for %s", bytes, purpose);
    return memory;
}

const char *weft_last_error(void)
{
    return last_error.chars;
}

weft_status weft_set_error(weft_status status, const char *message)
{
    return weft_fail(status, "%s", message ? message : "");
}

const char *weft_status_name(weft_status status)
{
    static const char *const names[] = {
        [WEFT_OK] = "ok",
        [WEFT_ERR_INVALID] = "invalid",
        [WEFT_ERR_REFUSED] = "refused",
        [WEFT_ERR_MISMATCH] = "mismatch",
        [WEFT_ERR_PEER_LOST] = "peer_lost",
        [WEFT_ERR_TIMEOUT] = "timeout",
        [WEFT_ERR_ABORTED] = "aborted",
        [WEFT_ERR_INTERRUPTED] = "interrupted",
        [WEFT_ERR_RESOURCE] = "resource",
        [WEFT_ERR_SYSTEM] = "system",
        [WEFT_ERR_FORKED] = "forked",
        [WEFT_ERR_FUNCTION] = "function",
    };
    return (size_t)status < sizeof names / sizeof *names ? names[status] : "unknown";
}
