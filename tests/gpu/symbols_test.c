/* Every function that weft loads is in the real libraries. This needs no GPU: without a driver, the
 * test loads the toolkit's stub. */
#include "ccl/nccl/library.h"
#include "device/cuda/driver.h"
#include "gpu/fixture.h"

#include <stdio.h>
#include <stdlib.h>

/* The build defines these if it finds the files. */
#ifndef REAL_DRIVER
#define REAL_DRIVER ""
#endif
#ifndef REAL_NCCL
#define REAL_NCCL ""
#endif

static void the_driver_has_every_function(weft_test *t)
{
    (void)t;
    setenv("WEFT_CUDA_LIBRARY", REAL_DRIVER, false);
    CHECK_OK(weft_driver_load());
#define CHECK_DRIVER(name) CHECK(weft_driver.name);
    WEFT_DRIVER_FUNCTIONS(CHECK_DRIVER)
    printf("resolved from %s\n", weft_driver_file());
}

static void nccl_has_every_function(weft_test *t)
{
    int version;

    (void)t;
    setenv("WEFT_NCCL_LIBRARY", REAL_NCCL, false);
    CHECK_OK(weft_nccl_version(&version));
#define CHECK_NCCL(name) CHECK(weft_nccl_library.name);
    WEFT_NCCL_FUNCTIONS(CHECK_NCCL)
    CHECK_EQ(weft_nccl_library.ncclAlltoAll != NULL, version >= 22803);
    CHECK_EQ(weft_nccl_library.ncclCommRevoke != NULL, version >= 22807);
    printf("resolved from NCCL %d\n", version);

    /* The one failure that the real library can show without a GPU. */
    CHECK_FAILS(weft_nccl_check("ncclGroupEnd", weft_nccl_library.ncclGroupEnd()), WEFT_ERR_SYSTEM,
                "ncclGroupEnd failed with NCCL error 5: invalid usage");
    CHECK_CONTAINS(weft_last_error(), "not in a group call");
}

static void a_missing_driver_is_named(weft_test *t)
{
    weft_stream *stream;

    setenv("WEFT_CUDA_LIBRARY", "libmissing.so", true);
    setenv("WEFT_ACL_LIBRARY", "libabsent.so", true);
    CHECK_FAILS(weft_stream_acquire(0, WEFT_PRIORITY_NORMAL, &stream), WEFT_ERR_INVALID,
                "device is 0, but there is no GPU: cannot load libmissing.so");
    CHECK_CONTAINS(weft_last_error(), "and no NPU: cannot load libabsent.so");
    test_group_works(t->group);
}

int main(void)
{
    if (*REAL_DRIVER)
        RUN(the_driver_has_every_function, 1);
    else
        test_skip("the_driver_has_every_function", "no libcuda, not even the toolkit's stub");
    if (*REAL_NCCL)
        RUN(nccl_has_every_function, 1);
    else
        test_skip("nccl_has_every_function", "no libnccl");
    RUN(a_missing_driver_is_named, 1);
    return test_finish();
}
