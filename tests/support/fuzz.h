/* Seeded mutations of good input. WEFT_TEST_ROUNDS and WEFT_TEST_SEED change how many, and which.
 */
#ifndef WEFT_SUPPORT_FUZZ_H
#define WEFT_SUPPORT_FUZZ_H

#include <stddef.h>
#include <stdint.h>

/* A million in a full run, and otherwise `quick`. */
uint64_t test_fuzz_rounds(uint64_t quick);

/* Makes up to three changes to `count` bytes with room for `room`: to a byte, to an awkward number,
 * to noise, or to the length, which it returns. */
size_t test_mutate(uint64_t *seed, void *bytes, size_t count, size_t room);

#endif
