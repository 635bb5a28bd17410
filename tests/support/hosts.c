#include "support/hosts.h"

#include "support/harness.h"

#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <unistd.h>

bool test_hosts_are_namespaces(void)
{
    return getenv("WEFT_TEST_NAMESPACES") != NULL;
}

bool test_over_network(void)
{
    return getenv("WEFT_TEST_HOSTS") != NULL;
}

bool test_takes_case(size_t index, size_t stride)
{
    const char *hosts = getenv("WEFT_TEST_HOSTS");
    return !hosts || test_is_full() || index % stride == weft_hash_text(0, hosts) % stride;
}

bool test_takes_size(int ranks)
{
    const char *hosts = getenv("WEFT_TEST_HOSTS");
    return !hosts || test_is_full() ||
           ranks == (strcmp(hosts, "ucx") == 0 ? 3 : (int)strlen(hosts));
}

/* No test may listen on a real network, whatever goes wrong in it. */
__attribute__((constructor)) static void keep_to_loopback(void)
{
    if (!test_hosts_are_namespaces())
        setenv("WEFT_INTERFACE", "lo", true);
}

#ifdef __SANITIZE_ADDRESS__
/* GCC's leak checker guesses where a loaded library's thread-local storage lies, and for UCX's it
 * sometimes guesses wrong and crashes. */
__attribute__((visibility("default"))) const char *__asan_default_options(void);
const char *__asan_default_options(void)
{
    return "intercept_tls_get_addr=0";
}
#endif

/* As `ip netns exec` does. UCX finds its devices in /sys. */
void test_hosts_enter_namespace(int host)
{
    char path[32];

    snprintf(path, sizeof path, "/run/netns/host%d", host);
    const int fd = open(path, O_RDONLY | O_CLOEXEC);
    CHECK(fd >= 0 && setns(fd, CLONE_NEWNET) == 0 && unshare(CLONE_NEWNS) == 0);
    CHECK(mount("sysfs", "/sys", "sysfs", MS_RDONLY, NULL) == 0);
    close(fd);
}

void test_hosts_enter(weft_group_options *options, const char *hosts)
{
    static const char *const labels[] = {"0", "1", "2", "3", "4", "5", "6", "7"};

    hosts = hosts ? hosts : getenv("WEFT_TEST_HOSTS");
    if (!hosts)
        return;
    if (strcmp(hosts, "ucx") == 0) {
        options->backend = "ucx";
        return;
    }
    CHECK(*hosts && strspn(hosts, "01234567") == strlen(hosts));
    const int host = hosts[(size_t)options->rank % strlen(hosts)] - '0';
    if (test_hosts_are_namespaces())
        test_hosts_enter_namespace(host);
    else
        options->host_label = labels[host];
}
