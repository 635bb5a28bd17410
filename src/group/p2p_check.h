/* Checking a list of sends and receives on one rank. */
#ifndef WEFT_GROUP_P2P_CHECK_H
#define WEFT_GROUP_P2P_CHECK_H

#include "group/order.h"

/* Lists up to this long are checked and run without allocating. */
enum { WEFT_SHORT_BATCH = 16 };

weft_status weft_check_ops(const weft_group *group, const weft_p2p_op *ops, size_t count,
                           weft_uses *deps);

#endif
