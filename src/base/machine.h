/* CPU properties from sysfs. */
#ifndef WEFT_BASE_MACHINE_H
#define WEFT_BASE_MACHINE_H

#include <stddef.h>

/* The number that starts the file `name` in a CPU's folder of sysfs, or else `fallback`. */
int weft_machine_number(int cpu, const char *name, int fallback);

/* The size of one core's third-level cache. The C library reports a whole socket's. */
size_t weft_machine_cache_bytes(void);

#endif
