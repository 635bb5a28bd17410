/* Finding overlaps in long lists of blocks, without comparing all pairs. */
#ifndef WEFT_GROUP_OVERLAP_H
#define WEFT_GROUP_OVERLAP_H

#include <weft/buffer.h>

/* Whether no block of `written` overlaps another, or a block of `read`, which may be NULL. Both
 * lists have `count` blocks, which need not have been checked. False too without memory. */
bool weft_blocks_are_apart(const weft_buffer *written, const weft_buffer *read, size_t count);

#endif
