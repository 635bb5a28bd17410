/* The flight recorder: a lock-free ring of this process's latest calls and computations. */
#ifndef WEFT_BASE_RECORDER_H
#define WEFT_BASE_RECORDER_H

#include <weft/trace.h>

enum { WEFT_RECORDS = 4096, WEFT_RECORD_NAME_BYTES = 24 };

/* The row of the timeline. */
typedef enum weft_track { WEFT_TRACK_COMPUTE, WEFT_TRACK_COLLECTIVE, WEFT_TRACK_P2P } weft_track;

typedef struct weft_record {
    char name[WEFT_RECORD_NAME_BYTES];
    uint64_t track;
    uint64_t group;    /* the same on all its ranks; 0 for a computation */
    uint64_t sequence; /* of a collective within its group, from 1 */
    uint64_t bytes;
    uint64_t queued, started, ended; /* times; 0: not yet */
    uint64_t status;
} weft_record;

/* A name as records hold it: cut, or padded with zeros. */
typedef struct weft_record_name {
    char chars[WEFT_RECORD_NAME_BYTES];
} weft_record_name;

weft_record_name weft_record_name_of(const char *name);

/* These return or take a record's number. They ignore a record that has left the ring. */
uint64_t weft_record_open(const char name[WEFT_RECORD_NAME_BYTES], weft_track track, uint64_t group,
                          uint64_t sequence, uint64_t bytes, bool started);
void weft_record_start(uint64_t number);
void weft_record_renumber(uint64_t number, uint64_t sequence);
void weft_record_close(uint64_t number, weft_status status);

/* The number that the next record gets. */
uint64_t weft_record_next(void);

/* Copies a record, unless it has left the ring or is being written. */
bool weft_record_read(uint64_t number, weft_record *record);

/* Names this process in its trace. Only the first call counts, which is the first group's. */
void weft_trace_identify(uint64_t job, int rank);

/* Fails if WEFT_TRACE names something that is not, and cannot be made, a folder to write in. */
weft_status weft_trace_check_setting(void);

/* If WEFT_TRACE is set, writes the trace with this thread's last error, which stays unchanged. */
void weft_trace_failure(void);

#endif
