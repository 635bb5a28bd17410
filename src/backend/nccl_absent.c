/* Takes the place of nccl/ where NCCL's header is missing. */
#include "backend/gpu.h"

static weft_status refuse(int *version)
{
    *version = 0;
    return weft_fail(WEFT_ERR_INVALID, WEFT_WITHOUT_GPUS);
}

const weft_gpu_backend weft_nccl = {.load = refuse};
