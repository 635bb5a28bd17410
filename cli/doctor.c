/* `weft doctor`: checks the machine, the libraries and the settings, and runs a self-test. */
#include "doctor.h"
#include "commands.h"
#include "options.h"
#include "run/cores.h"
#include "run/job.h"

#include "api/internal.h"
#include "backend/select.h"
#include "base/quota.h"
#include "base/recorder.h"
#include "base/settings.h"
#include "bootstrap/store/job_secret.h"
#include "bootstrap/store/launch.h"
#include "net/interface.h"
#include "transport/transport.h"

#include <weft/weft.h>

#include <fcntl.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/sysinfo.h>
#include <unistd.h>

static const char usage[] =
    "usage: weft doctor\n"
    "\n"
    "Shows what weft finds here, tests it on 2 ranks, and says how to mend what is wrong.\n";

/* The bootstrap root holds up to half of these descriptors. */
enum { ENOUGH_DESCRIPTORS = 128, SELF_TEST_TIMEOUT_MS = 10000 };

static bool check_isa(void)
{
    weft_text text = {""};
    const char *name;

    if (weft_isa(&name) != WEFT_OK)
        return doctor_problem("instruction set", weft_last_error(), "unset WEFT_ISA");
    weft_text_add(&text, "%s (this CPU runs", name);
    for (size_t i = 0; weft_isa_available(i); i++)
        weft_text_add(&text, "%s %s", i > 0 ? "," : "", weft_isa_available(i));
    weft_text_add(&text, ")");
    doctor_show("instruction set", text.chars);
    return true;
}

static void show_authentication(void)
{
    weft_text text = {""};
    const char *version;

    if (weft_hmac_load(&version) == WEFT_OK)
        weft_text_add(&text, "HMAC-SHA-256 at weft's ports, by libgcrypt %s", version);
    else
        weft_text_add(&text, "%s", weft_last_error());
    doctor_show("authentication", text.chars);
}

static bool check_backend(void)
{
    weft_interface interface;
    weft_text text = {""};
    const char *wanted, *version;

    if (weft_backend_choose(NULL, &wanted) != WEFT_OK)
        return doctor_problem("back ends", weft_last_error(), "unset WEFT_BACKEND");
    if (weft_network->load(&version) != WEFT_OK) {
        if (wanted && strcmp(wanted, "shm") != 0)
            return doctor_problem("back ends", weft_last_error(), "do so, or unset WEFT_BACKEND");
        weft_text_add(&text, "shm, for the ranks of one host; %s", weft_last_error());
        doctor_show("back ends", text.chars);
        return true;
    }
    weft_text_add(&text, "shm, for the ranks of one host; hosts and ucx, over UCX %s", version);
    doctor_show("back ends", text.chars);
    show_authentication();

    const weft_status status = weft_interface_choose(weft_setting("MASTER_ADDR"), &interface);
    if (status != WEFT_OK && weft_setting("WEFT_INTERFACE"))
        return doctor_problem("network", weft_last_error(), "choose one that `ip address` lists");
    text.chars[0] = '\0';
    if (status == WEFT_OK)
        weft_text_add(&text, "%s, for jobs on several hosts; WEFT_INTERFACE chooses another",
                      interface.name);
    doctor_show("network", status == WEFT_OK ? text.chars : weft_last_error());
    return true;
}

static bool check_secret(void)
{
    const char *key = weft_setting("WEFT_KEY");
    weft_text path = {""}, text = {""};
    weft_secret secret;
    const weft_status status = key ? weft_secret_parse(key, "WEFT_KEY", &secret)
                                   : weft_secret_read_home(false, &secret, &path);

    if (status == WEFT_ERR_INVALID)
        return doctor_problem("secret", weft_last_error(), "do so, on every host");
    weft_text_add(&text, "for ranks that meet at a port: %s",
                  key                 ? "WEFT_KEY"
                  : status == WEFT_OK ? path.chars
                                      : weft_last_error());
    doctor_show("secret", text.chars);
    return true;
}

static void show_machine(void)
{
    struct sysinfo machine = {0};
    weft_text cpus = {""}, quota = {""}, memory = {""};
    cli_cores cores;

    cli_cores_find(&cores);
    weft_text_add(&cpus,
                  "%d, with %d hardware thread%s; more ranks than that will work, more slowly",
                  cores.core_count, cores.cpu_count, cores.cpu_count == 1 ? "" : "s");
    doctor_show("cores", cpus.chars);
    if (isfinite(weft_quota_cpus())) {
        weft_text_add(&quota, "%g CPUs, by this process's cgroup", weft_quota_cpus());
        doctor_show("CPU quota", quota.chars);
    }
#ifdef _OPENMP
    doctor_show("threads", "OpenMP");
#else
    doctor_show("threads",
                "one a rank; for more, install OpenMP (Debian: libomp-dev) and build again");
#endif
    sysinfo(&machine);
    weft_text_add(&memory, "%.1f GiB; the size of /dev/shm does not matter",
                  (double)machine.totalram * machine.mem_unit / 0x1p30);
    doctor_show("memory", memory.chars);
}

static bool check_limit(const char *topic, int resource, uint64_t enough, const char *remedy)
{
    struct rlimit limit = {RLIM_INFINITY, RLIM_INFINITY};
    weft_text text = {""};

    getrlimit(resource, &limit);
    if (limit.rlim_cur == RLIM_INFINITY)
        weft_text_add(&text, "unlimited");
    else
        weft_text_add(&text, "%" PRIu64, (uint64_t)limit.rlim_cur);
    if (limit.rlim_cur >= enough) {
        doctor_show(topic, text.chars);
        return true;
    }
    weft_text_add(&text, ", but weft may need %" PRIu64, enough);
    return doctor_problem(topic, text.chars, remedy);
}

static bool check_limits(void)
{
    const uint64_t enough_bytes = UINT64_C(1) << 30;
    weft_text text = {""};
    bool healthy =
        check_limit("descriptors", RLIMIT_NOFILE, ENOUGH_DESCRIPTORS, "run `ulimit -n 1024`");

    healthy &= check_limit("address space", RLIMIT_AS, enough_bytes, "run `ulimit -v unlimited`");
    healthy &= check_limit("file size", RLIMIT_FSIZE, enough_bytes, "run `ulimit -f unlimited`");
    weft_text_add(
        &text,
        "%d ranks a group, %d on a host, %d entries a stream, %d unfinished sends and receives",
        WEFT_MAX_RANKS, WEFT_MAX_LOCAL_RANKS, WEFT_MAX_QUEUED, WEFT_MAX_TRANSFERS);
    doctor_show("weft's limits", text.chars);
    return healthy;
}

static bool check_settings(void)
{
    uint64_t timeout_ms;
    weft_text text = {""};
    int rank, size;
    const char *kernels;
    weft_switch one_copy;
    bool flag;

    if (weft_launcher_read(&rank, &size) != WEFT_OK ||
        weft_setting_timeout(0, &timeout_ms) != WEFT_OK ||
        weft_setting_flag("WEFT_HIGH_PRIORITY", &flag) != WEFT_OK ||
        weft_setting_flag("WEFT_COMPARE_FIRST", &flag) != WEFT_OK ||
        weft_setting_switch("WEFT_ONE_COPY", &one_copy) != WEFT_OK ||
        weft_bfloat16_kernels(NULL, &kernels) != WEFT_OK || weft_trace_check_setting() != WEFT_OK)
        return doctor_problem("settings", weft_last_error(), "correct that variable, or unset it");
    weft_text_add(&text, "timeout %g s; %s", (double)timeout_ms / 1000,
                  weft_setting("WEFT_TRACE") ? "a failure writes a trace to WEFT_TRACE"
                                             : "set WEFT_TRACE to get a trace of a failure");
    doctor_show("settings", text.chars);
    doctor_show("bfloat16 kernels", kernels);
    return true;
}

/* The benchmark checks every result, so a short run serves as the self-test. */
static bool self_test(void)
{
    char *arguments[] = {"bench", "--max-bytes=1M", "--factor=256", "--length=200", "--repeats=1"};
    weft_text timeout = {""};

    weft_text_add(&timeout, "%d", SELF_TEST_TIMEOUT_MS);
    setenv("WEFT_TIMEOUT_MS", timeout.chars, true);
    fflush(stdout);
    const int output = fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 0),
              nothing = open("/dev/null", O_WRONLY | O_CLOEXEC);
    const bool quiet = output >= 0 && nothing >= 0 && dup2(nothing, STDOUT_FILENO) >= 0;
    const int status = cli_job_run_self(2, WEFT_COUNT_OF(arguments), arguments);
    if (quiet)
        dup2(output, STDOUT_FILENO);
    if (status != 0)
        return doctor_problem(
            "self-test", "it failed, for the reason printed above",
            "see to the problems above; in a sandbox, allow memfd_create, futex and Unix sockets");
    doctor_show("self-test", "passed: the collectives and attention on 2 ranks");
    return true;
}

static bool check_accelerator(void)
{
    const weft_ccl_ops *named;
    int count;

    if (weft_vendor_read_setting(&named) != WEFT_OK)
        return doctor_problem("accelerator", weft_last_error(), "correct it, or unset it");
    if (named && named->device->start(&count) != WEFT_OK)
        return doctor_problem(
            "accelerator",
            weft_format("WEFT_ACCELERATOR chooses %ss, but there are none", named->device->noun)
                .chars,
            "unset it, or make them visible; on Ascend, source CANN's set_env.sh");
    if (named)
        doctor_show("accelerator",
                    weft_format("%ss, as WEFT_ACCELERATOR says", named->device->noun).chars);
    return true;
}

int cli_doctor(int argc, char **argv)
{
    if (argc == 2 && strcmp(argv[1], DOCTOR_PROBE_OPTION) == 0)
        return doctor_run_probe_rank();
    if (argc > 1) {
        const bool asked = strcmp(argv[1], "--help") == 0 || strcmp(argv[1], "-h") == 0;
        fputs(usage, asked ? stdout : stderr);
        return asked ? EXIT_SUCCESS : EXIT_USAGE;
    }
    doctor_show("version", weft_version());
    bool healthy = check_isa();
    healthy &= check_backend();
    healthy &= check_secret();
    show_machine();
    healthy &= doctor_check_gpus();
    healthy &= doctor_check_npus();
    healthy &= check_accelerator();
    healthy &= check_limits();
    healthy &= check_settings();
    healthy &= self_test() && doctor_show_tuning();
    return healthy ? EXIT_SUCCESS : EXIT_FAILURE;
}
