/* Every collective on a group of any size, with values that follow from the ranks' numbers. */
#ifndef WEFT_SCALE_COLLECTIVES_H
#define WEFT_SCALE_COLLECTIVES_H

#include <weft/group.h>

/* Each block has `count` elements of int64, or in an uneven call from 0 to `count`. */
void check_every_collective(weft_group *group, size_t count);

/* Only the calls whose buffers do not grow with the group. */
void check_all_reduce(weft_group *group, size_t count);
void check_broadcast(weft_group *group, size_t count);

#endif
