#include "support/fuzz.h"

#include "support/harness.h"

#include <string.h>

uint64_t test_fuzz_rounds(uint64_t quick)
{
    return test_setting("WEFT_TEST_ROUNDS", test_is_full() ? 1000000 : quick);
}

size_t test_mutate(uint64_t *seed, void *bytes, size_t count, size_t room)
{
    static const uint64_t numbers[] = {
        0, 1, 2, 127, 128, 511, 512, 513, 1U << 31, UINT32_MAX, UINT64_MAX - 7, UINT64_MAX};

    for (uint64_t changes = test_random(seed, 4); changes > 0; changes--) {
        const uint64_t change = test_random(seed, 4);
        const size_t at = test_random(seed, count + 1) % room;
        unsigned char *place = (unsigned char *)bytes + at;

        if (change == 0)
            *place = (unsigned char)test_random(seed, 256);
        else if (change == 1)
            memcpy(place - at % 4, &numbers[test_random(seed, WEFT_COUNT_OF(numbers))],
                   weft_min(4 + 4 * test_random(seed, 2), room - at));
        else if (change == 2)
            memset(place, (int)test_random(seed, 256), test_random(seed, room - at));
        else
            count = test_random(seed, room + 1);
    }
    return count;
}
