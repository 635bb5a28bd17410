/* For the sources that are compiled once per instruction set, with -DWEFT_ISA_NAME=avx2 or the
 * like. */
#ifndef WEFT_KERNEL_ISA_H
#define WEFT_KERNEL_ISA_H

#include "kernel/kernels.h"
#include "simd/vector.h"

#define WEFT_JOIN_NOW(a, b) a##_##b
#define WEFT_JOIN(a, b) WEFT_JOIN_NOW(a, b)

/* Suffixes a symbol, so that the builds link side by side. */
#define WEFT_PER_ISA(name) WEFT_JOIN(name, WEFT_ISA_NAME)

weft_reduce_kernel WEFT_PER_ISA(weft_reduce);
weft_copy_kernel WEFT_PER_ISA(weft_copy);
weft_copy_kernel WEFT_PER_ISA(weft_copy_non_temporal);
weft_widen_kernel WEFT_PER_ISA(weft_widen);
weft_narrow_kernel WEFT_PER_ISA(weft_narrow);
weft_axpy_kernel WEFT_PER_ISA(weft_axpy);
weft_dot_kernel WEFT_PER_ISA(weft_dot);
weft_forward_kernel WEFT_PER_ISA(weft_attention_forward);
weft_backward_kernel WEFT_PER_ISA(weft_attention_backward);
weft_decode_kernel WEFT_PER_ISA(weft_decode);
weft_recurrence_kernel WEFT_PER_ISA(weft_recurrence_forward);
weft_recurrence_kernel WEFT_PER_ISA(weft_recurrence_backward);
weft_state_map_kernel WEFT_PER_ISA(weft_find_state_map);
weft_matmul_kernel WEFT_PER_ISA(weft_matmul_tile);
weft_epilogue_kernel WEFT_PER_ISA(weft_run_epilogue);
weft_logits_kernel WEFT_PER_ISA(weft_finish_logits);
weft_logits_gradient_kernel WEFT_PER_ISA(weft_logits_gradient);

#endif
