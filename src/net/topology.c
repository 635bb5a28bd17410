#include "net/topology.h"

void weft_topology_init(weft_topology *topology, const weft_peer_info *infos, int size,
                        bool is_flat)
{
    int placed = 0;

    topology->size = size;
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
