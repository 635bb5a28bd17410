/* Takes the place of cuda/ where CUDA's headers are missing. */
#include "stream/cuda.h"

#include "base/error.h"

static weft_status refuse(int device)
{
    return weft_fail(WEFT_ERR_INVALID, "device is %d, but " WEFT_WITHOUT_GPUS, device);
}

const weft_cuda_calls weft_cuda = {.open = refuse};
