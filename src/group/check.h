/* Checking the arguments of collectives, sends and receives on one rank. */
#ifndef WEFT_GROUP_CHECK_H
#define WEFT_GROUP_CHECK_H

#include "group/order.h"

/* `call` has its kind, root, reduction and tables. This fills in the rest, and `deps`. */
weft_status weft_check_call(const weft_group *group, weft_call *call, weft_buffer src,
                            weft_buffer dst, weft_stream_deps *deps);

/* The same for a call with `count` `blocks` on one side, and `single` on the other. */
weft_status weft_check_list_call(const weft_group *group, weft_call *call, weft_buffer single,
                                 const weft_buffer *blocks, size_t count, weft_stream_deps *deps);

/* The same for an all_to_all_v with `count` blocks on both sides. `counts` gets its two tables, one
 * after the other. */
weft_status weft_check_lists_call(const weft_group *group, weft_call *call, const weft_buffer *src,
                                  const weft_buffer *dst, size_t count, int64_t *counts,
                                  weft_stream_deps *deps);

/* Batches up to this length are checked and run without allocating. */
enum { WEFT_SHORT_BATCH = 16 };

weft_status weft_check_ops(const weft_group *group, const weft_p2p_op *ops, size_t count,
                           weft_stream_deps *deps);

#endif
