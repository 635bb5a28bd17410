/* Process-wide state: the process lock, forks, exit handlers and starting threads. */
#ifndef WEFT_BASE_PROCESS_H
#define WEFT_BASE_PROCESS_H

#include <weft/status.h>

#include <pthread.h>

/* Guards every process-wide list. It is held across a fork, so a child never finds it taken. */
void weft_process_lock(void);
void weft_process_unlock(void);

/* Grows by one in each forked child. A handle stores it, to detect use after a fork. */
unsigned weft_process_generation(void);

/* An id that differs from that of any other process, on any host. Never 0. */
uint64_t weft_process_id(void);

/* Fails if the `thing` was made in another generation. */
weft_status weft_process_check(unsigned generation, const char *thing);

/* Marks a new descriptor to be closed in forked children, where it would keep a dead rank's socket
 * open. Hold the lock from before opening it. Passes on -1 and errno. */
int weft_fd_adopt(int fd);

/* Closes an adopted descriptor, or ignores -1. Call it without the lock. */
void weft_fd_close(int fd);

/* Raises the soft limit on descriptors, if that leaves no room for `count` more. If the hard limit
 * leaves none either, it fails, and says that `who` needs them. */
weft_status weft_fd_make_room(int count, const char *who);

/* What runs when the process exits, in this order. */
typedef enum weft_exit_stage {
    WEFT_EXIT_FINALIZE,
    WEFT_EXIT_LEAVE,
    WEFT_EXIT_STAGES
} weft_exit_stage;

/* Sets a stage's only function. All stages run before the exit handlers registered earlier. */
void weft_process_at_exit(weft_exit_stage stage, void (*function)(int exit_status));

/* Makes the stages run before the exit handlers that have been added since. */
void weft_process_renew_exit(void);

/* Starts a thread that takes no signals, so that they reach the caller's threads. */
weft_status weft_thread_start(pthread_t *thread, const char *name, void *(*main)(void *),
                              void *context);

/* The same for a thread that nobody joins. */
weft_status weft_thread_start_detached(const char *name, void *(*main)(void *), void *context);

/* A joinable thread with a small stack, which runs nothing of the caller's. */
weft_status weft_thread_start_small(pthread_t *thread, const char *name, void *(*main)(void *),
                                    void *context);

#endif
