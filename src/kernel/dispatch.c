/* Built without instruction-set flags, because it must run everywhere. */
#include "kernel/kernels.h"

#include "base/error.h"

#include <weft/system.h>

#include <stdlib.h>
#include <string.h>

extern const weft_kernels weft_kernels_generic, weft_kernels_avx2, weft_kernels_avx512,
    weft_kernels_avx512_bf16, weft_kernels_neon;

static const weft_kernels *available(size_t index)
{
    const weft_kernels *tables[4];
    size_t count = 0;

#if defined(__x86_64__)
    const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    if (avx512 && __builtin_cpu_supports("avx512bf16"))
        tables[count++] = &weft_kernels_avx512_bf16;
    if (avx512)
        tables[count++] = &weft_kernels_avx512;
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        tables[count++] = &weft_kernels_avx2;
#elif defined(__aarch64__)
    tables[count++] = &weft_kernels_neon;
#endif
    tables[count++] = &weft_kernels_generic;
    return index < count ? tables[index] : NULL;
}

weft_status weft_kernels_select(const weft_kernels **kernels)
{
    const char *wanted = getenv("WEFT_ISA");
    weft_text names = {""};

    for (size_t i = 0; (*kernels = available(i)); i++) {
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
    return available(index) ? available(index)->name : NULL;
}
