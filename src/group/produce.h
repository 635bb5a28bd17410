/* For the algorithms: a sum over the ranks whose chunks come from a producer. */
#ifndef WEFT_GROUP_PRODUCE_H
#define WEFT_GROUP_PRODUCE_H

#include "group/group.h"

/* Call both from the compound operation of `call`. Nothing is consumed unless the ranks' calls
 * agree. Inputs are added in the order of the group's all-reduce. */
weft_status weft_group_produce(weft_group *group, const weft_call *call,
                               const weft_producer *producer);

/* Takes part as a refusal, and fails. This thread's last error is the reason. */
weft_status weft_group_refuse_compound(weft_group *group, const weft_call *call,
                                       weft_status status);

#endif
