#include "status/survey.h"

#include "base/clock.h"
#include "base/process_stat.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

weft_status cli_survey_add(cli_survey *self, cli_source source)
{
    cli_source *added = weft_calloc(sizeof *added, "a process's reports");

    if (!added) {
        free(source.reports.data);
        return WEFT_ERR_RESOURCE;
    }
    *added = source;
    added->delay = weft_monotonic() - self->start;
    weft_list_append(&self->sources, &added->link);
    return WEFT_OK;
}

static DIR *open_descriptors(pid_t pid)
{
    return opendir(weft_format("/proc/%d/fd", (int)pid).chars);
}

/* -1 if the process has none, or is another user's. */
static int open_report_file(pid_t pid)
{
    static const char name[] = "/memfd:" WEFT_REPORT_FILE_NAME " (deleted)";
    DIR *descriptors = open_descriptors(pid);
    int fd = -1;

    if (!descriptors)
        return -1;
    const int folder = dirfd(descriptors);
    for (const struct dirent *each; folder >= 0 && fd < 0 && (each = readdir(descriptors));) {
        char target[sizeof name + 1] = "";
        if (readlinkat(folder, each->d_name, target, sizeof name) > 0 && strcmp(target, name) == 0)
            fd = openat(folder, each->d_name, O_RDONLY | O_CLOEXEC);
    }
    closedir(descriptors);
    return fd;
}

static bool descends_from(pid_t process, pid_t ancestor)
{
    while (process > 0 && process != ancestor)
        process = weft_process_stat_of(process).parent;
    return process == ancestor;
}

static weft_status read_process(cli_survey *self, pid_t process, pid_t chosen)
{
    const int fd = open_report_file(process);

    if (fd < 0)
        return WEFT_OK;
    const char state = weft_process_stat_of(process).state;
    cli_source source = {.pid = process,
                         .is_chosen = descends_from(process, chosen),
                         .is_stopped = state == 'T' || state == 't'};
    const weft_status status = weft_reports_read(&source.reports, fd);
    close(fd);
    WEFT_TRY(cli_survey_add(self, source));
    return status;
}

static weft_status explain_no_job(pid_t pid)
{
    DIR *descriptors = open_descriptors(pid);

    if (!descriptors && errno == ENOENT)
        return weft_fail(WEFT_ERR_INVALID, "there is no process %d on this host", (int)pid);
    if (!descriptors)
        return weft_fail_errno("only the user of process %d may ask about it", (int)pid);
    closedir(descriptors);
    return weft_fail(
        WEFT_ERR_INVALID,
        "process %d is in no group, nor is any process that it has started on this host. "
        "If it is a rank, it may still be waiting for the job's store: check that rank 0 runs, and "
        "under PyTorch that all ranks have called init_process_group",
        (int)pid);
}

weft_status cli_survey_this_host(cli_survey *self, pid_t pid)
{
    DIR *processes = opendir("/proc");
    weft_status status = WEFT_OK;

    if (!processes)
        return weft_fail_errno("cannot read /proc");
    for (const struct dirent *each; status == WEFT_OK && (each = readdir(processes));) {
        const pid_t process = (pid_t)strtol(each->d_name, NULL, 10);
        if (process > 0)
            status = read_process(self, process, pid);
    }
    closedir(processes);
    WEFT_TRY(status);
    WEFT_FOR_EACH (cli_source, each, &self->sources) {
        const weft_report *first = each->is_chosen ? weft_reports_at(&each->reports, 0) : NULL;
        if (first && first->format != WEFT_REPORT_FORMAT)
            return weft_fail(WEFT_ERR_MISMATCH,
                             "process %d runs another version of weft: use that version's command",
                             (int)each->pid);
        if (first)
            return WEFT_OK;
    }
    return explain_no_job(pid);
}
