#include "net/topology.h"

void weft_map_draw(weft_map *map, const weft_card *cards, int size, bool apart)
{
    int placed = 0;

    map->size = size;
    map->hosts = 0;
    for (int rank = 0; rank < size; rank++)
        map->host_of[rank] = -1;
    for (int leader = 0; leader < size; leader++) {
        if (map->host_of[leader] >= 0)
            continue;
        map->first[map->hosts] = placed;
        for (int rank = leader; rank < (apart ? leader + 1 : size); rank++) {
            if (cards[rank].where.host != cards[leader].where.host)
                continue;
            map->host_of[rank] = map->hosts;
            map->index_of[rank] = placed - map->first[map->hosts];
            map->members[placed++] = rank;
        }
        map->hosts++;
    }
    map->first[map->hosts] = placed;
}

weft_crowd weft_cards_crowd(const weft_card *cards, int size, int rank)
{
    weft_crowd crowd = {&cards[rank].cpus};

    for (const weft_card *card = cards; card < cards + size; card++)
        if (card->where.machine == cards[rank].where.machine)
            weft_crowd_add(&crowd, &card->cpus);
    return crowd;
}
