#include "base/machine.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

enum { USUAL_CACHE_KIB = 32 << 10 };

int weft_machine_number(int cpu, const char *name, int fallback)
{
    char path[128], text[16];

    snprintf(path, sizeof path, "/sys/devices/system/cpu/cpu%d/%s", cpu, name);
    FILE *file = fopen(path, "re");
    if (!file)
        return fallback;
    const int value = fgets(text, sizeof text, file) ? (int)strtol(text, NULL, 10) : fallback;
    fclose(file);
    return value;
}

size_t weft_machine_cache_bytes(void)
{
    static atomic_int kib; /* threads that race here store the same */

    if (kib == 0)
        kib = weft_machine_number(0, "cache/index3/size", USUAL_CACHE_KIB);
    return (size_t)kib << 10;
}
