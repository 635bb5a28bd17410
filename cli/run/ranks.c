/* Starting the ranks, with their variables and cores. */
#include "options.h"
#include "run/cores.h"
#include "run/job.h"

#include "bootstrap/store/job_secret.h"

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

/* As in a shell. */
enum { EXIT_CANNOT_RUN = 126, EXIT_NOT_FOUND = 127 };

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

static void prepare_rank(const cli_job *job, const cli_cores *cores, int rank, const sigset_t *mask)
{
    cpu_set_t share;
    const int threads = cli_cores_share(cores, rank, job->ranks, &share);

    setpgid(0, 0);
    if (!job->unbound)
        sched_setaffinity(0, sizeof share, &share);
    set_number("OMP_NUM_THREADS", threads, false);
    set_number("WEFT_RANK", rank, true);
    set_number("RANK", rank, true);
    set_number("LOCAL_RANK", rank, true);

    const int nothing = rank > 0 ? open("/dev/null", O_RDONLY | O_CLOEXEC) : -1;
    if (nothing >= 0)
        dup2(nothing, STDIN_FILENO);
    signal(SIGINT, SIG_DFL);
    sigprocmask(SIG_SETMASK, mask, NULL);
}

/* Returns 0 or an errno. A failed exec sends its errno through a pipe, which success closes. */
static int start_rank(const cli_job *job, const cli_cores *cores, int rank, const sigset_t *mask,
                      pid_t *pid)
{
    const pid_t supervisor = getpid();
    int report[2], code = 0;

    if (pipe2(report, O_CLOEXEC) != 0)
        return errno;
    const pid_t child = fork();
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        prepare_rank(job, cores, rank, mask);
        if (getppid() == supervisor)
            execvp(job->command[0], job->command);
        code = errno;
        _exit(write(report[1], &code, sizeof code) < 0 ? EXIT_FAILURE : EXIT_CANNOT_RUN);
    }
    if (child < 0)
        code = errno;
    else
        *pid = child;
    close(report[1]);
    if (read(report[0], &code, sizeof code) < 0)
        code = errno;
    close(report[0]);
    return code;
}

int cli_start_ranks(const cli_job *job, const sigset_t *mask, pid_t *pids)
{
    cli_cores cores;

    if (!set_job_variables(job->ranks)) {
        cli_say("%s", weft_last_error());
        return EXIT_FAILURE;
    }
    cli_cores_find(&cores);
    for (int rank = 0; rank < job->ranks; rank++) {
        const int code = start_rank(job, &cores, rank, mask, &pids[rank]);
        if (code != 0) {
            cli_say("cannot run \"%s\" as rank %d: %s", job->command[0], rank, strerror(code));
            return code == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN;
        }
    }
    return 0;
}
