/* Two processes watch a job: the command, and its child the supervisor, which forks the ranks. Both
 * are subreapers, and each kills all descendants if the other dies, so no process is left. The
 * supervisor has its own session, so Ctrl-C reaches the ranks only once, by being forwarded. */
#include "run/job.h"

#include "options.h"

#include "base/numbers.h"
#include "base/wait.h"

#include <weft/group.h>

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
    SIGNAL_BASE = 128,
    SIGORPHANED = SIGALRM,
};

typedef struct supervisor {
    const cli_job *job;
    pid_t pids[WEFT_MAX_RANKS]; /* 0: ended */
    int running, status;
    bool stopping;     /* the ranks have been told to end */
    bool suspended;    /* by Ctrl-Z, which does not stop the supervisor */
    uint64_t deadline; /* when to send the next signal */
} supervisor;

static pid_t parent_of(const char *pid)
{
    char path[300], line[256];

    snprintf(path, sizeof path, "/proc/%s/stat", pid);
    FILE *file = fopen(path, "re");
    if (!file)
        return 0;
    line[fread(line, 1, sizeof line - 1, file)] = '\0';
    fclose(file);
    /* "pid (name) state parent ...", where the name may hold anything. */
    const char *name_end = strrchr(line, ')');
    return name_end && strlen(name_end) > 4 ? (pid_t)strtol(name_end + 4, NULL, 10) : 0;
}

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
        if (pid > 0 && parent_of(entry->d_name) == getpid())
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

static void signal_ranks(const supervisor *self, int number)
{
    for (int rank = 0; rank < self->job->ranks; rank++)
        if (self->pids[rank] > 0 && kill(-self->pids[rank], number) != 0)
            kill(self->pids[rank], number);
}

/* Sends `number` the first time, and SIGKILL the second time. */
static void stop_ranks(supervisor *self, int number)
{
    signal_ranks(self, self->stopping ? SIGKILL : number);
    signal_ranks(self, SIGCONT);
    self->deadline = self->stopping ? WEFT_NEVER : weft_after(weft_now(), STOP_MS);
    self->stopping = true;
    self->suspended = false;
}

static void record_failure(supervisor *self, int rank, int wait_status)
{
    if (WIFSIGNALED(wait_status))
        cli_say("rank %d was killed by signal %d (%s)", rank, WTERMSIG(wait_status),
                strsignal(WTERMSIG(wait_status)));
    else
        cli_say("rank %d exited with status %d", rank, WEXITSTATUS(wait_status));
    if (self->status != 0)
        return;
    self->status = exit_status(wait_status);
    if (!self->job->keep_going)
        self->deadline = weft_after(weft_now(), REPORT_MS);
}

/* `first` is the child that the signal was about, which ended before any other now waiting. */
static void reap(supervisor *self, pid_t first)
{
    int wait_status;

    for (pid_t pid; (pid = waitpid(first, &wait_status, WNOHANG)) > 0 || first > 0; first = -1) {
        for (int rank = 0; pid > 0 && rank < self->job->ranks; rank++) {
            if (self->pids[rank] != pid)
                continue;
            self->pids[rank] = 0;
            self->running--;
            if (wait_status != 0 && !self->stopping)
                record_failure(self, rank, wait_status);
        }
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
        signal_ranks(self, self->suspended ? SIGSTOP : SIGCONT);
        break;
    case SIGUSR1:
    case SIGUSR2:
        signal_ranks(self, number);
        break;
    case 0:
        cli_say("%s the %d remaining rank%s", self->stopping ? "killing" : "stopping",
                self->running, self->running == 1 ? "" : "s");
        stop_ranks(self, SIGTERM);
        break;
    default:
        self->status = self->status != 0 ? self->status : SIGNAL_BASE + number;
        stop_ranks(self, number);
    }
}

static int supervise(const cli_job *job, pid_t command, const sigset_t *signals,
                     const sigset_t *mask)
{
    supervisor self = {.job = job, .running = job->ranks, .deadline = WEFT_NEVER};
    siginfo_t info = {0};

    setsid();
    prctl(PR_SET_NAME, "weft-supervisor");
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    prctl(PR_SET_PDEATHSIG, SIGORPHANED);
    self.status = cli_start_ranks(job, mask, self.pids);
    for (const bool started = self.status == 0;
         started && self.running > 0 && getppid() == command;) {
        /* Without a deadline the supervisor does not read the clock, which then stands still. */
        const int number = next_signal(signals, self.suspended ? WEFT_NEVER : self.deadline, &info);
        if (number != SIGORPHANED)
            handle(&self, number, &info);
    }
    kill_descendants();
    return self.status;
}

static int forward_signals(pid_t supervisor_pid, const sigset_t *signals)
{
    siginfo_t info;
    int wait_status = 0;

    while (waitpid(supervisor_pid, &wait_status, WNOHANG) == 0) {
        const int number = next_signal(signals, WEFT_NEVER, &info);
        if (number != SIGCHLD)
            kill(supervisor_pid, number);
        if (number == SIGTSTP)
            raise(SIGSTOP);
    }
    if (WIFSIGNALED(wait_status)) {
        cli_say("the process that kept the ranks was killed by signal %d", WTERMSIG(wait_status));
        kill_descendants();
    }
    return exit_status(wait_status);
}

int cli_job_run(const cli_job *job)
{
    static const int handled[] = {SIGCHLD, SIGINT,  SIGTERM, SIGQUIT,     SIGTSTP,
                                  SIGCONT, SIGUSR1, SIGUSR2, SIGORPHANED, SIGPIPE};
    const pid_t command = getpid();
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

    fflush(NULL);
    const pid_t supervisor_pid = fork();
    if (supervisor_pid == 0)
        _exit(supervise(job, command, &signals, &mask));
    if (supervisor_pid < 0)
        cli_say("cannot start a process: %s", strerror(errno));
    const int status =
        supervisor_pid < 0 ? EXIT_FAILURE : forward_signals(supervisor_pid, &signals);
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
