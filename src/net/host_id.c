#include "net/host_id.h"

#include "base/numbers.h"
#include "net/interface.h"

#include <stdio.h>
#include <sys/stat.h>

static uint64_t identify_kernel(void)
{
    FILE *file = fopen("/proc/sys/kernel/random/boot_id", "re");
    char boot[64];
    const bool known = file && fgets(boot, sizeof boot, file);

    if (file)
        fclose(file);
    return weft_hash_text(0, known ? boot : "");
}

weft_status weft_host_hash_find(const char *label, weft_host_hash *host_hash)
{
    struct stat namespace = {0};
    uint64_t addresses; /* clones of a running virtual machine differ in nothing else */

    WEFT_TRY(weft_interfaces_digest(&addresses));
    stat("/proc/thread-self/ns/net", &namespace);
    host_hash->machine = identify_kernel();
    host_hash->host = weft_hash_text(
        weft_hash(weft_hash(host_hash->machine, namespace.st_ino), addresses), label ? label : "");
    return WEFT_OK;
}
