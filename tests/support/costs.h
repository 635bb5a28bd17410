/* The formulas of docs/clusters.md, checked against a group's counters. */
#ifndef WEFT_SUPPORT_COSTS_H
#define WEFT_SUPPORT_COSTS_H

#include <weft/group.h>

/* A collective of `group`, whose hosts have equal numbers of ranks. A large call's buffer has
 * `block` bytes for each rank. */
void test_check_costs(weft_group *group, size_t block);

#endif
