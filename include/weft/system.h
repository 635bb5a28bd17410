/* The instruction sets of the CPU kernels. */
#ifndef WEFT_SYSTEM_H
#define WEFT_SYSTEM_H

#include <weft/status.h>

/* The instruction set of the kernels in use: the best that the CPU has, or WEFT_ISA. */
WEFT_API weft_status weft_isa(const char **name);

/* The sets that this build has and this CPU can run, best first; NULL after the last. */
WEFT_API const char *weft_isa_available(size_t index);

#endif
