/* Reading CPU quotas from files laid out as Linux's, and, under support/quota.sh, obeying them. */
#include "base/cpu_sharing.h"
#include "base/error.h"
#include "base/threads.h"
#include "base/wait.h"
#include "support/harness.h"

#include <ftw.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifdef _OPENMP
#include <omp.h>
#endif

static char root[] = "/tmp/weft-test-XXXXXX";

static void put(const char *name, const char *text)
{
    weft_text path = {""};

    weft_text_add(&path, "%s/%s", root, name);
    for (char *slash = path.chars + strlen(root); (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        mkdir(path.chars, 0700);
    }
    FILE *file = fopen(path.chars, "w");
    CHECK(file && fputs(text, file) >= 0 && fclose(file) == 0);
}

static int remove_entry(const char *path, const struct stat *info, int kind, struct FTW *walk)
{
    (void)info, (void)kind, (void)walk;
    return remove(path);
}

static weft_quotas quotas_of(const char *cgroups, const char *mounts)
{
    put("proc/self/cgroup", cgroups);
    put("proc/self/mountinfo", mounts);
    return weft_quotas_read(root);
}

static double least_of(const char *cgroups, const char *mounts)
{
    return quotas_of(cgroups, mounts).each[0].cpus;
}

#define V2(top, point) "30 24 0:26 " top " " point " rw,relatime shared:4 - cgroup2 cgroup2 rw\n"
#define V1(top, point, controllers) \
    "31 24 0:27 " top " " point " ro - cgroup cgroup rw," controllers "\n"

static void make_cgroups(void)
{
    put("v2/pod/cpu.max", "300000 100000\n");
    put("v2/pod/a/cpu.max", "100000 50000\n");
    put("v2/pod/b/cpu.max", "200000 100000\n");
    put("v2/pod/free/cpu.max", "max 100000\n");
    put("v2/pod/wide/cpu.max", "800000 100000\n");
    put("v2/free/cpu.max", "max 100000\n");
    put("v1/cpu.cfs_quota_us", "-1\n");
    put("v1/cpu.cfs_period_us", "100000\n");
    put("v1/box/cpu.cfs_quota_us", "25000\n");
    put("v1/box/cpu.cfs_period_us", "50000\n");
    put("v1/box/job/cpu.cfs_quota_us", "-1\n");
    put("v1/box/job/cpu.cfs_period_us", "100000\n");
}

static void the_least_of_a_cgroup_and_its_parents_counts(weft_test *t)
{
    (void)t;
    CHECK(least_of("0::/pod/a\n", V2("/", "/v2")) == 2);
    CHECK(least_of("0::/pod/free\n", V2("/", "/v2")) == 3);
    CHECK(least_of("0::/pod/wide\n", V2("/", "/v2")) == 3);
    CHECK(least_of("0::/pod/a/without/the:controller\n", V2("/", "/v2")) == 2);
    CHECK_EQ(quotas_of("0::/free\n", V2("/", "/v2")).each[0].cgroup, 0);

    put("v2/1/cpu.max", "1 1\n");
    put("v2/1/5/cpu.max", "5 1\n");
    put("v2/1/5/3/cpu.max", "3 1\n");
    put("v2/1/5/3/4/cpu.max", "4 1\n");
    put("v2/1/5/3/4/2/cpu.max", "2 1\n");
    const weft_quotas deep = quotas_of("0::/1/5/3/4/2\n", V2("/", "/v2") V2("/1", "/v2/1"));
    for (int i = 0; i < WEFT_MAX_QUOTAS; i++)
        CHECK(deep.each[i].cpus == i + 1);
}

static void v1_counts_where_it_has_the_controller(weft_test *t)
{
    static const char mounts[] =
        V2("/", "/v2") V1("/", "/cpuset", "cpuset") V1("/", "/v1", "cpu,cpuacct");

    (void)t;
    CHECK(least_of("3:cpuset:/\n2:cpu,cpuacct:/box/job\n0::/pod\n", mounts) == 0.5);
    CHECK(least_of("0::/pod\n2:cpuacct,cpu:/box\n", mounts) == 0.5);
    CHECK(least_of("3:cpuset:/box\n2:cpuacct:/box\n0::/pod\n", mounts) == 3);
    CHECK_EQ(quotas_of("2:cpu,cpuacct:/\n0::/\n", mounts).each[0].cgroup, 0);
}

static void a_container_sees_its_own_quota(weft_test *t)
{
    const uint64_t from_the_host = quotas_of("0::/pod/a\n", V2("/", "/v2")).each[0].cgroup;
    const weft_quotas in_a_namespace = quotas_of("0::/\n", V2("/", "/v2/pod/a"));

    (void)t;
    CHECK(in_a_namespace.each[0].cpus == 2 && in_a_namespace.each[0].cgroup == from_the_host);
    CHECK_EQ(in_a_namespace.each[1].cgroup, 0); /* nothing above the mount is read */
    /* Without a namespace, the path is the host's and the mount starts further down. */
    CHECK(least_of("2:cpu:/docker/7f/job\n", V1("/docker/7f", "/v1/box", "cpu")) == 0.5);
    CHECK(least_of("2:cpu:/docker/7fa\n", V1("/docker/7f", "/v1/box", "cpu")) == 0);
    /* A mount from before the namespace shows a parent, or an unrelated cgroup. */
    CHECK(least_of("0::/a\n", V2("/..", "/v2/pod")) == 3);
    CHECK(least_of("0::/\n", V2("/../b", "/v2/pod/b")) == 0);
    /* The process has been moved out of its namespace. */
    CHECK(least_of("0::/../b\n", V2("/", "/v2/pod/a")) == 0);

    put("two words/cpu.max", "700000 100000\n");
    CHECK(least_of("0::/a b\\c\n", V2("/a\\040b\\134c", "/two\\040words")) == 7);
}

static void what_cannot_be_read_is_no_quota(weft_test *t)
{
    static const char *const texts[] = {"", "\n", "100000", "100000 0", "0 100000", "soon 1"};

    (void)t;
    CHECK_EQ(weft_quotas_read("/dev/null").each[0].cgroup, 0);
    CHECK(least_of("\n0\n0:\n", V2("/", "/v2/pod")) == 0);
    CHECK(least_of("0::/\n", "\n - \n1 2 - cgroup2\n1 2 3 / /v2/pod - tmpfs\n") == 0);
    CHECK(least_of("1:cpu:/\n", "1 2 3 / /v1/box - cgroup") == 0);
    for (size_t i = 0; i < WEFT_COUNT_OF(texts); i++) {
        put("odd/cpu.max", texts[i]);
        CHECK_EQ(quotas_of("0::/\n", V2("/", "/odd")).each[0].cgroup, 0);
    }
}

/* The CPU share of the first of two ranks. */
static double share_of(weft_quotas first, weft_quotas second)
{
    const weft_cpus ranks[] = {{.quotas = first}, {.quotas = second}};
    weft_cpu_sharing sharing = {&ranks[0]};

    weft_cpu_sharing_add(&sharing, &ranks[0]);
    weft_cpu_sharing_add(&sharing, &ranks[1]);
    return weft_cpu_sharing_quota(&sharing);
}

static void a_quota_is_shared_by_the_ranks_below_it(weft_test *t)
{
    const weft_quotas a = quotas_of("0::/pod/a\n", V2("/", "/v2"));
    const weft_quotas b = quotas_of("0::/pod/b\n", V2("/", "/v2"));
    const weft_quotas none = quotas_of("0::/free\n", V2("/", "/v2"));

    (void)t;
    CHECK(share_of(a, a) == 1);
    CHECK(share_of(a, b) == 1.5);
    CHECK(share_of(a, none) == 2);
    CHECK(isinf(share_of(none, a)));
}

/* ---- Under support/quota.sh */

static _Thread_local int yields;

/* Takes the place of the C library's. */
int sched_yield(void)
{
    yields++;
    return (int)syscall(SYS_sched_yield);
}

static weft_poll poll_twice(void *polls)
{
    return ++*(int *)polls == 2 ? WEFT_POLL_DONE : WEFT_POLL_IDLE;
}

static void ranks_spin_only_with_a_cpu_each(weft_test *t)
{
    weft_eventcount eventcount = {0};
    cpu_set_t mask;

    CHECK(sched_getaffinity(0, sizeof mask, &mask) == 0);
    yields = 0;
    CHECK_OK(weft_wait(&(weft_waiter){
        .poll = poll_twice, .context = &(int){0}, .eventcount = &eventcount, .for_peer = true}));
    CHECK_EQ(yields, t->parameter < 2000 || CPU_COUNT(&mask) < 2);
}

#ifdef _OPENMP
static size_t threads_for(int64_t given)
{
    size_t threads;

    CHECK_OK(weft_threads_read(given, &threads));
    return threads;
}

static void default_threads_fit_the_share(weft_test *t)
{
    omp_set_num_threads(64); /* as on a machine with that many CPUs */
    CHECK_EQ(threads_for(0), t->parameter / 1000);
    CHECK_OK(weft_group_create(&t->options, &t->group));
    CHECK_EQ(threads_for(0), weft_max(1, t->parameter / 2000));
    CHECK_EQ(threads_for(9), 9);
    setenv("OMP_NUM_THREADS", "64", true);
    CHECK_EQ(threads_for(0), 64);
}
#endif

int main(void)
{
    const uint64_t millicpus = test_setting("WEFT_TEST_QUOTA", 0);

    if (millicpus != 0) {
        RUN(ranks_spin_only_with_a_cpu_each, 2, .parameter = millicpus, .processes = true);
#ifdef _OPENMP
        RUN(default_threads_fit_the_share, 2, .parameter = millicpus, .processes = true,
            .no_group = true);
#endif
        return test_finish();
    }
    CHECK(mkdtemp(root));
    make_cgroups();
    RUN(the_least_of_a_cgroup_and_its_parents_counts, 1, .no_group = true);
    RUN(v1_counts_where_it_has_the_controller, 1, .no_group = true);
    RUN(a_container_sees_its_own_quota, 1, .no_group = true);
    RUN(what_cannot_be_read_is_no_quota, 1, .no_group = true);
    RUN(a_quota_is_shared_by_the_ranks_below_it, 1, .no_group = true);
    CHECK(nftw(root, remove_entry, 16, FTW_DEPTH | FTW_PHYS) == 0);
    return test_finish();
}
