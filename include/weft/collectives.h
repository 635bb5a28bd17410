/* Collectives. These rules hold for all of them; n is the size of the group.
 *
 * Order. A call starts after the work already queued on its buffers' streams. With a non-NULL
 * `work`, the call returns once queued: leave the buffers alone until the handle ends, then release
 * the handle. With a NULL `work`, the buffers' streams wait for the call, and the caller waits too
 * unless every buffer has a stream.
 *
 * Buffers. `src` and `dst` have the same type, and may overlap only as "in place" describes. A
 * separate `src` is never written. The call copies count tables and lists.
 *
 * Failure. A bad argument, or a mismatch between the ranks' calls, fails the call on every rank,
 * changes no buffer and leaves the group usable. A lost peer or a timeout breaks the group (see
 * group.h) and leaves `dst` unspecified. A call that returns an error sets `*work` to NULL. */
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

/* Like weft_all_reduce, but only the root receives. The other ranks' `dst` is ignored. */
WEFT_API weft_status weft_reduce(weft_group *group, weft_buffer src, weft_buffer dst, weft_op op,
                                 int root, weft_work **work);

/* `dst` has n blocks, and block i gets rank i's `src`.
 * In place: `src` is this rank's block of `dst`. */
WEFT_API weft_status weft_all_gather(weft_group *group, weft_buffer src, weft_buffer dst,
                                     weft_work **work);

/* Like weft_all_gather, but only the root receives. The other ranks' `dst` is ignored. */
WEFT_API weft_status weft_gather(weft_group *group, weft_buffer src, weft_buffer dst, int root,
                                 weft_work **work);

/* Rank i's `dst` gets block i of the root's `src`. The other ranks' `src` is ignored.
 * In place: the root's `dst` is its block of `src`. */
WEFT_API weft_status weft_scatter(weft_group *group, weft_buffer src, weft_buffer dst, int root,
                                  weft_work **work);

/* Rank i's `dst` gets the reduction of block i of every `src`.
 * In place: `dst` is this rank's block of `src`. */
WEFT_API weft_status weft_reduce_scatter(weft_group *group, weft_buffer src, weft_buffer dst,
                                         weft_op op, weft_work **work);

/* Block j of rank i's `src` becomes block i of rank j's `dst`. */
WEFT_API weft_status weft_all_to_all(weft_group *group, weft_buffer src, weft_buffer dst,
                                     weft_work **work);

/* These four take the n blocks as a list of `count` = n buffers, like PyTorch's lists of tensors.
 * Each block has the count and type of the call's other buffer. Ranks may mix list and plain
 * forms. */
WEFT_API weft_status weft_all_gather_list(weft_group *group, weft_buffer src,
                                          const weft_buffer *dst, size_t count, weft_work **work);
WEFT_API weft_status weft_gather_list(weft_group *group, weft_buffer src, const weft_buffer *dst,
                                      size_t count, int root, weft_work **work);
WEFT_API weft_status weft_scatter_list(weft_group *group, const weft_buffer *src, size_t count,
                                       weft_buffer dst, int root, weft_work **work);
WEFT_API weft_status weft_reduce_scatter_list(weft_group *group, const weft_buffer *src,
                                              size_t count, weft_buffer dst, weft_op op,
                                              weft_work **work);

/* In the uneven forms below, counts are in elements, and the blocks lie back to back in rank order,
 * so there are no displacements. A buffer may be longer than its blocks; its tail stays
 * untouched. */

/* weft_all_gather with block i of `counts[i]` elements. All ranks pass the same n counts. */
WEFT_API weft_status weft_all_gather_v(weft_group *group, weft_buffer src, weft_buffer dst,
                                       const int64_t *counts, size_t count, weft_work **work);

/* weft_gather with block i of `counts[i]` elements. All ranks pass the same n counts, not only the
 * root. The other ranks' `dst` is ignored. */
WEFT_API weft_status weft_gather_v(weft_group *group, weft_buffer src, weft_buffer dst,
                                   const int64_t *counts, size_t count, int root, weft_work **work);

/* weft_scatter with block i of `counts[i]` elements. All ranks pass the same n counts, not only the
 * root. The other ranks' `src` is ignored. */
WEFT_API weft_status weft_scatter_v(weft_group *group, weft_buffer src, weft_buffer dst,
                                    const int64_t *counts, size_t count, int root,
                                    weft_work **work);

/* weft_reduce_scatter with block i of `counts[i]` elements. All ranks pass the same n counts. */
WEFT_API weft_status weft_reduce_scatter_v(weft_group *group, weft_buffer src, weft_buffer dst,
                                           const int64_t *counts, size_t count, weft_op op,
                                           weft_work **work);

/* Sends `send_counts[j]` elements to rank j and receives `recv_counts[j]` from it. Both tables have
 * `count` = n entries, and what a rank sends must be what its peer expects. */
WEFT_API weft_status weft_all_to_all_v(weft_group *group, weft_buffer src, weft_buffer dst,
                                       const int64_t *send_counts, const int64_t *recv_counts,
                                       size_t count, weft_work **work);

/* weft_all_to_all_v with two lists of `count` = n buffers of one type: sends `src[j]` to rank j and
 * receives `dst[j]` from it. A block of `dst` may overlap no other block. Ranks may mix this with
 * weft_all_to_all_v. */
WEFT_API weft_status weft_all_to_all_list(weft_group *group, const weft_buffer *src,
                                          const weft_buffer *dst, size_t count, weft_work **work);

/* Rank i sends `matrix[i * n + j]` elements to rank j. All ranks pass the same n * n counts. */
WEFT_API weft_status weft_all_to_all_vc(weft_group *group, weft_buffer src, weft_buffer dst,
                                        const int64_t *matrix, size_t matrix_count,
                                        weft_work **work);

/* Takes part in a collective that this rank cannot make, so that the other ranks fail with "rank 2
 * refused <operation>: <reason>" instead of waiting. Returns WEFT_ERR_INVALID at once. Bindings and
 * frameworks use this when their own argument checks fail. */
WEFT_API weft_status weft_refuse(weft_group *group, const char *operation, const char *reason);

#endif
