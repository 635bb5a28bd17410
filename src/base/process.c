#include "base/process.h"

#include "base/error.h"
#include "base/numbers.h"

#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static unsigned current_generation;
static uint64_t id;
static bool *adopted; /* by descriptor */
static size_t adopted_count;

void weft_process_lock(void)
{
    pthread_mutex_lock(&lock);
}

void weft_process_unlock(void)
{
    pthread_mutex_unlock(&lock);
}

static void choose_id(void)
{
    struct timespec now;

    clock_gettime(CLOCK_REALTIME, &now);
    id = weft_hash(weft_hash((uint64_t)getpid(), (uint64_t)now.tv_sec), (uint64_t)now.tv_nsec) | 1;
}

static void enter_child(void)
{
    choose_id();
    current_generation++;
    for (size_t fd = 0; fd < adopted_count; fd++) {
        if (adopted[fd])
            close((int)fd);
        adopted[fd] = false;
    }
    weft_process_unlock();
}

__attribute__((constructor)) static void watch_forks(void)
{
    choose_id();
    pthread_atfork(weft_process_lock, weft_process_unlock, enter_child);
}

unsigned weft_process_generation(void)
{
    return current_generation;
}

uint64_t weft_process_id(void)
{
    return id;
}

weft_status weft_process_check(unsigned generation, const char *thing)
{
    if (generation == current_generation)
        return WEFT_OK;
    return weft_fail(WEFT_ERR_FORKED,
                     "this %s belongs to the parent process: a forked child must make its own",
                     thing);
}

int weft_fd_adopt(int fd)
{
    if (fd < 0)
        return -1;
    if ((size_t)fd >= adopted_count) {
        const size_t count = 2 * (size_t)fd + 64;
        bool *grown = realloc(adopted, count);
        if (!grown) {
            close(fd);
            errno = ENOMEM;
            return -1;
        }
        memset(grown + adopted_count, 0, count - adopted_count);
        adopted = grown;
        adopted_count = count;
    }
    adopted[fd] = true;
    return fd;
}

void weft_fd_close(int fd)
{
    if (fd < 0)
        return;
    weft_process_lock();
    adopted[fd] = false;
    close(fd);
    weft_process_unlock();
}

weft_status weft_fd_make_room(int count, const char *who)
{
    enum { FEWEST_OTHERS = 256, USUAL_OTHERS = 1024 };
    const rlim_t least = (rlim_t)count + FEWEST_OTHERS, wanted = (rlim_t)count + USUAL_OTHERS;
    struct rlimit limit;

    if (getrlimit(RLIMIT_NOFILE, &limit) != 0 || limit.rlim_cur >= wanted)
        return WEFT_OK;
    if (limit.rlim_max < least)
        return weft_fail(WEFT_ERR_RESOURCE,
                         "%s needs %zu file descriptors, but may have %zu: raise ulimit -Hn", who,
                         (size_t)least, (size_t)limit.rlim_max);
    limit.rlim_cur = weft_min(wanted, limit.rlim_max);
    return setrlimit(RLIMIT_NOFILE, &limit) == 0 ? WEFT_OK
                                                 : weft_fail_errno("cannot raise ulimit -n");
}

static void (*_Atomic exit_stages[WEFT_EXIT_STAGES])(int exit_status);

static void run_exit_stages(int exit_status, void *unused)
{
    (void)unused;
    for (size_t stage = 0; stage < WEFT_EXIT_STAGES; stage++) {
        void (*const function)(int) = atomic_load(&exit_stages[stage]);
        if (function)
            function(exit_status);
    }
}

void weft_process_at_exit(weft_exit_stage stage, void (*function)(int exit_status))
{
    if (!atomic_exchange(&exit_stages[stage], function))
        on_exit(run_exit_stages, NULL);
}

void weft_process_renew_exit(void)
{
    on_exit(run_exit_stages, NULL);
}

static weft_status start(pthread_t *thread, const pthread_attr_t *attributes, const char *name,
                         void *(*main)(void *), void *context)
{
    sigset_t blocked, previous;

    /* Fault signals stay unblocked, so that crash handlers work. */
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    sigdelset(&blocked, SIGFPE);
    sigdelset(&blocked, SIGILL);
    pthread_sigmask(SIG_SETMASK, &blocked, &previous);
    const int code = pthread_create(thread, attributes, main, context);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    if (code != 0) {
        errno = code;
        return weft_fail_errno(
            "cannot start the thread %s, for which ulimit -u and -v must have room", name);
    }
    pthread_setname_np(*thread, name);
    return WEFT_OK;
}

weft_status weft_thread_start(pthread_t *thread, const char *name, void *(*main)(void *),
                              void *context)
{
    return start(thread, NULL, name, main, context);
}

weft_status weft_thread_start_detached(const char *name, void *(*main)(void *), void *context)
{
    pthread_t thread;

    WEFT_TRY(start(&thread, NULL, name, main, context));
    pthread_detach(thread);
    return WEFT_OK;
}

weft_status weft_thread_start_small(pthread_t *thread, const char *name, void *(*main)(void *),
                                    void *context)
{
    enum { STACK_BYTES = 512 << 10 }; /* the program's thread-local variables must fit too */
    pthread_attr_t attributes;

    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    const weft_status status = start(thread, &attributes, name, main, context);
    pthread_attr_destroy(&attributes);
    return status;
}
