/* The meter, the tally and bad arguments. tests/recompute/ tries the limit on tensors. */
#include "heap/internal.h"
#include "support/harness.h"

#include <string.h>
#include <sys/mman.h>

enum { BYTES = 8 << 20 };

static void a_meter_keeps_the_peak_of_its_own_time(weft_test *t)
{
    weft_heap_meter *outer, *later;
    size_t before, during;

    (void)t;
    CHECK_OK(weft_heap_trim(true, &before));
    CHECK_OK(weft_heap_meter_start(&outer));
    char *memory = mmap(NULL, BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(memory != MAP_FAILED);
    memset(memory, 1, BYTES);
    CHECK_OK(weft_heap_trim(false, &during));
    munmap(memory, BYTES);
    CHECK_OK(weft_heap_meter_start(&later));

    CHECK(during > before + BYTES / 2);
    CHECK(weft_heap_meter_stop(outer, NULL) >= during);
    CHECK(weft_heap_meter_stop(later, NULL) < during);
}

static void a_tally_follows_blocks_in_any_order(weft_test *t)
{
    enum { BLOCKS = 5000 };
    static char blocks[BLOCKS];
    size_t sizes[BLOCKS] = {0}, want = 0, want_peak = 0, bytes, peak;
    uint64_t dice = 1;

    (void)t;
    CHECK_OK(weft_heap_tally_start());
    CHECK_FAILS(weft_heap_tally_start(), WEFT_ERR_INVALID, "has a tally already");
    for (int round = 1; round <= 100000; round++) {
        dice = dice * 6364136223846793005U + 1442695040888963407U;
        const size_t i = (dice >> 33) % BLOCKS, size = dice >> 63 ? 0 : 1 + (dice >> 20) % 999;

        if (size > 0)
            weft_tally_add(&blocks[i], size);
        else
            weft_tally_remove(&blocks[i]);
        want += size - sizes[i];
        sizes[i] = size;
        want_peak = weft_max(want_peak, want);
        if (round % 1000 == 0) {
            CHECK(weft_heap_tally_read(&bytes, &peak) == WEFT_OK);
            CHECK_EQ(bytes, want);
            CHECK_EQ(peak, want_peak);
            want_peak = want;
        }
    }
    weft_heap_tally_stop();
}

static void bad_arguments_are_named(weft_test *t)
{
    (void)t;
    CHECK_FAILS(weft_heap_meter_start(NULL), WEFT_ERR_INVALID, "meter is NULL");
    CHECK_EQ(weft_heap_meter_stop(NULL, NULL), 0);
    CHECK_FAILS(weft_heap_limit(0, "/lib/libm.so.6"), WEFT_ERR_INVALID, "without its folder");
    CHECK_OK(weft_heap_limit(0, "libm.so.6"));
    CHECK_OK(weft_heap_limit(SIZE_MAX, NULL));
}

int main(void)
{
    RUN(a_meter_keeps_the_peak_of_its_own_time, 1, .no_group = true);
    RUN(a_tally_follows_blocks_in_any_order, 1, .no_group = true);
    RUN(bad_arguments_are_named, 1, .no_group = true);
    return test_finish();
}
