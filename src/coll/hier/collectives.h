/* Collectives across hosts. The ranks first exchange headers, with a small call's data inline. A
 * large call's data follows. */
#ifndef WEFT_COLL_HIER_COLLECTIVES_H
#define WEFT_COLL_HIER_COLLECTIVES_H

#include "coll/hier/hier_group.h"

/* Finds the topology and makes the scratch memory. The caller has set the rank, the size and the
 * pointers to the other parts. Close `hier` after a failure too. */
weft_status weft_hier_open(weft_hier_group *hier, const weft_peer_info *infos, bool is_flat);
void weft_hier_close(weft_hier_group *hier);

/* As in weft_backend. */
weft_status weft_hier_run(weft_hier_group *hier, const weft_call *call);
bool weft_hier_try_refuse(weft_hier_group *hier, const weft_call *call);

/* For a rank that leaves, from any thread: breaks the group if a collective is running. The other
 * ranks could not know how much of it this rank has done. */
void weft_hier_break_if_running(weft_hier_group *hier);

#endif
