/* What a launcher's variables say of this process. */
#ifndef WEFT_BOOTSTRAP_STORE_LAUNCHERS_H
#define WEFT_BOOTSTRAP_STORE_LAUNCHERS_H

#include <weft/status.h>

/* Gives rank 0 of 1 without a launcher. It fails if a launcher gives a rank but no size, since a
 * job of several ranks must never pass for several jobs of one. */
weft_status weft_launcher_read(int *rank, int *size);

/* Whether a launcher started this process as one of its ranks. */
bool weft_launcher_is_present(void);

/* Whether a launcher of `size` ranks says that they are on several hosts. */
bool weft_launcher_spans_hosts(int size);

#endif
