/* Runs a test on real ranks, under a deadline, so that a hang fails. */
#ifndef WEFT_SUPPORT_HARNESS_H
#define WEFT_SUPPORT_HARNESS_H

#include "base/numbers.h"
#include "support/hosts.h"

#include <weft/weft.h>

#include <stdatomic.h>
#include <sys/types.h>

enum { TEST_MAX_RANKS = 8, TEST_TIMEOUT_MS = 60000 };

/* Memory that all ranks of a test see, to signal each other without weft. */
typedef struct test_common {
    _Atomic pid_t pids[TEST_MAX_RANKS];
    atomic_bool may_die[TEST_MAX_RANKS];   /* by SIGKILL */
    atomic_bool may_crash[TEST_MAX_RANKS]; /* by SIGSEGV */
    atomic_bool may_fail[TEST_MAX_RANKS];  /* by test_exit_with_failure */
    atomic_int finished;
    atomic_int flags[4];
    atomic_int arrivals[4]; /* at each test_barrier */
    _Atomic double when;
    atomic_bool has_short_timeout;
} test_common;

typedef struct weft_test {
    int rank, size;
    weft_group *group;          /* destroyed after the test, unless that sets it to NULL */
    weft_group_options options; /* with which it is made */
    test_common *common;
    uint64_t parameter;
    size_t barriers;
} weft_test;

typedef struct test_setup {
    int ranks;
    uint64_t parameter;
    bool processes;    /* even under the thread sanitizer, where ranks are otherwise threads */
    bool no_group;     /* the test makes its own */
    bool full;         /* runs only in a full run */
    const char *hosts; /* as WEFT_TEST_HOSTS, which it overrides: see support/hosts.h */
} test_setup;

void test_run(const char *name, void (*test)(weft_test *), test_setup setup);

#define RUN(test, ...) test_run(#test, test, (test_setup){.ranks = __VA_ARGS__})

/* Reports a case that cannot run here. CI fails unless .ci/allowed-skips lists it. */
void test_skip(const char *name, const char *reason);

/* Whether WEFT_TEST_FULL is set, as by `.ci/run full`. Slow cases run only then. */
bool test_is_full(void);

/* Prints the totals and returns the program's exit status. */
int test_finish(void);

/* A number from the environment, for longer runs by hand. */
uint64_t test_setting(const char *name, uint64_t fallback);

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
enum { TEST_SANITIZED = 1 };
#else
enum { TEST_SANITIZED = 0 };
#endif

#ifdef __SANITIZE_THREAD__
enum { TEST_UNDER_TSAN = 1 };
#else
enum { TEST_UNDER_TSAN = 0 };
#endif

/* For a reference's inner loops, which touch only their own memory and are slow under sanitizers.
 */
#define TEST_UNCHECKED __attribute__((no_sanitize("address", "thread", "undefined")))

/* Whether to take fewer sizes and rounds: under the thread sanitizer, unless the run is full. */
bool test_is_reduced(void);

_Noreturn __attribute__((format(printf, 3, 4))) void test_fail(const char *file, int line,
                                                               const char *format, ...);
void test_check_equal(const char *file, int line, const char *what, long long got, long long want);
void test_check_contains(const char *file, int line, const char *text, const char *part);

/* With WEFT_TEST_STALL_MS set, it may sleep that long, as on a busy machine. A test that then fails
 * counts on an order of the ranks that nothing makes sure of. */
void test_stall(int line);

#define CHECK(condition) ((condition) ? (void)0 : test_fail(__FILE__, __LINE__, "%s", #condition))
#define CHECK_EQ(got, want) \
    test_check_equal(__FILE__, __LINE__, #got, (long long)(got), (long long)(want))
#define CHECK_OK(call) (test_stall(__LINE__), CHECK((call) == WEFT_OK))
#define CHECK_CONTAINS(text, part) test_check_contains(__FILE__, __LINE__, text, part)
#define CHECK_FAILS(call, status, part) \
    (test_stall(__LINE__), CHECK_EQ(call, status), CHECK_CONTAINS(weft_last_error(), part))

#define BUFFER(array, dtype) ((weft_buffer){array, WEFT_COUNT_OF(array), dtype, NULL})
#define INT32(variable) ((weft_buffer){&(variable), 1, WEFT_INT32, NULL})

/* Zeroed, and never NULL. */
void *test_alloc(size_t bytes);

/* A seeded generator: a number below `bound`. */
uint64_t test_random(uint64_t *state, uint64_t bound);

double test_seconds(void);
void test_sleep(double seconds);

/* Whether a promised bound holds: no more than `seconds` have passed since `common->when`. Only a
 * full run, which needs an idle machine, is that strict. Others allow half the group's timeout. */
bool test_is_within(const weft_test *t, double seconds);

/* A timeout that is meant to expire, but only after the other ranks have done their part. They may
 * be too slow for it. So if this case then fails with a timeout as the last error, it runs again
 * with twice the time, up to 5 times. A full run never repeats a case. */
uint64_t test_short_timeout(uint64_t ms);

/* An interrupt check. */
static inline bool test_always(void)
{
    return true;
}

/* Sleeps until `*counter` has reached `value`. */
void test_await(atomic_int *counter, int value);

/* A barrier of `ranks` ranks without weft. A rank that breaks the group needs one before, or a slow
 * peer meets the failure a call early. */
void test_barrier(weft_test *t, int ranks);

/* By SIGKILL, so that no orderly shutdown warns the others. */
_Noreturn void test_die(weft_test *t);

/* By `exit`, with a status that is not 0. */
_Noreturn void test_exit_with_failure(weft_test *t);

/* Waits, checks that the work succeeded, and releases it. */
void test_complete(weft_work *work);

/* Checks that an all-reduce on `group` gives the right sum. */
void test_group_works(weft_group *group);

/* Entries in a folder such as /proc/self/fd. */
int test_count_entries(const char *folder);

/* Fails unless all of weft's threads end. Those of released streams do so by themselves. */
void test_await_no_threads(void);

/* A stream function that holds its stream until the atomic_int at `flag` is nonzero. */
weft_status test_hold(void *flag);

#endif
