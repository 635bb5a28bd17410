#include "call/report_file.h"

#include "base/clock.h"
#include "base/numbers.h"
#include "base/process.h"

#include <sched.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

enum { READ_TRIES = 8, SPARE_DESCRIPTORS = 32 };

/* Under the process lock. The file is open while it has a report. */
static int file = -1;
static size_t file_bytes;
static weft_list in_file; /* by rising offset */

static size_t in_pages(size_t bytes)
{
    return weft_round_up(bytes, (size_t)getpagesize());
}

static void *map_private(void *at, size_t bytes)
{
    return mmap(at, bytes, PROT_READ | PROT_WRITE,
                MAP_PRIVATE | MAP_ANONYMOUS | (at ? MAP_FIXED : 0), -1, 0);
}

static void close_file(void)
{
    if (file >= 0)
        close(file);
    file = -1;
    file_bytes = 0;
}

/* A forked child must not change its parent's reports, nor pass for its parent. */
static void leave_parents_file(void)
{
    WEFT_FOR_EACH (weft_report, each, &in_file) {
        const uint32_t bytes = each->bytes;
        if (map_private(each, bytes) != MAP_FAILED)
            each->bytes = bytes;
    }
    in_file = (weft_list){0};
    close_file();
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, leave_parents_file);
}

/* The groups need a process's last descriptors more than the reports do. */
static void open_file(void)
{
    struct rlimit limit;

    file = memfd_create(WEFT_REPORT_FILE_NAME, MFD_CLOEXEC);
    if (file >= 0 && getrlimit(RLIMIT_NOFILE, &limit) == 0 &&
        (rlim_t)file + SPARE_DESCRIPTORS > limit.rlim_cur)
        close_file();
}

static bool grow_file(size_t bytes)
{
    struct rlimit limit;

    if (bytes <= file_bytes)
        return true;
    /* Growing past the limit would raise SIGXFSZ. */
    if (getrlimit(RLIMIT_FSIZE, &limit) != 0 || bytes > limit.rlim_cur)
        return false;
    if (file < 0)
        open_file();
    if (file < 0 || ftruncate(file, (off_t)bytes) != 0)
        return false;
    file_bytes = bytes;
    return true;
}

/* Takes the first gap that is long enough. */
static weft_report *map_in_file(size_t bytes)
{
    weft_report *next = WEFT_ITEM(weft_report, in_file.first), *report = MAP_FAILED;
    size_t offset = 0;

    for (; next && next->offset - offset < bytes; next = WEFT_ITEM(weft_report, next->link.next))
        offset = next->offset + in_pages(next->bytes);
    if (grow_file(offset + bytes))
        report = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, (off_t)offset);
    if (report == MAP_FAILED)
        return MAP_FAILED;
    report->offset = offset;
    report->is_in_file = true;
    weft_list_insert(&in_file, &report->link, next ? &next->link : NULL);
    return report;
}

void *weft_report_create(weft_report_kind kind, size_t bytes)
{
    weft_process_lock();
    weft_report *report = map_in_file(in_pages(bytes));
    if (!in_file.first)
        close_file();
    if (report == MAP_FAILED)
        report = map_private(NULL, bytes);
    if (report != MAP_FAILED) {
        report->bytes = (uint32_t)weft_round_up(bytes, 8);
        report->kind = kind;
        report->process = weft_process_id();
    }
    weft_process_unlock();
    if (report != MAP_FAILED)
        return report;
    weft_describe("cannot allocate %zu bytes for a group", bytes);
    return NULL;
}

void weft_report_free(weft_report *report)
{
    if (!report)
        return;
    const size_t bytes = in_pages(report->bytes);
    weft_process_lock();
    if (report->is_in_file) {
        weft_list_remove(&in_file, &report->link);
        if (madvise(report, bytes, MADV_REMOVE) != 0)
            memset(report, 0, bytes);
    }
    if (!in_file.first)
        close_file();
    weft_process_unlock();
    munmap(report, bytes);
}

void weft_report_begin(weft_report *report)
{
    weft_process_lock();
    atomic_fetch_add(&report->version, 1);
}

void weft_report_end(weft_report *report)
{
    atomic_fetch_add(&report->version, 1);
    atomic_store(&report->format, WEFT_REPORT_FORMAT);
    weft_process_unlock();
}

/* ---- Reading */

void *weft_reports_extend(weft_reports *reports, size_t bytes)
{
    if (reports->bytes + bytes > reports->room) {
        const size_t room = 2 * (reports->bytes + bytes);
        char *grown = realloc(reports->data, room);
        if (!grown) {
            weft_describe("cannot allocate %zu bytes for reports", room);
            return NULL;
        }
        reports->data = grown;
        reports->room = room;
    }
    reports->bytes += bytes;
    return reports->data + reports->bytes - bytes;
}

static bool read_at(int fd, void *data, size_t bytes, size_t offset)
{
    return pread(fd, data, bytes, (off_t)offset) == (ssize_t)bytes;
}

static bool is_same_version(const weft_report *a, const weft_report *b)
{
    return a->format == b->format && a->bytes == b->bytes && a->version == b->version;
}

/* A process may be stopped in the middle of a write, so the last try takes the report as it is. */
static weft_status copy_report(weft_reports *reports, int fd, size_t offset, weft_report *before)
{
    for (int tries = 1; tries <= READ_TRIES; tries++, sched_yield()) {
        weft_report *copy = weft_reports_extend(reports, before->bytes), after;
        if (!copy)
            return WEFT_ERR_RESOURCE;
        const uint64_t now = weft_monotonic();
        const bool has_read =
            read_at(fd, copy, before->bytes, offset) && read_at(fd, &after, sizeof after, offset);
        if (has_read && is_same_version(before, &after) &&
            (after.version % 2 == 0 || tries == READ_TRIES)) {
            copy->read_at = now;
            copy->link = (weft_link){0};
            return WEFT_OK;
        }
        reports->bytes -= before->bytes;
        if (!has_read || after.format != before->format || after.bytes != before->bytes)
            break; /* its group has been destroyed */
        *before = after;
    }
    return WEFT_OK;
}

weft_status weft_reports_read(weft_reports *reports, int fd)
{
    weft_report head;

    for (size_t offset = 0; read_at(fd, &head, sizeof head, offset);
         offset += in_pages(weft_max(head.bytes, 1))) {
        if (head.format != 0 && head.bytes >= sizeof head && head.bytes % 8 == 0)
            WEFT_TRY(copy_report(reports, fd, offset, &head));
    }
    return WEFT_OK;
}

weft_status weft_reports_read_own(weft_reports *reports)
{
    weft_process_lock();
    const weft_status status = file >= 0 ? weft_reports_read(reports, file) : WEFT_OK;
    weft_process_unlock();
    return status;
}
