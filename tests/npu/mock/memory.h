/* Device memory has addresses that the host cannot use, and that are never given out again. */
#ifndef WEFT_NPU_MOCK_MEMORY_H
#define WEFT_NPU_MOCK_MEMORY_H

#include "stream.h"

/* What new memory holds, and the outputs that a call may spoil. */
enum { GARBAGE = 0x5a };

/* Where the host finds these bytes of the task's device. Freeing them is a misuse from now until
 * the task has ended. */
char *use_memory(task *user, const void *address, size_t bytes);

/* Counts bytes as in use, or as free again if negative. Returns false if the device lacks them. */
bool reserve_memory(npu *device, int64_t bytes);

#endif
