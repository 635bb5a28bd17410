/* Where a test's ranks run. WEFT_TEST_HOSTS chooses, so that one test serves every back end:
 *
 *   unset    on one host, over shm
 *   ucx      on one host, over the ucx back end
 *   0110     rank r on the host with the r-th digit, the digits repeating
 *
 * Hosts are labels on loopback, or, under support/namespaces.sh, its network namespaces. */
#ifndef WEFT_SUPPORT_HOSTS_H
#define WEFT_SUPPORT_HOSTS_H

#include <weft/group.h>

/* Moves the calling rank to its host. `hosts` overrides the variable, unless it is NULL. */
void test_hosts_enter(weft_group_options *options, const char *hosts);

/* Moves the calling process, which has one thread, to that host of namespaces.sh. */
void test_hosts_enter_namespace(int host);

bool test_hosts_are_namespaces(void);

/* Whether WEFT_TEST_HOSTS is set. */
bool test_over_network(void);

/* Over the network a case costs more, and there are several layouts to share them. So unless
 * WEFT_TEST_FULL is set, a layout takes one case in `stride`, and one size of group: its own. */
bool test_takes_case(size_t index, size_t stride);
bool test_takes_size(int ranks);

#endif
