/* Chooses the kernel table. Built without instruction-set flags, to run on any CPU. */
#include "kernel/kernels.h"

#include "base/error.h"

#include <weft/system.h>

#include <stdlib.h>
#include <string.h>

extern const weft_kernels weft_kernels_generic, weft_kernels_avx2, weft_kernels_avx512,
    weft_kernels_avx512_bf16, weft_kernels_neon;

#define CPU_HAS(feature) __builtin_cpu_supports(feature)
#define CPU_HAS_AVX512 \
    (CPU_HAS("avx512f") && CPU_HAS("avx512bw") && CPU_HAS("avx512dq") && CPU_HAS("avx512vl"))

const weft_kernels *weft_kernels_available(size_t index)
{
    const weft_kernels *tables[4];
    size_t count = 0;

#if defined(WEFT_HAS_AVX512_BF16)
    if (CPU_HAS_AVX512 && CPU_HAS("avx512bf16"))
        tables[count++] = &weft_kernels_avx512_bf16;
#endif
#if defined(WEFT_HAS_AVX512)
    if (CPU_HAS_AVX512)
        tables[count++] = &weft_kernels_avx512;
#endif
#if defined(WEFT_HAS_AVX2)
    if (CPU_HAS("avx2") && CPU_HAS("fma"))
        tables[count++] = &weft_kernels_avx2;
#endif
#if defined(WEFT_HAS_NEON)
    tables[count++] = &weft_kernels_neon;
#endif
    tables[count++] = &weft_kernels_generic;
    return index < count ? tables[index] : NULL;
}

weft_status weft_kernels_select(const weft_kernels **kernels)
{
    const char *wanted = getenv("WEFT_ISA");
    weft_text names = {""};

    for (size_t i = 0; (*kernels = weft_kernels_available(i)); i++) {
        if (!wanted || strcmp(wanted, (*kernels)->name) == 0)
            return WEFT_OK;
        weft_text_add(&names, "%s%s", i > 0 ? ", " : "", (*kernels)->name);
    }
    return weft_fail(WEFT_ERR_INVALID, "WEFT_ISA is \"%s\", but must be one that this CPU runs: %s",
                     wanted, names.chars);
}

weft_status weft_isa(const char **name)
{
    const weft_kernels *kernels;

    if (!name)
        return weft_fail(WEFT_ERR_INVALID, "isa: name is NULL");
    WEFT_TRY(weft_kernels_select(&kernels));
    *name = kernels->name;
    return WEFT_OK;
}

const char *weft_isa_available(size_t index)
{
    const weft_kernels *kernels = weft_kernels_available(index);
    return kernels ? kernels->name : NULL;
}
