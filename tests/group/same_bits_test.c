/* A reduction's bits depend on the values alone. */
#include "support/harness.h"
#include "support/reference.h"

#include <stdlib.h>
#include <string.h>

enum { VALUES = 37, LARGE = 3 * 4 * 8191, AT = 32750 };

static void wherever_the_values_lie(weft_test *t)
{
    char *own = test_alloc(2 * (size_t)LARGE * 8), *shared;

    /* Each rank on another instruction set, as far as they go. */
    setenv("WEFT_ISA",
           weft_isa_available((size_t)t->rank) ? weft_isa_available((size_t)t->rank) : "generic",
           true);
    CHECK_OK(weft_group_create(&t->options, &t->group));
    CHECK_OK(weft_alloc(t->group, 2 * (size_t)LARGE * 8, (void **)&shared));

    for (weft_dtype dtype = WEFT_FLOAT16; dtype <= WEFT_FLOAT64; dtype++) {
        const size_t width = weft_dtype_size(dtype), block = LARGE / (size_t)t->size;
        uint64_t values[VALUES], alone[VALUES], everyones[TEST_MAX_RANKS][VALUES];

        for (size_t i = 0; i < VALUES; i++)
            reference_store(dtype, values, i,
                            reference_element(dtype, weft_hash((uint64_t)t->rank, i)));
        CHECK_OK(weft_all_reduce(t->group, (weft_buffer){values, VALUES, dtype, NULL},
                                 (weft_buffer){alone, VALUES, dtype, NULL}, WEFT_AVG, NULL));
        CHECK_OK(weft_all_gather(t->group, (weft_buffer){alone, VALUES, dtype, NULL},
                                 (weft_buffer){everyones, VALUES * (size_t)t->size, dtype, NULL},
                                 NULL));
        for (size_t rank = 0; rank < (size_t)t->size; rank++)
            CHECK(memcmp((char *)everyones + rank * VALUES * width, alone, VALUES * width) == 0);

        for (int place = 0; place < 4; place++) {
            const weft_buffer src = {place % 2 == 0 ? own : shared, LARGE, dtype, NULL};
            weft_buffer dst = {(place / 2 == 0 ? own : shared) + (size_t)LARGE * 8, LARGE, dtype,
                               NULL};

            memcpy((char *)src.data + AT * width, values, VALUES * width);
            CHECK_OK(weft_all_reduce(t->group, src, dst, WEFT_AVG, NULL));
            CHECK(memcmp((char *)dst.data + AT * width, alone, VALUES * width) == 0);

            for (size_t rank = 0; rank < (size_t)t->size; rank++)
                memcpy((char *)src.data + (rank * block + 5) * width, values, VALUES * width);
            dst.count = block;
            CHECK_OK(weft_reduce_scatter(t->group, src, dst, WEFT_AVG, NULL));
            CHECK(memcmp((char *)dst.data + 5 * width, alone, VALUES * width) == 0);
        }
    }
    CHECK_OK(weft_free(shared));
    free(own);
}

/* Rounding after each addition would give 258. */
static void bfloat16_rounds_once(weft_test *t)
{
    static const double inputs[] = {256, 1, 1, 2};
    uint16_t value[] = {(uint16_t)reference_encode(WEFT_BFLOAT16, inputs[t->rank])};

    CHECK_OK(weft_all_reduce(t->group, BUFFER(value, WEFT_BFLOAT16), BUFFER(value, WEFT_BFLOAT16),
                             WEFT_SUM, NULL));
    CHECK(reference_decode(WEFT_BFLOAT16, value[0]) == 260);
}

int main(void)
{
    for (int ranks = 2; ranks <= 4; ranks++)
        if (test_takes_size(ranks) || ranks == 4)
            RUN(wherever_the_values_lie, ranks, .processes = true, .no_group = true);
    RUN(bfloat16_rounds_once, 4);
    return test_finish();
}
