#include "options.h"

#include <errno.h>
#include <getopt.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void cli_say(const char *format, ...)
{
    char line[2 * WEFT_MESSAGE_BYTES];
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    fprintf(stderr, "weft: %s\n", line);
}

bool cli_number(const char *flag, const char *text, int64_t least, int64_t most, int64_t *value)
{
    static const char units[] = "KkMmGg";
    char *end;

    errno = 0;
    const int64_t number = strtoll(text, &end, 10);
    const char *unit = *end ? strchr(units, *end) : NULL;
    const int64_t factor = unit ? INT64_C(1) << 10 * (1 + (unit - units) / 2) : 1;
    if (errno == 0 && end != text && end[unit != NULL] == '\0' &&
        !__builtin_mul_overflow(number, factor, value) && *value >= least && *value <= most)
        return true;
    cli_say("%s is \"%s\", but must be a whole number from %" PRId64 " to %" PRId64, flag, text,
            least, most);
    return false;
}

int cli_bad_option(int result, char **argv)
{
    if (result == ':')
        cli_say("%s needs a value", argv[optind - 1]);
    else if (optopt != 0)
        cli_say("%s has no option -%c; see `weft %s --help`", argv[0], optopt, argv[0]);
    else
        cli_say("%s has no option %s; see `weft %s --help`", argv[0], argv[optind - 1], argv[0]);
    return EXIT_USAGE;
}
