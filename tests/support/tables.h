/* The kernel tables that the tests can run: this CPU's, and then those that SIMDe emulates. */
#ifndef WEFT_SUPPORT_TABLES_H
#define WEFT_SUPPORT_TABLES_H

#include "kernel/kernels.h"

/* NULL after the last. */
const weft_kernels *test_kernels(size_t index);

/* Reports a skip for each of x86's instruction sets that has no table. */
void test_skip_missing_kernels(void);

#endif
