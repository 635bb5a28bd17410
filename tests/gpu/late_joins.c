/* Delays every join and detach on weft's own threads, as a busy machine may. The process then exits
 * first, and the thread sanitizer reports any thread that has ended but is still joinable. */
#include "base/wait.h"
#include "support/harness.h"

#include <pthread.h>

/* NOLINTBEGIN(bugprone-reserved-identifier) */
__typeof__(pthread_join) __real_pthread_join, __wrap_pthread_join;
__typeof__(pthread_detach) __real_pthread_detach, __wrap_pthread_detach;

static void delay(void)
{
    if (weft_wait_is_background())
        test_sleep(0.15);
}

int __wrap_pthread_join(pthread_t thread, void **result)
{
    delay();
    return __real_pthread_join(thread, result);
}

int __wrap_pthread_detach(pthread_t thread)
{
    delay();
    return __real_pthread_detach(thread);
}
/* NOLINTEND(bugprone-reserved-identifier) */
