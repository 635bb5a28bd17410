#include "run/lines.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/numbers.h"

#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { MAX_HELD_BYTES = 64 << 20, NOBODY = -1 };

bool cli_lines_open(cli_lines *self, int fd, int ranks)
{
    *self = (cli_lines){.fd = fd, .ranks = ranks, .open_rank = NOBODY};
    self->by_rank = weft_calloc((size_t)ranks * sizeof *self->by_rank, "the ranks' lines");
    return self->by_rank != NULL;
}

void cli_lines_close(cli_lines *self)
{
    for (int rank = 0; rank < self->ranks; rank++)
        cli_lines_end(self, rank);
    free(self->by_rank);
}

static void flush(cli_lines *self)
{
    for (size_t done = 0; done < self->buffered && self->error == 0;) {
        const ssize_t written = write(self->fd, self->buffer + done, self->buffered - done);
        if (written >= 0)
            done += (size_t)written;
        else if (errno == EAGAIN) /* another user of the file has set O_NONBLOCK */
            poll(&(struct pollfd){.fd = self->fd, .events = POLLOUT}, 1, -1);
        else if (errno != EINTR)
            self->error = errno;
    }
    self->buffered = 0;
}

static void put(cli_lines *self, const char *bytes, size_t count)
{
    for (size_t done = 0, part; done < count; done += part) {
        if (self->buffered == sizeof self->buffer)
            flush(self);
        part = weft_min(count - done, sizeof self->buffer - self->buffered);
        memcpy(self->buffer + self->buffered, bytes + done, part);
        self->buffered += part;
    }
}

static void end_open_line(cli_lines *self)
{
    if (self->open_rank != NOBODY)
        put(self, "\n", 1);
    self->open_rank = NOBODY;
}

/* Puts a line or a part of one, which is not empty. */
static void put_part(cli_lines *self, int rank, const char *bytes, size_t count)
{
    cli_line *line = &self->by_rank[rank];
    const bool is_open = self->open_rank == rank;
    const bool only_ends = line->is_begun && bytes[0] == '\n';

    line->is_begun = bytes[count - 1] != '\n';
    if (only_ends && !is_open)
        return; /* the line that interrupted this one has ended it */
    if (!is_open)
        end_open_line(self);
    if (!is_open || (self->after_return && !only_ends)) {
        char tag[16];
        put(self, tag, (size_t)snprintf(tag, sizeof tag, "[%d] ", rank));
    }
    put(self, bytes, count);
    self->open_rank = line->is_begun ? rank : NOBODY;
    self->after_return = bytes[count - 1] == '\r';
}

static void put_held(cli_lines *self, int rank)
{
    cli_line *line = &self->by_rank[rank];

    if (line->held_bytes > 0)
        put_part(self, rank, line->held, line->held_bytes);
    self->held_bytes -= line->held_bytes;
    free(line->held);
    *line = (cli_line){.is_begun = line->is_begun};
}

/* Fails if there is no room. */
static bool hold(cli_lines *self, cli_line *line, const char *bytes, size_t count)
{
    const size_t total = line->held_bytes + count;

    if (self->held_bytes + count > MAX_HELD_BYTES)
        return false;
    if (total > line->capacity) {
        char *grown = realloc(line->held, 2 * total);
        if (!grown)
            return false;
        line->held = grown;
        line->capacity = 2 * total;
    }
    if (line->held_bytes == 0)
        line->held_since = weft_monotonic();
    memcpy(line->held + line->held_bytes, bytes, count);
    line->held_bytes = total;
    self->held_bytes += count;
    return true;
}

void cli_lines_add(cli_lines *self, int rank, const char *bytes, size_t count)
{
    cli_line *line = &self->by_rank[rank];

    for (size_t start = 0, end = 0; start < count; start = end) {
        bool is_complete = false;
        for (; end < count && !is_complete; end++)
            is_complete = bytes[end] == '\n' || bytes[end] == '\r';
        /* Holding could not keep a line whole whose start is written. */
        const bool continues = self->open_rank == rank && !self->after_return;
        if (is_complete || continues || !hold(self, line, bytes + start, end - start)) {
            put_held(self, rank);
            put_part(self, rank, bytes + start, end - start);
        }
    }
    flush(self);
}

void cli_lines_release(cli_lines *self, int rank)
{
    put_held(self, rank);
    flush(self);
}

void cli_lines_end(cli_lines *self, int rank)
{
    put_held(self, rank);
    if (self->open_rank == rank)
        end_open_line(self);
    flush(self);
}

void cli_lines_say(cli_lines *self, const char *line)
{
    end_open_line(self);
    put(self, line, strlen(line));
    flush(self);
}
