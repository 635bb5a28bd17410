/* For the algorithms: a sum over the ranks whose pieces come from a producer. */
#ifndef WEFT_GROUP_PRODUCE_H
#define WEFT_GROUP_PRODUCE_H

#include "group/group.h"

/* For the routine of `call`, which has the group's turn. Nothing is consumed unless the ranks'
 * calls agree. Terms are added in the order of the group's all-reduce. */
weft_status weft_group_produce(weft_group *group, const weft_call *call,
                               const weft_producer *producer);

/* Takes the routine's turn with this thread's last error as the reason, and fails with it. */
weft_status weft_group_refuse_routine(weft_group *group, const weft_call *call, weft_status status);

#endif
