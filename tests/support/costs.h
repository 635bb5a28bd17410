/* The formulas of docs/clusters.md, checked against a group's counters. */
#ifndef WEFT_SUPPORT_COSTS_H
#define WEFT_SUPPORT_COSTS_H

#include <weft/group.h>

/* A collective of `group`, whose hosts have equal numbers of ranks. A large call's buffer has
 * `block` bytes for each rank. Memory can be checked only if the rank has its process to itself. */
void test_check_costs(weft_group *group, size_t block, bool checks_memory);

/* Only those of the barrier and a small all-reduce. */
void test_check_small_costs(weft_group *group);

#endif
