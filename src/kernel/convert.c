#include "kernel/convert.h"

void WEFT_PER_ISA(weft_widen)(weft_dtype dtype, float *to, const void *from, size_t count)
{
    weft_widen(dtype, to, from, count);
}

void WEFT_PER_ISA(weft_narrow)(weft_dtype dtype, void *to, const float *from, size_t count)
{
    weft_narrow(dtype, to, from, count);
}
