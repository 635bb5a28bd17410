/* What the process's main thread is blocked on. Waits of other threads are no sure deadlock, since
 * the main thread may still make the call that ends them. */
#ifndef WEFT_BASE_MAIN_THREAD_H
#define WEFT_BASE_MAIN_THREAD_H

#include <stdbool.h>

typedef enum weft_main_wait {
    WEFT_MAIN_IS_FREE,
    WEFT_MAIN_WAITS_ELSEWHERE, /* for something else in weft, or with a timeout of the caller's */
    WEFT_MAIN_WAITS_HERE,
} weft_main_wait;

/* This makes system calls. */
bool weft_is_main_thread(void);

/* From a wait's `watch`: notes that the calling thread is blocked on `subject`. Returns whether it
 * is the main thread, which must then call the second when its wait ends. */
bool weft_main_thread_block(const void *subject);
void weft_main_thread_unblock(void);

weft_main_wait weft_main_thread_wait(const void *subject);

#endif
