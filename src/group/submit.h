/* Submitting a call. It runs on the calling thread if nothing is queued, or else on the stream. */
#ifndef WEFT_GROUP_SUBMIT_H
#define WEFT_GROUP_SUBMIT_H

#include "group/execute.h"

/* `call` has been checked. `deps` may be NULL for a call without buffers. */
weft_status weft_group_submit(weft_group *group, weft_call *call, const weft_stream_deps *deps,
                              weft_work **work);

/* The same, between the two copies of `staging`. */
weft_status weft_group_submit_staged(weft_group *group, weft_call *call,
                                     const weft_stream_deps *deps, weft_staging *staging,
                                     weft_work **work);

/* Compares a GPU call's header between the hosts; `work` ends with the result. After a success the
 * caller must start and close `record`. */
weft_status weft_group_compare(weft_group *group, weft_call *call, uint64_t *record,
                               weft_work **work);

/* Starts checked sends and receives of host buffers. */
weft_status weft_group_submit_batch(weft_group *group, weft_call_kind kind, const weft_p2p_op *ops,
                                    size_t count, const weft_stream_deps *deps,
                                    const weft_staging *staging, weft_work **work);

#endif
