#include "commands.h"
#include "options.h"

#include <stdio.h>
#include <string.h>

static const char usage[] =
    "usage: weft COMMAND [--help]\n"
    "\n"
    "  run       start a program's ranks on this host\n"
    "  status    show what a running job waits for\n"
    "  bench     time the collectives and attention, and check their results\n"
    "  doctor    show what weft finds here, and test it\n"
    "  --version\n";

int main(int argc, char **argv)
{
    const char *command = argc > 1 ? argv[1] : "";

    if (strcmp(command, "run") == 0)
        return cli_run(argc - 1, argv + 1);
    if (strcmp(command, "status") == 0)
        return cli_status(argc - 1, argv + 1);
    if (strcmp(command, "bench") == 0)
        return cli_bench(argc - 1, argv + 1);
    if (strcmp(command, "doctor") == 0)
        return cli_doctor(argc - 1, argv + 1);
    if (strcmp(command, "--version") == 0)
        return printf("weft %s\n", weft_version()) < 0;
    if (strcmp(command, "--help") == 0 || strcmp(command, "-h") == 0)
        return fputs(usage, stdout) < 0;
    if (*command)
        cli_say("there is no command \"%s\"", command);
    fputs(usage, stderr);
    return EXIT_USAGE;
}
