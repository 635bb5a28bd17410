/* Stopping a rank's process for a while, and checking that its timeouts leave that time out. */
#ifndef WEFT_SUPPORT_SUSPENSION_H
#define WEFT_SUPPORT_SUSPENSION_H

#include "support/harness.h"

/* Returns once Linux shows the process of `rank` as stopped. */
void test_stop(const weft_test *t, int rank);
void test_continue(const weft_test *t, int rank);

/* Stops `rank` for `seconds`. It uses `common->when`. */
void test_suspend(const weft_test *t, int rank, double seconds);

/* For a wait from `start` until now, on the rank that is suspended for `seconds`: checks that the
 * rank has run for its whole `timeout`. A slow machine only makes that longer. */
void test_check_waited(const weft_test *t, double start, double timeout, double seconds);

#endif
