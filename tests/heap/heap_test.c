/* The meter of resident memory, and bad arguments. tests/recompute/ tries the limit on tensors. */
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
    CHECK(weft_heap_meter_stop(outer) >= during);
    CHECK(weft_heap_meter_stop(later) < during);
}

static void bad_arguments_are_named(weft_test *t)
{
    (void)t;
    CHECK_FAILS(weft_heap_meter_start(NULL), WEFT_ERR_INVALID, "meter is NULL");
    CHECK_EQ(weft_heap_meter_stop(NULL), 0);
    CHECK_FAILS(weft_heap_limit(0, "/lib/libm.so.6"), WEFT_ERR_INVALID, "without its folder");
    CHECK_OK(weft_heap_limit(0, "libm.so.6"));
    CHECK_OK(weft_heap_limit(SIZE_MAX, NULL));
}

int main(void)
{
    RUN(a_meter_keeps_the_peak_of_its_own_time, 1, .no_group = true);
    RUN(bad_arguments_are_named, 1, .no_group = true);
    return test_finish();
}
