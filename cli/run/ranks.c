#include "run/ranks.h"

#include "run/limits.h"

#include "base/numbers.h"
#include "bootstrap/store/job_secret.h"

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

static void set_number(const char *name, int value, bool overwrite)
{
    char text[16];
    snprintf(text, sizeof text, "%d", value);
    setenv(name, text, overwrite);
}

/* Sets MASTER_PORT for PyTorch's store. Without loopback it stays unset; C programs need none. */
static void set_free_port(void)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t length = sizeof address;
    const int fd = socket(AF_INET, SOCK_STREAM, 0);

    if (fd < 0)
        return;
    if (bind(fd, (struct sockaddr *)&address, length) == 0 &&
        getsockname(fd, (struct sockaddr *)&address, &length) == 0)
        set_number("MASTER_PORT", ntohs(address.sin_port), false);
    close(fd);
}

static bool set_job_variables(int ranks)
{
    if (weft_job_secret_export() != WEFT_OK)
        return false;
    unsetenv("WEFT_STORE");
    set_number("WEFT_SIZE", ranks, true);
    set_number("WORLD_SIZE", ranks, true);
    set_number("LOCAL_WORLD_SIZE", ranks, true);
    setenv("MASTER_ADDR", "127.0.0.1", true);
    unsetenv("TORCHELASTIC_USE_AGENT_STORE");
    set_free_port();
    return true;
}

bool cli_ranks_open(cli_ranks *self)
{
    const size_t ranks = (size_t)self->job->ranks;

    if (!set_job_variables(self->job->ranks))
        return false;
    /* Python would keep its lines until 8 KiB are full, and lose them if it is killed. */
    if (self->output)
        setenv("PYTHONUNBUFFERED", "1", false);
    cli_cores_find(&self->cores);
    self->buckets = 2 * ranks;
    self->pids = weft_calloc(ranks * sizeof *self->pids, "the ranks");
    self->by_pid = weft_calloc(self->buckets * sizeof *self->by_pid, "the ranks");
    return self->pids && self->by_pid;
}

void cli_ranks_close(cli_ranks *self)
{
    free(self->pids);
    free(self->by_pid);
}

/* The entry of the running rank with that PID, or else an empty one. */
static int *entry_of(const cli_ranks *self, pid_t pid)
{
    size_t index = weft_hash(0, (uint64_t)pid) % self->buckets;

    while (self->by_pid[index] != 0 && self->pids[self->by_pid[index] - 1] != pid)
        index = (index + 1) % self->buckets;
    return &self->by_pid[index];
}

static void prepare_rank(const cli_ranks *self, int rank, const int outputs[2])
{
    cpu_set_t share;
    const int threads = cli_cores_share(&self->cores, rank, self->job->ranks, &share);

    setpgid(0, 0);
    if (!self->job->unbound)
        sched_setaffinity(0, sizeof share, &share);
    set_number("OMP_NUM_THREADS", threads, false);
    set_number("WEFT_RANK", rank, true);
    set_number("RANK", rank, true);
    set_number("LOCAL_RANK", rank, true);

    const int nothing = rank > 0 ? open("/dev/null", O_RDONLY | O_CLOEXEC) : -1;
    if (nothing >= 0)
        dup2(nothing, STDIN_FILENO);
    if (outputs) {
        dup2(outputs[0], STDOUT_FILENO);
        dup2(outputs[1], STDERR_FILENO);
        setrlimit(RLIMIT_NOFILE, &self->output->open_files);
    }
    signal(SIGINT, SIG_DFL);
    sigprocmask(SIG_SETMASK, self->mask, NULL);
}

/* Returns 0 or an errno. A failed exec sends its errno through a pipe, which success closes. */
static int fork_rank(cli_ranks *self, int rank, const int outputs[2])
{
    const pid_t supervisor = getpid();
    int report[2], code = 0;

    if (pipe2(report, O_CLOEXEC) != 0)
        return errno;
    const pid_t child = fork();
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        prepare_rank(self, rank, outputs);
        if (getppid() == supervisor)
            execvp(self->job->command[0], self->job->command);
        code = errno;
        _exit(write(report[1], &code, sizeof code) < 0 ? EXIT_FAILURE : EXIT_CANNOT_RUN);
    }
    if (child < 0) {
        code = errno;
    } else {
        *entry_of(self, child) = 1 + rank;
        self->pids[rank] = child;
        self->running++;
    }
    close(report[1]);
    if (read(report[0], &code, sizeof code) < 0)
        code = errno;
    close(report[0]);
    return code;
}

static int start_rank(cli_ranks *self, int rank)
{
    int outputs[2];

    if (!self->output)
        return fork_rank(self, rank, NULL);
    int code = cli_output_connect(self->output, rank, outputs);
    if (code != 0)
        return code;
    code = fork_rank(self, rank, outputs);
    close(outputs[0]);
    close(outputs[1]);
    return code;
}

int cli_ranks_start_next(cli_ranks *self)
{
    const int rank = self->started++, code = start_rank(self, rank);

    if (code == 0)
        return 0;
    cli_output_say(self->output, -1, "cannot run \"%s\" as rank %d: %s", self->job->command[0],
                   rank, code == EAGAIN ? cli_limits_explain_fork().chars : strerror(code));
    return code == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN;
}

int cli_ranks_remove(cli_ranks *self, pid_t pid)
{
    const int rank = *entry_of(self, pid) - 1;

    if (rank >= 0) {
        self->pids[rank] = 0;
        self->running--;
    }
    return rank;
}

void cli_ranks_signal(const cli_ranks *self, int number)
{
    for (int rank = 0; rank < self->started; rank++)
        if (self->pids[rank] > 0 && kill(-self->pids[rank], number) != 0)
            kill(self->pids[rank], number);
}
