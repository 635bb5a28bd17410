/* What the files of api/ share. */
#ifndef WEFT_API_INTERNAL_H
#define WEFT_API_INTERNAL_H

#include "backend/select.h"
#include "ccl/ccl.h"
#include "group/group.h"

/* A process has one vendor, because the API names a device by number alone. Opening the first
 * device chooses: the vendor that the setting names, or else the first that has devices. */
weft_status weft_vendor_open(int device);

/* The chosen vendor's collective library, and through it the device table; or NULL. */
const weft_ccl_ops *weft_vendor(void);

/* The vendor that WEFT_ACCELERATOR names, or NULL. */
weft_status weft_vendor_read_setting(const weft_ccl_ops **named);

/* Opens a subgroup, whose members have `ranks` in `parent`. */
weft_status weft_subgroup_open(const weft_group *parent, const int *ranks, weft_group_config config,
                               weft_group_options options, weft_group **group);

/* Makes the process's exit finalize the group, if it is never destroyed. */
void weft_group_register(weft_group *group);

/* As weft_backend_open. Start-ups that collide run one after the other, and each then breaks its
 * group and fails, which also informs the other ranks. */
weft_status weft_start_up(weft_group_config *config, weft_backend_instance *instance);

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
