/* The bootstrap across hosts, in which the ranks exchange their weft_peer_info.
 *
 * With a store, the root is the first rank to write its address there. If nobody answers at that
 * address, the entry is an earlier run's, and the next entry serves. Without a store, the root of a
 * subgroup is its lowest rank in the parent, whose router tells the port. */
#ifndef WEFT_BOOTSTRAP_TCP_JOIN_H
#define WEFT_BOOTSTRAP_TCP_JOIN_H

#include "bootstrap/join.h"

/* Listens, and fills in this rank's info. A failure of that goes into the config, so that the other
 * ranks are told. `toward` is as in weft_interface_for. NULL if memory has run out. */
weft_bootstrap *weft_tcp_bootstrap_open(const weft_group_config *config, const char *toward,
                                        weft_bootstrap_parent parent);

/* Afterwards only a first group still has its listener, which is for the router. */
weft_status weft_tcp_bootstrap_run(weft_bootstrap *self);

/* Call it once the group has started or failed. It ignores NULL. */
void weft_tcp_bootstrap_close(weft_bootstrap *self);

/* Reads a root's entry in the store, which may be any text. */
bool weft_root_entry_parse(const char *entry, uint64_t *root_id, weft_sockaddr *address);

#endif
