/* Two processes watch a job: the command, and its child the supervisor, which forks the ranks. Both
 * are subreapers, and each kills all descendants if the other dies, so no process is left. The
 * supervisor has its own session, so Ctrl-C reaches the ranks only once, by being forwarded. */
#include "run/job.h"

#include "options.h"
#include "run/limits.h"
#include "run/ranks.h"

#include "base/numbers.h"
#include "base/process_stat.h"
#include "base/wait.h"

#include <dirent.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    REPORT_MS = 1000, /* after a failure, for the others to print their own errors */
    STOP_MS = 5000,   /* from the signal that asks the ranks to end until SIGKILL */
    KILL_MS = 5000,
    WRITE_MS = 2000,  /* for the last tagged lines, if a signal has ended the job */
    MAX_REPORTS = 16, /* of failed ranks; the others are only counted */
    SIGNAL_BASE = 128,
    SIGORPHANED = SIGALRM,
};

typedef struct supervisor {
    cli_ranks ranks;
    int failures, status;
    bool stopping;     /* the ranks have been told to end */
    bool suspended;    /* by Ctrl-Z, which does not stop the supervisor */
    uint64_t deadline; /* when to send the next signal */
} supervisor;

/* Kills the children. Their orphans become children, and go in the next pass. */
static weft_poll poll_kill(void *context)
{
    pid_t reaped;

    (void)context;
    while ((reaped = waitpid(-1, NULL, WNOHANG)) > 0)
        continue;
    DIR *processes = reaped < 0 ? NULL : opendir("/proc");
    if (!processes)
        return WEFT_POLL_DONE;
    for (const struct dirent *entry; (entry = readdir(processes));) {
        const pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
        if (pid > 0 && weft_process_stat_of(pid).parent == getpid())
            kill(pid, SIGKILL);
    }
    closedir(processes);
    return WEFT_POLL_IDLE;
}

static void kill_descendants(void)
{
    weft_wait(&(weft_waiter){.poll = poll_kill, .timeout_ms = KILL_MS});
}

static int exit_status(int wait_status)
{
    return WIFSIGNALED(wait_status) ? SIGNAL_BASE + WTERMSIG(wait_status)
                                    : WEXITSTATUS(wait_status);
}

/* Sends `number` the first time, and SIGKILL the second time. */
static void stop_ranks(supervisor *self, int number)
{
    cli_ranks_signal(&self->ranks, self->stopping ? SIGKILL : number);
    cli_ranks_signal(&self->ranks, SIGCONT);
    self->deadline = self->stopping ? WEFT_NEVER : weft_after(weft_now(), STOP_MS);
    self->stopping = true;
    self->suspended = false;
}

static void report_failure(const cli_output *output, int rank, int wait_status)
{
    if (WIFSIGNALED(wait_status))
        cli_output_say(output, rank, "rank %d was killed by signal %d (%s)", rank,
                       WTERMSIG(wait_status), strsignal(WTERMSIG(wait_status)));
    else
        cli_output_say(output, rank, "rank %d exited with status %d", rank,
                       WEXITSTATUS(wait_status));
}

static void record_failure(supervisor *self, int rank, int wait_status)
{
    if (++self->failures <= MAX_REPORTS)
        report_failure(self->ranks.output, rank, wait_status);
    if (self->status != 0)
        return;
    self->status = exit_status(wait_status);
    if (!self->ranks.job->keep_going)
        self->deadline = weft_after(weft_now(), REPORT_MS);
}

/* `first` is the child that the signal was about, which ended before any other now waiting. */
static void reap(supervisor *self, pid_t first)
{
    int wait_status;

    for (pid_t pid; (pid = waitpid(first, &wait_status, WNOHANG)) > 0 || first > 0; first = -1) {
        const int rank = pid > 0 ? cli_ranks_remove(&self->ranks, pid) : -1;
        if (rank >= 0 && wait_status != 0 && !self->stopping)
            record_failure(self, rank, wait_status);
    }
}

/* Returns the next signal, or 0 at the deadline. */
static int next_signal(const sigset_t *signals, uint64_t deadline, siginfo_t *info)
{
    for (uint64_t now; (now = weft_now()) < deadline;) {
        const struct timespec time = weft_timespec(weft_min(deadline - now, WEFT_CLOCK_PERIOD));
        const int number = sigtimedwait(signals, info, deadline == WEFT_NEVER ? NULL : &time);
        if (number > 0)
            return number;
    }
    return 0;
}

static void handle(supervisor *self, int number, const siginfo_t *info)
{
    switch (number) {
    case SIGCHLD:
        reap(self, info->si_pid);
        break;
    case SIGTSTP:
    case SIGCONT:
        self->suspended = number == SIGTSTP;
        cli_ranks_signal(&self->ranks, self->suspended ? SIGSTOP : SIGCONT);
        break;
    case SIGUSR1:
    case SIGUSR2:
        cli_ranks_signal(&self->ranks, number);
        break;
    case SIGORPHANED:
        break;
    case 0:
        if (self->ranks.running > 0)
            cli_output_say(self->ranks.output, -1, "%s the %d remaining rank%s",
                           self->stopping ? "killing" : "stopping", self->ranks.running,
                           self->ranks.running == 1 ? "" : "s");
        stop_ranks(self, SIGTERM);
        break;
    default:
        self->status = self->status != 0 ? self->status : SIGNAL_BASE + number;
        stop_ranks(self, number);
    }
}

static bool is_starting(const supervisor *self)
{
    return self->ranks.started < self->ranks.job->ranks && !self->stopping;
}

/* Thousands of ranks take seconds to start, so signals and the deadline are served in between.
 * Returns false if a rank cannot start. */
static bool take_step(supervisor *self, const sigset_t *signals)
{
    /* Without a deadline the supervisor does not read the clock, which then stands still. */
    const uint64_t deadline = self->suspended ? WEFT_NEVER : self->deadline;
    siginfo_t info = {0};

    if (!is_starting(self) || self->suspended || weft_now() >= deadline) {
        handle(self, next_signal(signals, deadline, &info), &info);
        return true;
    }
    const int number = sigtimedwait(signals, &info, &(struct timespec){0});
    if (number > 0) {
        handle(self, number, &info);
        return true;
    }
    const int status = cli_ranks_start_next(&self->ranks);
    self->status = self->status != 0 ? self->status : status;
    return status == 0;
}

static int supervise(const cli_job *job, const cli_output *output, pid_t command,
                     const sigset_t *signals, const sigset_t *mask)
{
    supervisor self = {.ranks = {job, output, mask}, .deadline = WEFT_NEVER};

    setsid();
    prctl(PR_SET_NAME, "weft-supervisor");
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    prctl(PR_SET_PDEATHSIG, SIGORPHANED);
    if (output)
        close(output->receiver); /* or a send to a dead command could block */
    if (cli_ranks_open(&self.ranks)) {
        while ((is_starting(&self) || self.ranks.running > 0) && getppid() == command &&
               take_step(&self, signals))
            continue;
    } else {
        cli_output_say(output, -1, "%s", weft_last_error());
        self.status = EXIT_FAILURE;
    }
    kill_descendants();
    if (self.failures > MAX_REPORTS)
        cli_output_say(output, -1, "%d ranks failed in all", self.failures);
    cli_ranks_close(&self.ranks);
    return self.status;
}

static bool ends_job(int number)
{
    return number == SIGINT || number == SIGTERM || number == SIGHUP || number == SIGQUIT;
}

/* `interrupted` is set if a signal asks the job to end. */
static int forward_signals(pid_t supervisor_pid, const cli_output *output, const sigset_t *signals,
                           bool *interrupted)
{
    siginfo_t info;
    int wait_status = 0;

    while (waitpid(supervisor_pid, &wait_status, WNOHANG) == 0) {
        const int number = next_signal(signals, WEFT_NEVER, &info);
        *interrupted |= ends_job(number);
        if (number != SIGCHLD)
            kill(supervisor_pid, number);
        if (number == SIGTSTP)
            raise(SIGSTOP);
    }
    if (WIFSIGNALED(wait_status)) {
        cli_output_say(output, -1, "the process that kept the ranks was killed by signal %d",
                       WTERMSIG(wait_status));
        kill_descendants();
    }
    return exit_status(wait_status);
}

/* Waits for the reader to take the last lines, and returns 0 or an exit status. If a signal cuts
 * that short, the blocked threads and their memory stay until the process ends. */
static int finish_output(cli_output *output, const sigset_t *signals, bool interrupted)
{
    const uint64_t deadline = interrupted ? weft_after(weft_now(), WRITE_MS) : WEFT_NEVER;
    siginfo_t info;

    cli_output_finish(output);
    while (!output->is_done) {
        const int number = next_signal(signals, deadline, &info);
        if (number == 0)
            return EXIT_FAILURE;
        if (ends_job(number))
            return SIGNAL_BASE + number;
        if (number == SIGTSTP)
            raise(SIGSTOP);
    }
    const bool has_failed = output->has_failed;
    cli_output_close(output);
    return has_failed ? EXIT_FAILURE : 0;
}

static int run(const cli_job *job, const sigset_t *signals, const sigset_t *mask)
{
    const pid_t command = getpid();
    cli_output *output = NULL;
    bool interrupted = false;

    if (cli_limits_check_processes(job->ranks) != WEFT_OK ||
        (job->tags_output && !(output = cli_output_open(job->ranks)))) {
        cli_say("%s", weft_last_error());
        return EXIT_CANNOT_RUN;
    }
    fflush(NULL);
    const pid_t supervisor_pid = fork();
    if (supervisor_pid == 0)
        _exit(supervise(job, output, command, signals, mask));
    if (supervisor_pid < 0)
        cli_output_say(output, -1, "cannot start a process: %s",
                       errno == EAGAIN ? cli_limits_explain_fork().chars : strerror(errno));
    const int status = supervisor_pid < 0
                           ? EXIT_CANNOT_RUN
                           : forward_signals(supervisor_pid, output, signals, &interrupted);
    const int output_status = output ? finish_output(output, signals, interrupted) : 0;
    return status != 0 ? status : output_status;
}

int cli_job_run(const cli_job *job)
{
    static const int handled[] = {SIGCHLD, SIGINT,  SIGTERM, SIGQUIT,     SIGTSTP,
                                  SIGCONT, SIGUSR1, SIGUSR2, SIGORPHANED, SIGPIPE};
    struct sigaction hangup;
    sigset_t signals, mask;

    sigemptyset(&signals);
    for (size_t i = 0; i < WEFT_COUNT_OF(handled); i++)
        sigaddset(&signals, handled[i]);
    if (sigaction(SIGHUP, NULL, &hangup) == 0 && hangup.sa_handler != SIG_IGN) /* not under nohup */
        sigaddset(&signals, SIGHUP);
    signal(SIGCHLD, SIG_DFL);
    sigprocmask(SIG_BLOCK, &signals, &mask);
    prctl(PR_SET_CHILD_SUBREAPER, 1);

    const int status = run(job, &signals, &mask);
    sigprocmask(SIG_SETMASK, &mask, NULL);
    return status;
}

int cli_job_run_self(int ranks, int argc, char **argv)
{
    char **command = (char **)weft_calloc(((size_t)argc + 2) * sizeof *command, "a command");

    if (!command) {
        cli_say("%s", weft_last_error());
        return EXIT_FAILURE;
    }
    command[0] = "/proc/self/exe";
    memcpy((void *)(command + 1), (void *)argv, (size_t)argc * sizeof *argv);
    const int status = cli_job_run(&(cli_job){.ranks = ranks, .command = command});
    free((void *)command);
    return status;
}
