/* The file in which a process keeps its reports for `weft status`. It is a memfd, which a reader
 * opens through /proc. So only the process's user can read it, and no thread has to answer.
 *
 * Each report starts on a page, and free pages read as zeros. Any thread may call these functions,
 * which take the process lock. */
#ifndef WEFT_CALL_REPORT_FILE_H
#define WEFT_CALL_REPORT_FILE_H

#include "base/error.h"
#include "base/list.h"

#include <stdatomic.h>

#define WEFT_REPORT_FILE_NAME "weft-status"

/* Rises with every change of a report's layout. */
enum { WEFT_REPORT_FORMAT = 1 };

typedef enum weft_report_kind { WEFT_GROUP_REPORT = 1, WEFT_ROUTER_REPORT } weft_report_kind;

/* Every report begins with this. The first two fields are the same in all formats. */
typedef struct weft_report {
    _Atomic uint32_t format; /* 0 until it is published */
    uint32_t bytes;
    weft_report_kind kind;
    _Atomic uint32_t version; /* odd during a write */
    uint64_t process;         /* its weft_process_id */
    uint64_t read_at;         /* in a copy: the time on the process's host */

    /* Private. */
    weft_link link;
    size_t offset;
    bool is_in_file;
} weft_report;

/* Zeros after the header, or NULL without memory. If the file cannot be made or grow, the report
 * lies in private memory, and the job only goes unseen. */
void *weft_report_create(weft_report_kind kind, size_t bytes);
void weft_report_free(weft_report *report); /* ignores NULL */

/* A change between these two reaches readers whole. The first change publishes the report. */
void weft_report_begin(weft_report *report);
void weft_report_end(weft_report *report);

/* Copies of reports, back to back. All zeros is an empty list, and `free` releases `data`. */
typedef struct weft_reports {
    char *data;
    size_t bytes, room;
} weft_reports;

/* Makes room for `bytes` more at the end, and returns their address. NULL without memory. */
void *weft_reports_extend(weft_reports *reports, size_t bytes);

/* The report that starts `at` bytes into the list, or NULL if no whole one does. */
static inline const weft_report *weft_reports_at(const weft_reports *reports, size_t at)
{
    if (reports->bytes - at < sizeof(weft_report))
        return NULL;
    const weft_report *report = (const weft_report *)(reports->data + at);
    const bool is_whole = report->bytes >= sizeof *report && report->bytes % 8 == 0 &&
                          report->bytes <= reports->bytes - at;
    return is_whole ? report : NULL;
}

/* Add the reports of any process's file, and of this process's. */
weft_status weft_reports_read(weft_reports *reports, int fd);
weft_status weft_reports_read_own(weft_reports *reports);

#endif
