/* All of weft. */
#ifndef WEFT_WEFT_H
#define WEFT_WEFT_H

#include <weft/attention.h>
#include <weft/buffer.h>
#include <weft/collectives.h>
#include <weft/continuation.h>
#include <weft/counters.h>
#include <weft/experts.h>
#include <weft/gpu.h>
#include <weft/group.h>
#include <weft/heap.h>
#include <weft/loss.h>
#include <weft/matmul.h>
#include <weft/memory.h>
#include <weft/mesh.h>
#include <weft/p2p.h>
#include <weft/recompute.h>
#include <weft/recurrence.h>
#include <weft/staging.h>
#include <weft/status.h>
#include <weft/stream.h>
#include <weft/system.h>
#include <weft/trace.h>
#include <weft/work.h>

#endif
