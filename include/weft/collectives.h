/* Collectives. These rules hold for all of them; n is the size of the group.
 *
 * Order. A call starts after the work already on its buffers' streams. With `work` it returns once
 * queued: leave the buffers alone until the handle ends, then release it. Without, the buffers'
 * streams wait for the call, and so does the caller unless every buffer has a stream.
 *
 * Buffers. `src` and `dst` have one type, and overlap only where "in place" is described. A
 * separate `src` is never written. Count tables and lists are copied.
 *
 * Failure. A bad argument or a mismatch fails the call on every rank, changes no buffer and leaves
 * the group usable. A lost peer or a timeout breaks the group and leaves `dst` unspecified. A call
 * that returns an error sets `*work` to NULL. */
#ifndef WEFT_COLLECTIVES_H
#define WEFT_COLLECTIVES_H

#include <weft/group.h>

/* Ends when every rank has entered it. */
WEFT_API weft_status weft_barrier(weft_group *group, weft_work **work);

/* Copies the root's `data` to every rank. */
WEFT_API weft_status weft_broadcast(weft_group *group, weft_buffer data, int root,
                                    weft_work **work);

/* Reduces `src` across the group into `dst`; every rank gets the same bits.
 * In place: `dst` is `src`. */
WEFT_API weft_status weft_all_reduce(weft_group *group, weft_buffer src, weft_buffer dst,
                                     weft_op op, weft_work **work);

/* The same for the root alone. The other ranks' `dst` is ignored. */
WEFT_API weft_status weft_reduce(weft_group *group, weft_buffer src, weft_buffer dst, weft_op op,
                                 int root, weft_work **work);

/* Block i of `dst`, which has n blocks, becomes rank i's `src`.
 * In place: `src` is this rank's block of `dst`. */
WEFT_API weft_status weft_all_gather(weft_group *group, weft_buffer src, weft_buffer dst,
                                     weft_work **work);

/* The same for the root alone. The other ranks' `dst` is ignored. */
WEFT_API weft_status weft_gather(weft_group *group, weft_buffer src, weft_buffer dst, int root,
                                 weft_work **work);

/* Rank i's `dst` becomes block i of the root's `src`. The other ranks' `src` is ignored.
 * In place: the root's `dst` is its block of `src`. */
WEFT_API weft_status weft_scatter(weft_group *group, weft_buffer src, weft_buffer dst, int root,
                                  weft_work **work);

/* Rank i's `dst` becomes the reduction of block i of every `src`.
 * In place: `dst` is this rank's block of `src`. */
WEFT_API weft_status weft_reduce_scatter(weft_group *group, weft_buffer src, weft_buffer dst,
                                         weft_op op, weft_work **work);

/* Block j of rank i's `src` becomes block i of rank j's `dst`. */
WEFT_API weft_status weft_all_to_all(weft_group *group, weft_buffer src, weft_buffer dst,
                                     weft_work **work);

/* Four of the calls above, for n blocks that lie anywhere, such as PyTorch's lists of tensors.
 * Each block has the count and type of the other buffer. Ranks may mix the two forms. */
WEFT_API weft_status weft_all_gather_list(weft_group *group, weft_buffer src,
                                          const weft_buffer *dst, size_t count, weft_work **work);
WEFT_API weft_status weft_gather_list(weft_group *group, weft_buffer src, const weft_buffer *dst,
                                      size_t count, int root, weft_work **work);
WEFT_API weft_status weft_scatter_list(weft_group *group, const weft_buffer *src, size_t count,
                                       weft_buffer dst, int root, weft_work **work);
WEFT_API weft_status weft_reduce_scatter_list(weft_group *group, const weft_buffer *src,
                                              size_t count, weft_buffer dst, weft_op op,
                                              weft_work **work);

/* In the uneven forms below, blocks are packed by rank and measured in elements. A buffer may be
 * longer than its blocks; its tail stays untouched. */

/* weft_all_gather with block i of `counts[i]` elements. All ranks pass the same n counts. */
WEFT_API weft_status weft_all_gather_v(weft_group *group, weft_buffer src, weft_buffer dst,
                                       const int64_t *counts, size_t count, weft_work **work);

/* weft_reduce_scatter with block i of `counts[i]` elements. All ranks pass the same n counts. */
WEFT_API weft_status weft_reduce_scatter_v(weft_group *group, weft_buffer src, weft_buffer dst,
                                           const int64_t *counts, size_t count, weft_op op,
                                           weft_work **work);

/* Sends `send_counts[j]` elements to rank j and receives `recv_counts[j]` from it. Both tables have
 * `count` = n entries, and what a rank sends must be what its peer expects. */
WEFT_API weft_status weft_all_to_all_v(weft_group *group, weft_buffer src, weft_buffer dst,
                                       const int64_t *send_counts, const int64_t *recv_counts,
                                       size_t count, weft_work **work);

/* Rank i sends `matrix[i * n + j]` elements to rank j. All ranks pass the same n * n counts. */
WEFT_API weft_status weft_all_to_all_vc(weft_group *group, weft_buffer src, weft_buffer dst,
                                        const int64_t *matrix, size_t matrix_count,
                                        weft_work **work);

/* Takes this rank's turn in a collective that it cannot make, so that the others fail with "rank 2
 * refused <operation>: <reason>" instead of waiting. Returns WEFT_ERR_INVALID at once. It is for
 * bindings and frameworks that check arguments of their own. */
WEFT_API weft_status weft_refuse(weft_group *group, const char *operation, const char *reason);

#endif
