/* Which secret the ranks of a job share. docs/clusters.md has the rules. */
#ifndef WEFT_BOOTSTRAP_STORE_JOB_SECRET_H
#define WEFT_BOOTSTRAP_STORE_JOB_SECRET_H

#include "base/secret.h"

#include <weft/group.h>

typedef struct weft_job_secret {
    bool is_set;
    weft_secret secret;
    weft_text source; /* for messages */
} weft_job_secret;

/* Whether all `size` ranks of a group seem to be among those that a launcher's `variable` counts.
 * If not, some were started apart, and lack what that launcher gave this one. */
bool weft_is_within_launch(const char *variable, const weft_group_options *options, int size);

void weft_job_secret_take(weft_job_secret *self, const weft_secret *secret, const char *source);

/* Takes WEFT_KEY if the user has set it, or with `of_weft_run` if `weft run` has. This and the
 * next leave a secret that is set already. */
weft_status weft_job_secret_try_key(weft_job_secret *self, bool of_weft_run);

/* For a job that opens a port: takes WEFT_KEY, the launcher's secret or the home directory's. If
 * there is none, `absence` says why. */
weft_status weft_job_secret_find(weft_job_secret *self, const weft_group_options *options, int size,
                                 weft_error *absence);

/* Reads ~/.weft/key, and first makes it if it is missing and `may_make`. `path` gets the file's
 * name. A file that is there but unfit is WEFT_ERR_INVALID. */
weft_status weft_secret_read_home(bool may_make, weft_secret *secret, weft_text *path);

/* For `weft run`: sets WEFT_RUN_ID, and WEFT_KEY unless the user has. */
weft_status weft_job_secret_export(void);

#endif
