/* Counting a group's calls and bytes. */
#ifndef WEFT_GROUP_COUNTERS_H
#define WEFT_GROUP_COUNTERS_H

#include "group/group.h"

void weft_count_call(weft_group *group, const weft_call *call);
void weft_count_ops(weft_group *group, const weft_p2p_op *ops, size_t count);

#endif
