/* A stream on a GPU is a native stream, which orders the work, plus the usual host queue. The
 * queue's thread polls events, runs functions, completes handles and keeps errors, as on the host.
 * The queue waits for the native stream through events, and the reverse through a host flag. */
#ifndef WEFT_STREAM_DEVICE_SYNC_H
#define WEFT_STREAM_DEVICE_SYNC_H

#include "stream/stream.h"

/* Waits until the GPU has reached `event`, or `watch` or `timeout_ms` (0: none) end the wait. */
weft_status weft_event_await(const weft_device_event *event, weft_status (*watch)(void *context),
                             void *context, uint64_t timeout_ms);

/* Fails if the stream is being captured into a graph, where the host can take no part. */
weft_status weft_stream_check_not_capturing(const weft_stream *stream);

/* Makes the stream's flag on first use. It fails during a capture. */
weft_status weft_host_flag_prepare(weft_stream *stream);

/* Whether the native stream still waits for the host queue. */
bool weft_host_flag_is_pending(weft_stream *stream);

/* Makes the native stream wait for the tasks queued so far. A failure becomes the sticky error. */
void weft_host_flag_enqueue(weft_stream *stream);

#endif
