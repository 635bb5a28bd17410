#include "base/main_thread.h"

#include <stdatomic.h>
#include <sys/syscall.h>
#include <unistd.h>

static _Atomic(const void *) blocked_on;

bool weft_is_main_thread(void)
{
    return syscall(SYS_gettid) == getpid();
}

bool weft_main_thread_block(const void *subject)
{
    if (!weft_is_main_thread())
        return false;
    atomic_store(&blocked_on, subject);
    return true;
}

void weft_main_thread_unblock(void)
{
    atomic_store(&blocked_on, NULL);
}

weft_main_wait weft_main_thread_wait(const void *subject)
{
    const void *current = atomic_load(&blocked_on);

    if (!current)
        return WEFT_MAIN_IS_FREE;
    return current == subject ? WEFT_MAIN_WAITS_HERE : WEFT_MAIN_WAITS_ELSEWHERE;
}
