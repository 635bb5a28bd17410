/* Merging the ranks' bytes into one file, as lines that start with "[rank] ". A line ends in "\n",
 * "\r" or "\r\n". One thread uses this state, and its writes block. */
#ifndef WEFT_CLI_RUN_LINES_H
#define WEFT_CLI_RUN_LINES_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* A rank's current line. */
typedef struct cli_line {
    char *held; /* its bytes that are not written yet */
    size_t held_bytes, capacity;
    uint64_t held_since;
    bool is_begun; /* a part of it is written */
} cli_line;

typedef struct cli_lines {
    int fd, ranks;
    int error; /* the errno of a failed write, after which all is discarded */
    cli_line *by_rank;
    size_t held_bytes; /* of all ranks */
    int open_rank;     /* whose line the file ends in; -1 after a newline */
    bool after_return; /* the file ends in "\r" */
    size_t buffered;
    char buffer[64 << 10];
} cli_lines;

bool cli_lines_open(cli_lines *self, int fd, int ranks);
void cli_lines_close(cli_lines *self);

/* Writes the complete lines, and holds the rest. */
void cli_lines_add(cli_lines *self, int rank, const char *bytes, size_t count);

/* Writes what is held. The rest of that line follows it directly, unless another line comes first:
 * then the rest is a line of its own. */
void cli_lines_release(cli_lines *self, int rank);

/* Writes what is held, and ends the line. */
void cli_lines_end(cli_lines *self, int rank);

/* Writes `line`, which ends in a newline, without a tag. */
void cli_lines_say(cli_lines *self, const char *line);

#endif
