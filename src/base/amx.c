#include "base/amx.h"

#include "base/error.h"
#include "base/settings.h"

#include <pthread.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static bool has_amx;

static void detect_amx(void)
{
#if defined(__x86_64__)
    /* Linux's ARCH_GET_XCOMP_SUPP and XFEATURE_XTILEDATA, which older headers lack. */
    enum { GET_SUPPORTED_FEATURES = 0x1021, TILE_DATA = 18 };
    uint64_t features = 0;

    has_amx = syscall(SYS_arch_prctl, GET_SUPPORTED_FEATURES, &features) == 0 &&
              features & UINT64_C(1) << TILE_DATA;
#endif
}

bool weft_amx_prefers_pytorch(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    const char *choice = weft_setting("WEFT_BFLOAT16_KERNELS");

    pthread_once(&once, detect_amx);
    return choice ? strcmp(choice, "pytorch") == 0 : has_amx;
}

weft_status weft_amx_check_setting(void)
{
    const char *choice = weft_setting("WEFT_BFLOAT16_KERNELS");

    if (!choice || strcmp(choice, "weft") == 0 || strcmp(choice, "pytorch") == 0)
        return WEFT_OK;
    return weft_fail(WEFT_ERR_INVALID,
                     "WEFT_BFLOAT16_KERNELS is \"%s\", but must be weft or pytorch", choice);
}
