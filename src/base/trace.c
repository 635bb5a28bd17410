/* Writes the flight recorder to trace files. Any thread may call these. */
#include "base/inlining.h"
#include "base/recorder.h"

#include "base/error.h"
#include "base/json.h"
#include "base/numbers.h"
#include "base/process.h"
#include "base/settings.h"
#include "base/wait.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

/* A file has one event a line between OPENING and CLOSING, so merging needs no JSON parser. */
#define OPENING "{\"traceEvents\": [\n"
#define CLOSING "]}\n"

enum { NAME_BYTES = 64, LOCK_TIMEOUT_MS = 500 };

typedef struct identity {
    bool known;
    unsigned generation;
    uint32_t job;
    int rank;
} identity;

static identity self;

void weft_trace_identify(uint64_t job, int rank)
{
    weft_process_lock();
    if (!self.known || self.generation != weft_process_generation())
        self = (identity){true, weft_process_generation(), (uint32_t)job, rank};
    weft_process_unlock();
}

/* Microseconds, printed without a locale's decimal comma. */
static void write_time(FILE *file, const char *key, uint64_t nanoseconds)
{
    fprintf(file, ", \"%s\": %" PRIu64 ".%03" PRIu64, key, nanoseconds / 1000, nanoseconds % 1000);
}

/* Spans that overlap without nesting cannot share a row, so each goes to the first that is free. */
enum { ROWS_PER_TRACK = 16 };
typedef struct track_rows {
    uint64_t busy_until[ROWS_PER_TRACK];
} track_rows;

static int take_row(FILE *file, int rank, weft_track track, track_rows *rows, uint64_t start,
                    uint64_t end)
{
    static const char *const names[] = {"compute", "collectives", "sends and receives"};
    int row = 0;

    while (row < ROWS_PER_TRACK - 1 && rows->busy_until[row] > start)
        row++;
    const int id = 1 + (int)track * ROWS_PER_TRACK + row;
    if (rows->busy_until[row] == 0)
        fprintf(file,
                ",{\"ph\": \"M\", \"name\": \"thread_name\", \"pid\": %d, \"tid\": %d, "
                "\"args\": {\"name\": \"%s\"}}\n",
                rank, id, names[track]);
    rows->busy_until[row] = end;
    return id;
}

static void write_record(FILE *file, int rank, const weft_record *record, track_rows *rows)
{
    const uint64_t start = record->started ? record->started : record->queued;
    const uint64_t end = record->ended ? record->ended : weft_monotonic();
    const int row = take_row(file, rank, record->track, &rows[record->track], start, end);
    const char *state = record->ended     ? weft_status_name(record->status)
                        : record->started ? "running"
                                          : "queued";

    fprintf(file, ",{\"ph\": \"X\", \"pid\": %d, \"tid\": %d, \"name\": ", rank, row);
    weft_json_write_string(file, record->name);
    write_time(file, "ts", start);
    write_time(file, "dur", end > start ? end - start : 0);
    fprintf(file, ", \"args\": {\"state\": \"%s\"", state);
    if (record->track != WEFT_TRACK_COMPUTE)
        fprintf(file, ", \"group\": \"%08" PRIx32 "\", \"bytes\": %" PRIu64,
                (uint32_t)record->group, record->bytes);
    if (record->track == WEFT_TRACK_COLLECTIVE)
        fprintf(file, ", \"sequence\": %" PRIu64, record->sequence);
    fputs("}}\n", file);
}

static void write_events(FILE *file, int rank, const char *failure)
{
    const uint64_t end = weft_record_next();
    track_rows rows[WEFT_TRACK_P2P + 1] = {0};
    weft_record record;

    fprintf(file,
            " {\"ph\": \"M\", \"name\": \"process_name\", \"pid\": %d, "
            "\"args\": {\"name\": \"rank %d\"}}\n",
            rank, rank);
    for (uint64_t number = end > WEFT_RECORDS ? end - WEFT_RECORDS : 1; number < end; number++)
        if (weft_record_read(number, &record))
            write_record(file, rank, &record, rows);
    if (failure) {
        fprintf(file, ",{\"ph\": \"i\", \"s\": \"p\", \"pid\": %d, \"name\": \"failure\"", rank);
        write_time(file, "ts", weft_monotonic());
        fputs(", \"args\": {\"message\": ", file);
        weft_json_write_string(file, failure);
        fputs("}}\n", file);
    }
}

static FILE *open_in(int folder, const char *name, bool writing)
{
    const int flags = writing ? O_WRONLY | O_CREAT | O_TRUNC : O_RDONLY;
    const int fd = openat(folder, name, flags | O_CLOEXEC | O_NOFOLLOW, 0666);
    FILE *file = fd < 0 ? NULL : fdopen(fd, writing ? "w" : "r");

    if (!file && fd >= 0)
        close(fd);
    return file;
}

static void merge_events(FILE *merged, DIR *folder, int fd, const char *prefix)
{
    char *line = NULL;
    size_t capacity = 0;
    char separator = ' ';

    for (const struct dirent *entry; (entry = readdir(folder));) {
        if (strncmp(entry->d_name, prefix, strlen(prefix)) != 0)
            continue;
        FILE *file = open_in(fd, entry->d_name, false);
        if (!file)
            continue;
        while (getline(&line, &capacity, file) > 1) {
            if (line[1] == '{') {
                fprintf(merged, "%c%s", separator, line + 1);
                separator = ',';
            }
        }
        fclose(file);
    }
    free(line);
}

/* Files appear by renaming, so a rank killed while writing leaves no half of one to merge. */
static weft_status write_file(DIR *folder, identity who, bool merged, const char *failure)
{
    char prefix[NAME_BYTES], name[2 * NAME_BYTES], draft[2 * NAME_BYTES];

    snprintf(prefix, sizeof prefix, "weft-%08" PRIx32 "-rank", who.job);
    /* Ranks in other containers or on other hosts may have the same thread number. */
    snprintf(draft, sizeof draft, ".%s%d-%d.draft", prefix, who.rank, (int)syscall(SYS_gettid));
    if (merged)
        snprintf(name, sizeof name, "weft-%08" PRIx32 ".json", who.job);
    else
        snprintf(name, sizeof name, "%s%d.json", prefix, who.rank);

    const int fd = dirfd(folder);
    FILE *file = fd < 0 ? NULL : open_in(fd, draft, true);
    if (!file)
        return weft_fail_errno("cannot write %s", name);
    fputs(OPENING, file);
    if (merged)
        merge_events(file, folder, fd, prefix);
    else
        write_events(file, who.rank, failure);
    fputs(CLOSING, file);
    const bool incomplete = ferror(file) != 0;
    if (fclose(file) == 0 && !incomplete && renameat(fd, draft, fd, name) == 0)
        return WEFT_OK;
    const weft_status status = weft_fail_errno("cannot write %s", name);
    unlinkat(fd, draft, 0);
    return status;
}

static weft_poll lock_folder(void *folder)
{
    const bool taken = flock(dirfd(folder), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
    return taken ? WEFT_POLL_IDLE : WEFT_POLL_DONE;
}

static bool make_folder(const char *path)
{
    struct stat info;

    if ((mkdir(path, 0777) != 0 && errno != EEXIST) || stat(path, &info) != 0)
        return false;
    errno = ENOTDIR;
    return S_ISDIR(info.st_mode) && access(path, W_OK) == 0;
}

static weft_status write_trace(const char *path, const char *failure)
{
    DIR *folder = make_folder(path) ? opendir(path) : NULL;
    if (!folder)
        return weft_fail_errno("cannot use \"%s\" as a folder", path);

    weft_process_lock();
    const identity who = self;
    weft_process_unlock();

    weft_status status = write_file(folder, who, false, failure);
    if (status == WEFT_OK) {
        /* The lock ensures that the last merge sees all files. If its holder is stuck, go on. */
        weft_wait(&(weft_waiter){.poll = lock_folder,
                                 .context = folder,
                                 .timeout_ms = LOCK_TIMEOUT_MS,
                                 .uninterruptible = true});
        status = write_file(folder, who, true, NULL);
    }
    closedir(folder);
    return status;
}

weft_status weft_trace_write(const char *folder)
{
    const char *path = folder ? folder : weft_setting("WEFT_TRACE");
    if (!path)
        return weft_fail(WEFT_ERR_INVALID, "trace_write: folder is NULL and WEFT_TRACE is unset");
    return weft_in("trace_write", write_trace(path, NULL));
}

weft_status weft_trace_check_setting(void)
{
    const char *path = weft_setting("WEFT_TRACE");
    if (!path || make_folder(path))
        return WEFT_OK;
    weft_describe_errno("WEFT_TRACE is \"%s\", but must name a folder to write in", path);
    return WEFT_ERR_INVALID;
}

WEFT_SLOW_PATH void weft_trace_failure(void)
{
    static _Atomic uint64_t last_written;
    const char *path = weft_setting("WEFT_TRACE");

    if (!path)
        return;
    const weft_error failure = weft_error_capture(WEFT_ERR_SYSTEM);
    /* A broken group repeats its first cause for every call, and one trace of that is enough. */
    const uint64_t digest = weft_hash_text(weft_process_generation(), failure.message);
    if (atomic_exchange(&last_written, digest) != digest)
        write_trace(path, failure.message);
    weft_error_raise(&failure);
}
