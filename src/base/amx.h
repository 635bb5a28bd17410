/* The rule for bfloat16 on the CPU. PyTorch's kernels use Intel's AMX, and weft's do not. */
#ifndef WEFT_BASE_AMX_H
#define WEFT_BASE_AMX_H

#include <weft/status.h>

#include <stdbool.h>

/* By WEFT_BFLOAT16_KERNELS, or else by whether the CPU and Linux offer AMX. */
bool weft_amx_prefers_pytorch(void);

weft_status weft_amx_check_setting(void);

#endif
