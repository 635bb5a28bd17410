/* The threads that a rank computes on. They are OpenMP's, as PyTorch's are. */
#ifndef WEFT_BASE_THREADS_H
#define WEFT_BASE_THREADS_H

#include <weft/status.h>

/* Checks a caller's thread count, where 0 means OpenMP's default. */
weft_status weft_threads_read(int64_t given, size_t *threads);

/* Within the current parallel region. */
size_t weft_thread_index(void);

#endif
