/* `weft run`: parses the options and starts the job. */
#include "commands.h"
#include "options.h"
#include "run/job.h"

#include <weft/group.h>

#include <getopt.h>
#include <stdio.h>

static const char usage[] =
    "usage: weft run -n N [OPTIONS] COMMAND [ARGUMENTS]\n"
    "\n"
    "Starts N ranks of COMMAND, a C program or a PyTorch script alike, each on its share of the\n"
    "cores. When one fails it stops the rest, and returns that rank's status.\n"
    "\n"
    "  -n, --ranks N   how many ranks\n"
    "  --no-bind       let every rank run on any core\n"
    "  --keep-going    when a rank fails, let the others run on\n"
    "  --tag-output    put \"[rank] \" before each line that a rank prints\n";

int cli_run(int argc, char **argv)
{
    static const struct option options[] = {
        {"ranks", required_argument, NULL, 'n'}, {"no-bind", no_argument, NULL, 'b'},
        {"keep-going", no_argument, NULL, 'k'},  {"tag-output", no_argument, NULL, 't'},
        {"help", no_argument, NULL, 'h'},        {0}};
    cli_job job = {0};
    int64_t ranks = 0;

    for (int option; (option = getopt_long(argc, argv, "+:n:h", options, NULL)) != -1;) {
        switch (option) {
        case 'n':
            if (!cli_number("-n", optarg, 1, WEFT_MAX_LOCAL_RANKS, &ranks))
                return EXIT_USAGE;
            break;
        case 'b':
            job.unbound = true;
            break;
        case 'k':
            job.keep_going = true;
            break;
        case 't':
            job.tags_output = true;
            break;
        case 'h':
            return fputs(usage, stdout) < 0;
        default:
            return cli_bad_option(option, argv);
        }
    }
    if (ranks == 0 || optind == argc) {
        cli_say("run needs %s, as in `weft run -n 2 python train.py`",
                ranks == 0 ? "-n" : "a command");
        return EXIT_USAGE;
    }
    job.ranks = (int)ranks;
    job.command = argv + optind;
    return cli_job_run(&job);
}
