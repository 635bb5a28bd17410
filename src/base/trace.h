/* Writing the flight recorder to files. */
#ifndef WEFT_BASE_TRACE_H
#define WEFT_BASE_TRACE_H

#include <weft/trace.h>

/* Names this process in its trace. The first call counts: that of the job's first group. */
void weft_trace_identify(uint64_t job, int rank);

/* Fails if WEFT_TRACE names something that is not, and cannot be made, a folder to write in. */
weft_status weft_trace_check_setting(void);

/* Writes the trace if WEFT_TRACE is set, with this thread's last error, which it leaves as is. */
void weft_trace_failure(void);

#endif
