/* Writes the flight recorder to trace files. Any thread may call these. */
#ifndef WEFT_BASE_TRACE_H
#define WEFT_BASE_TRACE_H

#include <weft/trace.h>

/* Names this process in its trace. Only the first call counts, which is the first group's. */
void weft_trace_identify(uint64_t job, int rank);

/* Fails if WEFT_TRACE names something that is not, and cannot be made, a folder to write in. */
weft_status weft_trace_check_setting(void);

/* If WEFT_TRACE is set, writes the trace with this thread's last error, which stays unchanged. */
void weft_trace_failure(void);

#endif
