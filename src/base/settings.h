/* What the caller configures: WEFT_* variables and option structs. */
#ifndef WEFT_BASE_SETTINGS_H
#define WEFT_BASE_SETTINGS_H

#include <weft/status.h>

/* The value of a variable, or NULL if it is unset or empty. */
const char *weft_setting(const char *name);

/* These leave `*value` alone if the variable is unset. A bad value is an error that names it. */
weft_status weft_setting_number(const char *name, int64_t least, int64_t most, int64_t *value);
weft_status weft_setting_flag(const char *name, bool *value);

/* A flag whose default is for weft to decide. */
typedef enum weft_switch { WEFT_SWITCH_AUTO, WEFT_SWITCH_OFF, WEFT_SWITCH_ON } weft_switch;

weft_status weft_setting_switch(const char *name, weft_switch *value);

/* `timeout_ms`, or if that is 0, WEFT_TIMEOUT_MS or ten minutes. */
weft_status weft_setting_timeout(uint64_t timeout_ms, uint64_t *value);

/* Fails with the name, the value and the range. */
weft_status weft_check_range(const char *name, int64_t value, int64_t least, int64_t most);

/* Copies a size-prefixed struct of the caller's, which may be older, newer or NULL. */
weft_status weft_read_options(const void *given, void *options, size_t size, const char *name);

/* For a size-prefixed struct that weft fills in. Fails unless the caller has set its size. */
weft_status weft_check_results(const void *given, const char *name);

/* Copies what fits of `results`, zeroes any rest and keeps the size. It skips a struct that would
 * fail that check. */
void weft_write_results(void *given, const void *results, size_t size);

#endif
