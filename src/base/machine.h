/* What Linux says of the CPUs. */
#ifndef WEFT_BASE_MACHINE_H
#define WEFT_BASE_MACHINE_H

#include <stddef.h>

/* The number that starts the file `name` in a CPU's folder of sysfs, or else `fallback`. */
int weft_machine_number(int cpu, const char *name, int fallback);

/* Of the third-level cache that one core reaches. The C library reports a whole socket's. */
size_t weft_machine_cache_bytes(void);

#endif
