#include "kernel/isa.h"
#include "simd/convert.h"

void WEFT_PER_ISA(weft_widen)(weft_dtype dtype, float *to, const void *from, size_t count)
{
    weft_widen(dtype, to, from, count);
}

void WEFT_PER_ISA(weft_narrow)(weft_dtype dtype, void *to, const float *from, size_t count)
{
    weft_narrow(dtype, to, from, count);
}

#define QUOTE_NOW(name) #name
#define QUOTE(name) QUOTE_NOW(name)

const weft_kernels WEFT_PER_ISA(weft_kernels) = {
    .name = QUOTE(WEFT_ISA_NAME),
    .reduce = WEFT_PER_ISA(weft_reduce),
    .copy = WEFT_PER_ISA(weft_copy),
    .copy_non_temporal = WEFT_PER_ISA(weft_copy_non_temporal),
    .widen = WEFT_PER_ISA(weft_widen),
    .narrow = WEFT_PER_ISA(weft_narrow),
    .axpy = WEFT_PER_ISA(weft_axpy),
    .dot = WEFT_PER_ISA(weft_dot),
    .attention_forward = WEFT_PER_ISA(weft_attention_forward),
    .attention_backward = WEFT_PER_ISA(weft_attention_backward),
    .decode = WEFT_PER_ISA(weft_decode),
    .recurrence_forward = WEFT_PER_ISA(weft_recurrence_forward),
    .recurrence_backward = WEFT_PER_ISA(weft_recurrence_backward),
    .find_state_map = WEFT_PER_ISA(weft_find_state_map),
    .matmul = WEFT_PER_ISA(weft_matmul_tile),
    .epilogue = WEFT_PER_ISA(weft_run_epilogue),
    .finish_logits = WEFT_PER_ISA(weft_finish_logits),
    .logits_gradient = WEFT_PER_ISA(weft_logits_gradient),
};
