/* The instruction sets of the CPU kernels. */
#ifndef WEFT_SYSTEM_H
#define WEFT_SYSTEM_H

#include <weft/group.h>

/* The instruction set of the kernels in use: the best that the CPU has, or WEFT_ISA. */
WEFT_API weft_status weft_isa(const char **name);

/* The sets that this build has and this CPU can run, best first; NULL after the last. */
WEFT_API const char *weft_isa_available(size_t index);

/* Whose kernels a binding should use for bfloat16 on the CPU: "pytorch" if all of the group's ranks
 * had AMX or asked for those when they joined, and otherwise "weft". A NULL group means this rank.
 */
WEFT_API weft_status weft_bfloat16_kernels(const weft_group *group, const char **name);

#endif
