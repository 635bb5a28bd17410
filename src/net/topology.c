#include "net/topology.h"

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

void weft_topology_init(weft_topology *topology, const weft_peer_info *infos, int size,
                        bool is_flat)
{
    int placed = 0;

    topology->hosts = 0;
    for (int rank = 0; rank < size; rank++)
        topology->host_of[rank] = -1;
    for (int leader = 0; leader < size; leader++) {
        if (topology->host_of[leader] >= 0)
            continue;
        topology->first[topology->hosts] = placed;
        for (int rank = leader; rank < (is_flat ? leader + 1 : size); rank++) {
            if (infos[rank].host_hash.host != infos[leader].host_hash.host)
                continue;
            topology->host_of[rank] = topology->hosts;
            topology->local_rank[rank] = placed - topology->first[topology->hosts];
            topology->members[placed++] = rank;
        }
        topology->hosts++;
    }
    topology->first[topology->hosts] = placed;
}
