#include "run/limits.h"

#include "base/numbers.h"

#include <dirent.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { OWN_PROCESSES = 2, OWN_FILES = 16 };

static long kernel_limit(const char *name)
{
    FILE *file = fopen(weft_format("/proc/sys/kernel/%s", name).chars, "re");
    char line[32];

    if (!file)
        return LONG_MAX;
    const long limit = fgets(line, sizeof line, file) ? strtol(line, NULL, 10) : LONG_MAX;
    fclose(file);
    return limit;
}

/* Linux does not hold root to it. */
static long user_limit(void)
{
    struct rlimit limit;
    return getuid() == 0 || getrlimit(RLIMIT_NPROC, &limit) != 0 || limit.rlim_cur > LONG_MAX
               ? LONG_MAX
               : (long)limit.rlim_cur;
}

typedef struct process_limit {
    const char *name;
    long value;
} process_limit;

static process_limit lowest_limit(void)
{
    const process_limit limits[] = {{"ulimit -u", user_limit()},
                                    {"kernel.pid_max", kernel_limit("pid_max")},
                                    {"kernel.threads-max", kernel_limit("threads-max")}};
    process_limit lowest = limits[0];

    for (size_t i = 1; i < WEFT_COUNT_OF(limits); i++)
        lowest = limits[i].value < lowest.value ? limits[i] : lowest;
    return lowest;
}

weft_status cli_limits_check_processes(int ranks)
{
    const process_limit limit = lowest_limit();

    if (ranks + OWN_PROCESSES <= limit.value)
        return WEFT_OK;
    return weft_fail(WEFT_ERR_RESOURCE, "%d ranks need at least %d processes: raise %s from %ld",
                     ranks, ranks + OWN_PROCESSES, limit.name, limit.value);
}

weft_text cli_limits_explain_fork(void)
{
    const process_limit limit = lowest_limit();
    return weft_format(
        "too many processes and threads: raise %s from %ld, or the cgroup's pids.max", limit.name,
        limit.value);
}

static rlim_t count_open_files(void)
{
    DIR *files = opendir("/proc/self/fd");
    rlim_t count = 0;

    if (!files)
        return 0;
    for (const struct dirent *entry; (entry = readdir(files));)
        count += entry->d_name[0] != '.';
    closedir(files);
    return count;
}

weft_status cli_limits_reserve_files(int ranks, int each, struct rlimit *original)
{
    const rlim_t needed = count_open_files() + OWN_FILES + (rlim_t)ranks * (rlim_t)each;

    if (getrlimit(RLIMIT_NOFILE, original) != 0)
        return weft_fail_errno("cannot read the limit on open files");
    if (needed <= original->rlim_cur ||
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){needed, original->rlim_max}) == 0)
        return WEFT_OK;
    return weft_fail(WEFT_ERR_RESOURCE,
                     "--tag-output needs %zu open files for %d ranks: raise ulimit -Hn from %zu%s",
                     (size_t)needed, ranks, (size_t)original->rlim_max,
                     each > 1 ? ", or add 2>&1 to need half as many" : "");
}
