/* What /proc says of another process. */
#ifndef WEFT_BASE_PROCESS_STAT_H
#define WEFT_BASE_PROCESS_STAT_H

#include <sys/types.h>

typedef struct weft_process_stat {
    char state; /* as ps shows it: T if a signal has stopped the process, t if a debugger has */
    pid_t parent;
} weft_process_stat;

/* Zeros if /proc does not show the process. */
weft_process_stat weft_process_stat_of(pid_t process);

#endif
