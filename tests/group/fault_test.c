/* Rounds of one random fault in a random program: see fault/plan.h. Rounds mostly sleep, so
 * WEFT_TEST_JOBS of them run at once. For a long run on two idle cores:
 *
 *     WEFT_TEST_ROUNDS=100000 WEFT_TEST_JOBS=48 build/tests/tests/group_fault */
#include "group/fault/round.h"

#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

enum { PROGRESS_ROUNDS = 10000 };

typedef enum feature {
    SUBGROUPS,
    ASYNCHRONOUS,
    CALLBACKS,
    HOSTS,
    ALL_THREE,
    MANY_RANKS,
    FEATURES
} feature;

static const char *const feature_names[FEATURES] = {
    [SUBGROUPS] = "overlapping subgroups",
    [ASYNCHRONOUS] = "work handles and streams allowed",
    [CALLBACKS] = "a collective made by a callback",
    [HOSTS] = "several hosts",
    [ALL_THREE] = "subgroups, callbacks and hosts",
    [MANY_RANKS] = "5 to 8 ranks",
};

/* A round in progress, in memory that its process shares. */
typedef struct job {
    pid_t pid; /* 0: free */
    plan plan;
    int output;       /* of all its processes */
    weft_text folder; /* their home, temporary and working directory */
    double started_at;
    round_report report;
} job;

typedef struct runner {
    const char *command;
    job *jobs;
    size_t job_count, running;
    uint64_t passed, failed, repeated;
    uint64_t by_fault[FAULT_KINDS], by_feature[FEATURES]; /* of the rounds that passed */
    double longest;
    uint64_t longest_seed;
} runner;

static _Noreturn void run_job(job *self)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    CHECK(dup2(self->output, STDOUT_FILENO) >= 0 && dup2(self->output, STDERR_FILENO) >= 0);
    CHECK_EQ(chdir(self->folder.chars), 0);
    setenv("HOME", self->folder.chars, true);
    setenv("TMPDIR", self->folder.chars, true);
    self->report = round_run(&self->plan);
    _exit(EXIT_SUCCESS);
}

static job *find_job(const runner *self, pid_t pid)
{
    job *found = self->jobs;

    while (found->pid != pid)
        CHECK(++found < self->jobs + self->job_count);
    return found;
}

static void start_job(runner *self, uint64_t seed)
{
    const char *temporary = getenv("TMPDIR");
    job *next = find_job(self, 0);

    *next = (job){.plan = plan_draw(seed),
                  .output = memfd_create("output", 0),
                  .folder = weft_format("%s/weft-round-XXXXXX", temporary ? temporary : "/tmp"),
                  .started_at = test_seconds()};
    CHECK(next->output >= 0 && mkdtemp(next->folder.chars));
    fflush(NULL);
    const pid_t pid = fork();
    CHECK(pid >= 0);
    if (pid == 0)
        run_job(next);
    next->pid = pid;
    self->running++;
}

/* Returns whether there was any. */
static bool show_output(const job *self)
{
    char bytes[4096];
    off_t shown = 0;

    for (ssize_t count; (count = pread(self->output, bytes, sizeof bytes, shown)) > 0;) {
        fwrite(bytes, 1, (size_t)count, stdout);
        shown += count;
    }
    return shown > 0;
}

static void count_pass(runner *self, const job *ended)
{
    const plan *passed = &ended->plan;
    const bool has_callbacks = ended->report.has_call_from_callback,
               has_hosts = passed->hosts[0] != '\0';

    self->passed++;
    if (ended->report.early_timeout.chars[0] != '\0') {
        self->repeated++;
        printf("seed %" PRIu64 " ran again, after: %s\n", passed->seed,
               ended->report.early_timeout.chars);
    }
    self->by_fault[passed->fault]++;
    self->by_feature[SUBGROUPS] += passed->has_subgroups;
    self->by_feature[ASYNCHRONOUS] += passed->program.style != PROGRAM_BLOCKING;
    self->by_feature[CALLBACKS] += has_callbacks;
    self->by_feature[HOSTS] += has_hosts;
    self->by_feature[ALL_THREE] += passed->has_subgroups && has_callbacks && has_hosts;
    self->by_feature[MANY_RANKS] += passed->ranks >= 5;
}

static void count_failure(runner *self, const plan *failed)
{
    static const char *const settings[] = {"WEFT_TEST_HOSTS", "WEFT_ONE_COPY"};

    self->failed++;
    printf("FAILED: %s. To replay it:\n   ", plan_describe(failed).chars);
    for (size_t i = 0; i < WEFT_COUNT_OF(settings); i++)
        if (getenv(settings[i]))
            printf(" %s=%s", settings[i], getenv(settings[i]));
    printf(" WEFT_TEST_SEED=%" PRIu64 " WEFT_TEST_ROUNDS=1 %s\n", failed->seed, self->command);
}

/* Any output fails a round, because a killed rank has no exit status for a sanitizer's report. */
static void finish_job(runner *self)
{
    int status;
    job *ended = find_job(self, wait(&status));
    const bool has_output = show_output(ended), has_files = rmdir(ended->folder.chars) != 0;
    const double seconds = test_seconds() - ended->started_at;

    if (has_files)
        printf("the ranks left files in %s\n", ended->folder.chars);
    if (status == 0 && !has_output && !has_files)
        count_pass(self, ended);
    else
        count_failure(self, &ended->plan);
    if (seconds > self->longest) {
        self->longest = seconds;
        self->longest_seed = ended->plan.seed;
    }
    if ((self->passed + self->failed) % PROGRESS_ROUNDS == 0)
        printf("%" PRIu64 " rounds have ended\n", self->passed + self->failed);
    close(ended->output);
    ended->pid = 0;
    self->running--;
}

static double seconds_of(struct timeval time)
{
    return (double)time.tv_sec + (double)time.tv_usec * 1e-6;
}

static void print_totals(const runner *self, double seconds)
{
    struct rusage used;

    puts("Rounds that passed, by fault:");
    for (int kind = 0; kind < FAULT_KINDS; kind++)
        printf("%8" PRIu64 "  %s\n", self->by_fault[kind], faults[kind].name);
    puts("Of those, with:");
    for (int which = 0; which < FEATURES; which++)
        printf("%8" PRIu64 "  %s\n", self->by_feature[which], feature_names[which]);
    getrusage(RUSAGE_CHILDREN, &used);
    printf("%.1f s, with %.1f ms of CPU a round. The longest took %.1f s (seed %" PRIu64 ").\n",
           seconds,
           1e3 * (seconds_of(used.ru_utime) + seconds_of(used.ru_stime)) /
               (double)(self->passed + self->failed),
           self->longest, self->longest_seed);
    printf("%" PRIu64
           " rounds timed out too early for their fault, and ran again with more time.\n",
           self->repeated);
    printf("%" PRIu64 " passed, %" PRIu64 " failed\n", self->passed, self->failed);
}

/* Over the network a default run takes a sample. Under a sanitizer that has no timeouts, which take
 * seconds there. */
static bool takes_round(uint64_t seed)
{
    if (getenv("WEFT_TEST_ROUNDS") || test_is_full() || !test_over_network())
        return true;
    return TEST_SANITIZED ? test_takes_case(seed, 9) &&
                                faults[plan_draw(seed).fault].status != WEFT_ERR_TIMEOUT
                          : test_takes_case(seed, 41);
}

int main(int count, char **arguments)
{
    const uint64_t first = test_setting("WEFT_TEST_SEED", 0),
                   rounds = test_setting("WEFT_TEST_ROUNDS", TEST_SANITIZED ? 30 : 200);
    const double start = test_seconds();
    runner self = {count > 0 ? arguments[0] : "group_fault"};

    self.job_count = weft_max(1, test_setting("WEFT_TEST_JOBS", TEST_SANITIZED ? 4 : 16));
    self.jobs = mmap(NULL, self.job_count * sizeof *self.jobs, PROT_READ | PROT_WRITE,
                     MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(self.jobs != MAP_FAILED);
    for (uint64_t seed = first; seed < first + rounds; seed++) {
        if (self.running == self.job_count)
            finish_job(&self);
        if (takes_round(seed))
            start_job(&self, seed);
    }
    while (self.running > 0)
        finish_job(&self);
    print_totals(&self, test_seconds() - start);
    return self.failed > 0 || self.passed == 0;
}
