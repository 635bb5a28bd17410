#include "net/topology.h"

#include "base/numbers.h"
#include "net/interface.h"

#include <stdio.h>
#include <stdlib.h>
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

/* Finds each rank's host in `leaders`, a hash table of twice the size that holds leaders plus one.
 * Counts each host's ranks in the next host's `first`. */
static void number_hosts(weft_topology *topology, const weft_peer_info *infos, int size,
                         bool is_flat, int *leaders)
{
    const size_t places = 2 * (size_t)size;

    for (int rank = 0; rank < size; rank++) {
        const uint64_t hash = infos[rank].host_hash.host;
        size_t place = is_flat ? (size_t)rank : hash % places;

        while (leaders[place] != 0 && infos[leaders[place] - 1].host_hash.host != hash)
            place = (place + 1) % places;
        const bool leads = leaders[place] == 0;
        const int host = leads ? topology->hosts++ : topology->host_of[leaders[place] - 1];
        leaders[place] = leads ? rank + 1 : leaders[place];
        topology->host_of[rank] = host;
        topology->local_rank[rank] = topology->first[host + 1]++;
    }
}

weft_status weft_topology_open(weft_topology *topology, const weft_peer_info *infos, int size,
                               bool is_flat)
{
    const size_t count = (size_t)size;
    int *all = weft_calloc((4 * count + 1) * sizeof *all, "a group");
    int *leaders = weft_calloc(2 * count * sizeof *leaders, "a group");

    if (!all || !leaders) {
        free(all);
        free(leaders);
        return WEFT_ERR_RESOURCE;
    }
    *topology = (weft_topology){0, all, all + count, all + 2 * count, all + 3 * count};
    number_hosts(topology, infos, size, is_flat, leaders);
    free(leaders);
    for (int host = 0; host < topology->hosts; host++)
        topology->first[host + 1] += topology->first[host];
    for (int rank = 0; rank < size; rank++)
        topology->members[topology->first[topology->host_of[rank]] + topology->local_rank[rank]] =
            rank;
    return WEFT_OK;
}

void weft_topology_close(weft_topology *topology)
{
    free(topology->host_of);
}
