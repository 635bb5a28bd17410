/* `weft status`: its options and its steps. */
#include "commands.h"

#include "base/clock.h"
#include "options.h"
#include "status/job.h"

#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>

static const char usage[] =
    "usage: weft status [--json] PID\n"
    "\n"
    "Shows each group of a running job: the call that is waited in, for how long, and the ranks\n"
    "that have not reached it. PID is that of a rank, or of its launcher, on this host.\n"
    "\n"
    "  --json    print one JSON object instead of text\n";

static weft_status show(pid_t pid, bool as_json)
{
    static cli_survey survey;
    static weft_list jobs;

    survey.start = weft_monotonic();
    WEFT_TRY(cli_survey_this_host(&survey, pid));
    WEFT_TRY(cli_survey_other_hosts(&survey));
    jobs = cli_jobs_assemble(&survey);
    WEFT_FOR_EACH (cli_job_view, job, &jobs) {
        cli_job_find_calls(job);
        cli_job_find_cycle(job);
    }
    (as_json ? cli_jobs_print_json : cli_jobs_print_text)(&jobs);
    return fflush(stdout) == 0 ? WEFT_OK : weft_fail_errno("cannot write");
}

int cli_status(int argc, char **argv)
{
    static const struct option options[] = {
        {"json", no_argument, NULL, 'j'}, {"help", no_argument, NULL, 'h'}, {0}};
    bool as_json = false;
    char *end;

    for (int option; (option = getopt_long(argc, argv, ":h", options, NULL)) != -1;) {
        if (option == 'h')
            return fputs(usage, stdout) < 0;
        if (option != 'j')
            return cli_bad_option(option, argv);
        as_json = true;
    }
    if (optind != argc - 1) {
        cli_say("status needs one PID, as in `weft status 4242`, but has %d", argc - optind);
        return EXIT_USAGE;
    }
    const long pid = strtol(argv[optind], &end, 10);
    if (pid < 1 || pid > INT32_MAX || end[strspn(end, " \r\n")] != '\0') {
        cli_say("PID is \"%s\", but must be the number of a process", argv[optind]);
        return EXIT_USAGE;
    }
    if (show((pid_t)pid, as_json) == WEFT_OK)
        return EXIT_SUCCESS;
    cli_say("status: %s", weft_last_error());
    return EXIT_FAILURE;
}
