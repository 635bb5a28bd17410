/* Which of a process's groups belong to one rank of one job: the `owner` of their nodes in the
 * wait-for graph. A subgroup has its parent's. A root group is matched against the other root
 * groups by its members' job ranks and processes. */
#ifndef WEFT_API_OWNER_H
#define WEFT_API_OWNER_H

#include "backend/select.h"

typedef struct weft_root_group weft_root_group;

/* For a root group that is about to start, whose members' processes are not yet known: its likely
 * owner. `is_part` says that the job may have more ranks. */
uint64_t weft_owner_guess(const weft_group_config *config, bool is_part);

/* For one that has formed: its owner, by which later groups are matched until `*root` is removed.
 * Without memory `*root` is NULL, and the group stands alone. */
uint64_t weft_owner_find(const weft_group_config *config, bool is_part,
                         const weft_backend_instance *instance, weft_root_group **root);

void weft_root_group_remove(weft_root_group *root); /* ignores NULL */

#endif
