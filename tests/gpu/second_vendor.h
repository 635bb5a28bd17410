/* A second pair of tables, named MockRT and MockCCL. WEFT_TEST_VENDOR=second selects it. */
#ifndef WEFT_GPU_SECOND_VENDOR_H
#define WEFT_GPU_SECOND_VENDOR_H

#include "ccl/ccl.h"

const weft_ccl_ops *second_vendor(void);

#endif
