/* Which of a process's groups belong to one rank of one job: the `owner` of their nodes in the
 * wait-for graph. A subgroup has its parent's. A root group is matched against the other root
 * groups by its members' job ranks and processes. */
#ifndef WEFT_API_OWNER_H
#define WEFT_API_OWNER_H

#include "backend/select.h"

typedef struct weft_root_group weft_root_group;

/* The likely owner of a root group that is about to start, whose members' processes are still
 * unknown. `is_part` says that the job may have more ranks. */
uint64_t weft_owner_guess(const weft_group_config *config, bool is_part);

/* The owner of a root group that has opened. Later groups are matched against the group until
 * `*root` is removed. Without memory `*root` is NULL, and nothing matches the group. */
uint64_t weft_owner_find(const weft_group_config *config, bool is_part,
                         const weft_backend_instance *instance, weft_root_group **root);

void weft_root_group_remove(weft_root_group *root); /* ignores NULL */

#endif
