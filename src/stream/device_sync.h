/* A stream on a GPU is a CUDA stream, which orders the work, and the usual queue, which follows it
 * like a shadow. The queue's thread sees events reached, runs functions, ends handles and keeps
 * failures, so all of that works as it does on the host. This file ties the two together. */
#ifndef WEFT_STREAM_DEVICE_SYNC_H
#define WEFT_STREAM_DEVICE_SYNC_H

#include "stream/stream.h"

/* Waits until the GPU has reached `event`, or `watch` or `timeout_ms` (0: none) end the wait. */
weft_status weft_event_await(const weft_device_event *event, weft_status (*watch)(void *context),
                             void *context, uint64_t timeout_ms);

/* Fails if the stream is being captured into a graph, where the host can take no part. */
weft_status weft_stream_check_not_capturing(const weft_stream *stream);

/* Fails unless the stream can be held. */
weft_status weft_host_flag_prepare(weft_stream *stream);

/* Whether the CUDA stream still waits for its queue. */
bool weft_host_flag_is_pending(weft_stream *stream);

/* Makes the CUDA stream wait until the queue has run what it now holds. A failure sticks. */
void weft_host_flag_enqueue(weft_stream *stream);

#endif
