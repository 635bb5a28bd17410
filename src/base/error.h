/* Error messages. Each thread has its own last error, so nothing here takes a lock. */
#ifndef WEFT_BASE_ERROR_H
#define WEFT_BASE_ERROR_H

#include <weft/status.h>

enum { WEFT_MESSAGE_BYTES = 512 };

/* A failure kept for another thread or rank. The message means nothing while `status` is OK. */
typedef struct weft_error {
    weft_status status;
    char message[WEFT_MESSAGE_BYTES];
} weft_error;

#define WEFT_PRINTF(position) __attribute__((format(printf, position, (position) + 1)))

/* Returns from the caller if `call` fails, so use it only where nothing needs releasing. */
#define WEFT_TRY(call)                  \
    do {                                \
        const weft_status tried = call; \
        if (tried != WEFT_OK)           \
            return tried;               \
    } while (0)

/* Sets this thread's last error. The arguments may include weft_last_error(). */
WEFT_PRINTF(1) __attribute__((cold)) void weft_describe(const char *format, ...);

/* Records a message and yields `status`. A macro, so that analysers see which status it is. */
#define weft_fail(status, ...) (weft_describe(__VA_ARGS__), (weft_status)(status))

/* weft_describe with errno's reason appended. Returns whether a resource ran out. */
WEFT_PRINTF(1) __attribute__((cold)) bool weft_describe_errno(const char *format, ...);

#define weft_fail_errno(...) \
    (weft_describe_errno(__VA_ARGS__) ? WEFT_ERR_RESOURCE : WEFT_ERR_SYSTEM)

/* Puts the operation's name before the last error, if `status` is a failure. */
static inline weft_status weft_in(const char *operation, weft_status status)
{
    return status == WEFT_OK ? WEFT_OK : weft_fail(status, "%s: %s", operation, weft_last_error());
}

/* Keeps `status` and this thread's last error in `error`. */
void weft_error_keep(weft_error *error, weft_status status);

/* The same, as a value. */
weft_error weft_error_capture(weft_status status);

/* For code that must leave the last error alone: save it, and raise it afterwards. */
static inline weft_error weft_error_save(void)
{
    return weft_error_capture(WEFT_ERR_SYSTEM);
}

/* Makes `error` this thread's last, if it is a failure, and returns its status. */
static inline weft_status weft_error_raise(const weft_error *error)
{
    const weft_status status = error->status;
    return status == WEFT_OK ? WEFT_OK : weft_fail(status, "%s", error->message);
}

/* A message under construction. What does not fit is cut. */
typedef struct weft_text {
    char chars[WEFT_MESSAGE_BYTES];
} weft_text;

WEFT_PRINTF(1) weft_text weft_format(const char *format, ...);
WEFT_PRINTF(2) void weft_text_add(weft_text *text, const char *format, ...);

/* calloc that records the size and `purpose` as the last error if it fails. */
void *weft_calloc(size_t bytes, const char *purpose);

#endif
