#include "support/harness.h"

#include "support/store.h"

#include <dirent.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { MOST_RETRIES = 5, EXIT_TOO_SLOW = 75, EXIT_ON_PURPOSE = 3 };

typedef enum outcome { PASSED, FAILED, TOO_SLOW } outcome;

typedef struct launch {
    void (*test)(weft_test *);
    test_setup setup;
    weft_test state;
} launch;

static int passed, failed, skipped;
static int retries; /* of the running case */
static test_common *running;
static uint64_t stall_ms;
static _Thread_local int own_rank = -1;

void test_fail(const char *file, int line, const char *format, ...)
{
    char message[2048];
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    if (running && running->has_short_timeout && retries < MOST_RETRIES && !test_is_full() &&
        strstr(weft_last_error(), "timed out")) {
        fprintf(stderr, "%s:%d: trying again with more time: %s\n", file, line, message);
        _exit(EXIT_TOO_SLOW);
    }
    fprintf(stderr, "%s:%d: rank %d: %s\n  last error: %s\n", file, line, own_rank, message,
            weft_last_error());
    _exit(EXIT_FAILURE);
}

void test_check_equal(const char *file, int line, const char *what, long long got, long long want)
{
    if (got != want)
        test_fail(file, line, "%s is %lld, not %lld", what, got, want);
}

void test_check_contains(const char *file, int line, const char *text, const char *part)
{
    if (!strstr(text, part))
        test_fail(file, line, "\"%s\" lacks \"%s\"", text, part);
}

void test_stall(int line)
{
    static _Thread_local unsigned visits[512];

    if (stall_ms == 0)
        return;
    /* Ever more rarely, so that loops still end. */
    const uint64_t odds = 4 * (uint64_t)++visits[(size_t)line % WEFT_COUNT_OF(visits)];
    uint64_t seed = (uint64_t)(test_seconds() * 1e9);
    if (test_random(&seed, odds) == 0)
        test_sleep((double)test_random(&seed, stall_ms * 1000) * 1e-6);
}

static void *run_rank(void *context)
{
    launch *self = context;
    weft_test *t = &self->state;

    own_rank = t->rank;
    t->common->pids[t->rank] = getpid();
    test_hosts_enter(&t->options, self->setup.hosts);
    if (!self->setup.no_group)
        CHECK_OK(weft_group_create(&t->options, &t->group));
    self->test(t);
    weft_group_destroy(t->group);
    t->common->finished++;
    return NULL;
}

static pid_t start_process(launch *ranks, int count)
{
    pthread_t threads[TEST_MAX_RANKS];
    const pid_t pid = fork();

    CHECK(pid >= 0);
    if (pid > 0)
        return pid;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    for (int i = 1; i < count; i++)
        CHECK_EQ(pthread_create(&threads[i], NULL, run_rank, &ranks[i]), 0);
    run_rank(&ranks[0]);
    for (int i = 1; i < count; i++)
        pthread_join(threads[i], NULL);
    exit(EXIT_SUCCESS);
}

static outcome check_exit(const test_common *common, int rank, int status)
{
    const int number = WIFSIGNALED(status) ? WTERMSIG(status) : 0;

    if (status == 0 || (number == SIGKILL && common->may_die[rank]) ||
        (number == SIGSEGV && common->may_crash[rank]))
        return PASSED;
    if (WIFEXITED(status) && WEXITSTATUS(status) == EXIT_ON_PURPOSE && common->may_fail[rank])
        return PASSED;
    if (WIFEXITED(status) && WEXITSTATUS(status) == EXIT_TOO_SLOW)
        return TOO_SLOW;
    fprintf(stderr, "process %d ended with wait status %#x\n", rank, (unsigned)status);
    return FAILED;
}

/* When a wait that begins now counts as a hang. */
static double deadline_from_now(void)
{
    return test_seconds() + (double)test_setting("WEFT_TEST_DEADLINE", 600);
}

/* The first process that ends badly decides, and the others are killed. */
static outcome await_processes(pid_t *pids, int count, const test_common *common)
{
    const double deadline = deadline_from_now();
    outcome result = PASSED;

    for (int left = count; left > 0; test_sleep(0.001)) {
        if (test_seconds() > deadline)
            result = FAILED;
        for (int rank = 0, status; rank < count; rank++) {
            if (pids[rank] != 0 && result != PASSED)
                kill(pids[rank], SIGKILL);
            if (pids[rank] == 0 || waitpid(pids[rank], &status, WNOHANG) != pids[rank])
                continue;
            if (result == PASSED)
                result = check_exit(common, rank, status);
            pids[rank] = 0;
            left--;
        }
    }
    return result;
}

static outcome run_once(void (*test)(weft_test *), test_setup setup)
{
    const int processes =
        TEST_UNDER_TSAN && !setup.processes && !test_hosts_are_namespaces() ? 1 : setup.ranks;
    launch ranks[TEST_MAX_RANKS];
    pid_t pids[TEST_MAX_RANKS];

    test_common *common =
        mmap(NULL, sizeof *common, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(common != MAP_FAILED && setup.ranks >= 1 && setup.ranks <= TEST_MAX_RANKS);
    const weft_store store = test_store_create();
    for (int rank = 0; rank < setup.ranks; rank++) {
        const weft_group_options options = {.size = sizeof options,
                                            .timeout_ms = TEST_TIMEOUT_MS,
                                            .rank = rank,
                                            .ranks = setup.ranks,
                                            .store = &store};
        ranks[rank] =
            (launch){test, setup, {rank, setup.ranks, NULL, options, common, setup.parameter}};
    }
    fflush(NULL);
    running = common;
    for (int i = 0; i < processes; i++)
        pids[i] = start_process(&ranks[i], setup.ranks / processes);
    const outcome result = await_processes(pids, processes, common);
    running = NULL;
    test_store_destroy(store);
    munmap(common, sizeof *common);
    return result;
}

void test_run(const char *name, void (*test)(weft_test *), test_setup setup)
{
    const char *only = getenv("WEFT_TEST_ONLY");
    outcome result;

    if ((only && !strstr(name, only)) || (setup.full && !test_is_full()))
        return;
    stall_ms = test_setting("WEFT_TEST_STALL_MS", 0);
    for (retries = 0; (result = run_once(test, setup)) == TOO_SLOW && retries < MOST_RETRIES;)
        retries++;
    if (result == PASSED) {
        passed++;
    } else {
        failed++;
        printf("FAILED: %s on %d ranks, parameter %llu\n", name, setup.ranks,
               (unsigned long long)setup.parameter);
    }
}

void test_skip(const char *name, const char *reason)
{
    skipped++;
    printf("skipped: %s (%s)\n", name, reason);
}

bool test_is_full(void)
{
    return getenv("WEFT_TEST_FULL") != NULL;
}

bool test_is_reduced(void)
{
    return TEST_UNDER_TSAN && !test_is_full();
}

int test_finish(void)
{
    printf("%d passed, %d failed, %d skipped\n", passed, failed, skipped);
    return failed > 0 || passed == 0;
}

uint64_t test_setting(const char *name, uint64_t fallback)
{
    const char *text = getenv(name);
    return text ? strtoull(text, NULL, 10) : fallback;
}

void *test_alloc(size_t bytes)
{
    void *memory = calloc(1, bytes > 0 ? bytes : 1);
    CHECK(memory);
    return memory;
}

uint64_t test_random(uint64_t *state, uint64_t bound)
{
    *state = weft_hash(*state, 1);
    return *state % bound;
}

double test_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

void test_sleep(double seconds)
{
    usleep((useconds_t)(seconds * 1e6));
}

bool test_is_within(const weft_test *t, double seconds)
{
    const bool is_strict = test_is_full() && !TEST_SANITIZED;
    return test_seconds() - t->common->when < (is_strict ? seconds : TEST_TIMEOUT_MS / 2e3);
}

uint64_t test_short_timeout(uint64_t ms)
{
    running->has_short_timeout = true;
    return ms << retries;
}

void test_await(atomic_int *counter, int value)
{
    /* The harness cannot end a rank's forked child. */
    for (const double deadline = deadline_from_now(); *counter < value; test_sleep(0.001))
        CHECK(test_seconds() < deadline);
}

void test_barrier(weft_test *t, int ranks)
{
    CHECK(t->barriers < WEFT_COUNT_OF(t->common->arrivals));
    atomic_int *arrivals = &t->common->arrivals[t->barriers++];
    ++*arrivals;
    test_await(arrivals, ranks);
}

void test_die(weft_test *t)
{
    t->common->may_die[t->rank] = true;
    t->common->when = test_seconds();
    raise(SIGKILL);
    abort();
}

void test_exit_with_failure(weft_test *t)
{
    t->common->may_fail[t->rank] = true;
    exit(EXIT_ON_PURPOSE);
}

void test_complete(weft_work *work)
{
    CHECK_OK(weft_work_wait(work, 0));
    weft_work_release(work);
}

void test_group_works(weft_group *group)
{
    int32_t bits = 1 << weft_group_rank(group);

    CHECK_OK(weft_all_reduce(group, INT32(bits), INT32(bits), WEFT_SUM, NULL));
    CHECK_EQ(bits, (1 << weft_group_size(group)) - 1);
}

int test_count_entries(const char *folder)
{
    DIR *entries = opendir(folder);
    int count = 0;

    CHECK(entries);
    for (const struct dirent *entry; (entry = readdir(entries));)
        count += entry->d_name[0] != '.';
    closedir(entries);
    return count;
}

static bool has_weft_thread(void)
{
    DIR *tasks = opendir("/proc/self/task");
    bool found = false;

    CHECK(tasks);
    for (const struct dirent *task; (task = readdir(tasks));) {
        char path[300], name[32] = "";
        snprintf(path, sizeof path, "/proc/self/task/%s/comm", task->d_name);
        FILE *file = fopen(path, "r");
        found |= file && fgets(name, sizeof name, file) && strncmp(name, "weft-", 5) == 0;
        if (file)
            fclose(file);
    }
    closedir(tasks);
    return found;
}

void test_await_no_threads(void)
{
    const double deadline = test_seconds() + TEST_TIMEOUT_MS / 1e3;

    for (; has_weft_thread(); test_sleep(0.001))
        CHECK(test_seconds() < deadline);
}

weft_status test_hold(void *flag)
{
    test_await(flag, 1);
    return WEFT_OK;
}
