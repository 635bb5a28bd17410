/* Parsing options and printing errors, for all commands. */
#ifndef WEFT_CLI_OPTIONS_H
#define WEFT_CLI_OPTIONS_H

#include "base/error.h"

enum { EXIT_USAGE = 2 };

/* Prints "weft: ..." as one line of the standard error. */
WEFT_PRINTF(1) void cli_say(const char *format, ...);

/* Reads a whole number, which may end in K, M or G for powers of 1024, or says why it cannot. */
bool cli_number(const char *flag, const char *text, int64_t least, int64_t most, int64_t *value);

/* Prints the error behind getopt_long's `result`. Returns EXIT_USAGE. */
int cli_bad_option(int result, char **argv);

#endif
