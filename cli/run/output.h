/* The output of a job with --tag-output. The supervisor makes each rank's pipes, and passes their
 * reading ends to the command, which relays them. So the process that forks holds none, and a fork
 * costs the same for every rank. Reports take the same way, to keep their place among the lines. */
#ifndef WEFT_CLI_RUN_OUTPUT_H
#define WEFT_CLI_RUN_OUTPUT_H

#include "run/relay.h"

#include <pthread.h>
#include <stdatomic.h>
#include <sys/resource.h>

typedef struct cli_output {
    int ranks;
    int files;                /* 1 if the standard output and error are the same file, else 2 */
    struct rlimit open_files; /* as it was, for the ranks */
    int sender, receiver;     /* a pair of sockets */

    /* The rest is the command's. */
    pthread_t thread;
    cli_relay *relays[2];
    atomic_bool is_done; /* SIGCHLD follows */
    bool has_failed;     /* a write, other than to a reader that has left */
} cli_output;

/* In the command, before it forks the supervisor. Returns NULL after recording the error. */
cli_output *cli_output_open(int ranks);

/* In the supervisor: gives the rank's standard output and error, and returns 0 or an errno. The
 * caller closes both. */
int cli_output_connect(const cli_output *self, int rank, int fds[2]);

/* As cli_say, but after the output of `rank`, unless that is -1. `self` may be NULL. */
WEFT_PRINTF(3) void cli_output_say(const cli_output *self, int rank, const char *format, ...);

/* In the command, once the supervisor has ended. `is_done` is set when all is written. */
void cli_output_finish(cli_output *self);

/* Once `is_done` is set. */
void cli_output_close(cli_output *self);

#endif
