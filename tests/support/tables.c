#include "support/tables.h"

#include "support/harness.h"

#include <string.h>

extern const weft_kernels weft_kernels_emulated_avx2, weft_kernels_emulated_avx512,
    weft_kernels_emulated_avx512_bf16;

static const weft_kernels *const emulated[] = {
#if defined(HAS_EMULATED_AVX512_BF16)
    &weft_kernels_emulated_avx512_bf16,
#endif
#if defined(HAS_EMULATED_AVX512)
    &weft_kernels_emulated_avx512,
#endif
#if defined(HAS_EMULATED_AVX2)
    &weft_kernels_emulated_avx2,
#endif
    NULL};

const weft_kernels *test_kernels(size_t index)
{
    size_t native = 0;

    while (weft_kernels_available(native))
        native++;
    if (index >= native)
        return emulated[weft_min(index - native, WEFT_COUNT_OF(emulated) - 1)];
    return weft_kernels_available(index);
}

void test_skip_missing_kernels(void)
{
    static const char *const names[] = {"emulated_avx2", "emulated_avx512", "emulated_avx512_bf16"};

    for (size_t i = 0; i < WEFT_COUNT_OF(names); i++) {
        const char *native = strchr(names[i], '_') + 1;
        bool found = false;

        for (size_t index = 0; test_kernels(index); index++)
            found |= strcmp(test_kernels(index)->name, names[i]) == 0 ||
                     strcmp(test_kernels(index)->name, native) == 0;
        if (!found)
            test_skip(native, "this CPU lacks it, and the build has no SIMDe");
    }
}
