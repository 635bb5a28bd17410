/* A thread that copies the ranks' output to one file, as tagged lines. A slow reader of the file
 * holds up only this thread, and through it the ranks that write. */
#ifndef WEFT_CLI_RUN_RELAY_H
#define WEFT_CLI_RUN_RELAY_H

#include "base/error.h"

#include <stdbool.h>

/* A line of the launcher's own. It follows all that `rank` has written, unless that is -1. */
typedef struct cli_report {
    int rank;
    char line[2 * WEFT_MESSAGE_BYTES];
} cli_report;

typedef struct cli_relay cli_relay;

/* Only the relay of the standard error prints reports. It waits briefly for `ahead`, if there is
 * one, to write the rank's output too. Returns NULL after recording the error. */
cli_relay *cli_relay_start(int fd, int ranks, bool prints_reports, const cli_relay *ahead);

/* Takes over `source`, an adopted descriptor that does not block. */
void cli_relay_add(cli_relay *self, int rank, int source);

/* Every relay must get every report. It does not wait for the file's reader. */
void cli_relay_report(cli_relay *self, const cli_report *report);

/* Asks the relay to write what the sources hold now, and to end. */
void cli_relay_finish(cli_relay *self);

/* Waits for that end. Returns the errno of a failed write, or 0. */
int cli_relay_join(cli_relay *self);

void cli_relay_free(cli_relay *self);

#endif
