#include "run/output.h"

#include "options.h"
#include "run/limits.h"

#include "base/process.h"
#include "net/unix_socket.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <termios.h>
#include <unistd.h>

/* Ranks that get a pseudo-terminal. All users of a host share a few thousand. */
enum { MAX_TERMINALS = 128 };

/* With a descriptor it is the source of `report.rank` for `file`, and otherwise a report. */
typedef struct message {
    int file;
    cli_report report;
} message;

/* Otherwise a pipe would get the number of a closed standard stream. */
static void fill_standard_streams(void)
{
    int fd;

    while ((fd = open("/dev/null", O_RDWR)) >= 0 && fd <= STDERR_FILENO)
        continue;
    if (fd >= 0)
        close(fd);
}

static bool is_same_file(int left_fd, int right_fd)
{
    struct stat left, right;
    return fstat(left_fd, &left) == 0 && fstat(right_fd, &right) == 0 &&
           left.st_dev == right.st_dev && left.st_ino == right.st_ino;
}

static bool receive(cli_output *self)
{
    message next;
    int source;

    /* The receive holds the process lock, so it must not be what waits. */
    while (poll(&(struct pollfd){.fd = self->receiver, .events = POLLIN}, 1, -1) < 0)
        continue;
    if (weft_unix_receive(self->receiver, &next, sizeof next, &source) != WEFT_IO_DONE)
        return false;
    if (source >= 0)
        cli_relay_add(self->relays[next.file], next.report.rank, source);
    for (int file = 0; source < 0 && file < self->files; file++)
        cli_relay_report(self->relays[file], &next.report);
    return true;
}

static void stop_relays(cli_output *self, int count)
{
    int error = 0;

    for (int file = 0; file < count; file++)
        cli_relay_finish(self->relays[file]);
    for (int file = 0; file < count; file++) {
        const int code = cli_relay_join(self->relays[file]);
        error = code != 0 && code != EPIPE ? code : error;
    }
    for (int file = 0; file < count; file++)
        cli_relay_free(self->relays[file]);
    self->has_failed = error != 0;
    if (error != 0)
        cli_say("cannot write the ranks' output: %s", strerror(error));
}

static void *output_main(void *context)
{
    cli_output *self = context;

    while (receive(self))
        continue;
    stop_relays(self, self->files);
    self->is_done = true;
    kill(getpid(), SIGCHLD);
    return NULL;
}

static weft_status start_threads(cli_output *self)
{
    int started = 0;

    for (; started < self->files; started++) {
        self->relays[started] = cli_relay_start(STDOUT_FILENO + started, self->ranks,
                                                started == self->files - 1, self->relays[0]);
        if (!self->relays[started])
            break;
    }
    const weft_status status =
        started < self->files ? WEFT_ERR_RESOURCE
                              : weft_thread_start(&self->thread, "weft-output", output_main, self);
    if (status != WEFT_OK)
        stop_relays(self, started);
    return status;
}

cli_output *cli_output_open(int ranks)
{
    struct rlimit open_files;
    int sockets[2];

    fill_standard_streams();
    const int files = is_same_file(STDOUT_FILENO, STDERR_FILENO) ? 1 : 2;
    if (cli_limits_reserve_files(ranks, files, &open_files) != WEFT_OK)
        return NULL;
    cli_output *self = weft_calloc(sizeof *self, "the ranks' output");
    if (!self)
        return NULL;
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, sockets) != 0) {
        weft_describe_errno("cannot make a socket for the ranks' output");
        free(self);
        return NULL;
    }
    *self = (cli_output){ranks, files, open_files, sockets[0], sockets[1]};
    if (start_threads(self) == WEFT_OK)
        return self;
    cli_output_close(self);
    return NULL;
}

/* A program that writes to a terminal flushes each line, and shows colours and progress bars. */
static bool open_terminal(int like, int rank, int ends[2])
{
    const int flags = O_RDWR | O_NOCTTY | O_CLOEXEC, tag_width = snprintf(NULL, 0, "[%d] ", rank);
    struct termios modes;
    struct winsize size;

    if (rank >= MAX_TERMINALS || tcgetattr(like, &modes) != 0)
        return false;
    ends[0] = posix_openpt(flags);
    if (ends[0] < 0)
        return false;
    ends[1] = unlockpt(ends[0]) == 0 ? ioctl(ends[0], TIOCGPTPEER, flags) : -1;
    if (ends[1] < 0) {
        close(ends[0]);
        return false;
    }
    modes.c_oflag &= ~(tcflag_t)OPOST; /* the real terminal does that */
    tcsetattr(ends[1], TCSANOW, &modes);
    if (ioctl(like, TIOCGWINSZ, &size) == 0 && size.ws_col > tag_width) {
        size.ws_col = (unsigned short)(size.ws_col - tag_width);
        ioctl(ends[1], TIOCSWINSZ, &size);
    }
    return true;
}

/* Returns the rank's end, or -1. */
static int connect_file(const cli_output *self, int rank, int file)
{
    int ends[2];

    if (!open_terminal(STDOUT_FILENO + file, rank, ends) && pipe2(ends, O_CLOEXEC) != 0)
        return -1;
    fcntl(ends[0], F_SETFL, O_NONBLOCK);
    weft_unix_send(self->sender, &(message){file, {.rank = rank}}, offsetof(message, report.line),
                   ends[0]);
    close(ends[0]);
    return ends[1];
}

int cli_output_connect(const cli_output *self, int rank, int fds[2])
{
    fds[0] = connect_file(self, rank, 0);
    if (fds[0] < 0)
        return errno;
    /* One pipe for both keeps the order of a rank's lines. */
    fds[1] = self->files == 1 ? fcntl(fds[0], F_DUPFD_CLOEXEC, 0) : connect_file(self, rank, 1);
    if (fds[1] >= 0)
        return 0;
    const int code = errno;
    close(fds[0]);
    return code;
}

void cli_output_say(const cli_output *self, int rank, const char *format, ...)
{
    message next = {.report.rank = rank};
    char text[sizeof next.report.line - sizeof "weft: "];
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    if (!self) {
        cli_say("%s", text);
        return;
    }
    snprintf(next.report.line, sizeof next.report.line, "weft: %s\n", text);
    weft_unix_send(self->sender, &next, sizeof next, -1);
}

void cli_output_finish(cli_output *self)
{
    shutdown(self->sender, SHUT_WR);
}

void cli_output_close(cli_output *self)
{
    if (self->is_done)
        pthread_join(self->thread, NULL);
    close(self->sender);
    close(self->receiver);
    free(self);
}
