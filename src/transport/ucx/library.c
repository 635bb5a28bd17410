#include "transport/ucx/library.h"

#include "base/numbers.h"
#include "base/process.h"
#include "base/settings.h"

#include <ucs/debug/log_def.h>

#include <glob.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OLDEST_MINOR = 13 };

struct weft_ucx weft_ucx;

static pthread_once_t once = PTHREAD_ONCE_INIT;
static weft_error load_failure;
static __typeof__(ucs_log_push_handler) *push_handler;
static bool is_verbose, prefixes_transports;

static _Thread_local bool captures_log;
static _Thread_local weft_text last_log;

static int workers; /* of this process; under the process lock */
static unsigned workers_generation;

static ucs_log_func_rc_t capture_log(const char *file, unsigned line, const char *function,
                                     ucs_log_level_t level,
                                     const ucs_log_component_config_t *component,
                                     const char *format, va_list arguments)
{
    (void)file, (void)line, (void)function, (void)component;
    if (!captures_log || level == UCS_LOG_LEVEL_FATAL)
        return UCS_LOG_FUNC_RC_CONTINUE;
    vsnprintf(last_log.chars, sizeof last_log.chars, format, arguments);
    return UCS_LOG_FUNC_RC_STOP;
}

void weft_ucx_capture_log(void)
{
    captures_log = !is_verbose;
}

weft_status weft_ucx_fail(const char *doing, ucs_status_t status)
{
    const weft_text logged = last_log;

    last_log.chars[0] = '\0';
    return weft_fail(status == UCS_ERR_NO_MEMORY ? WEFT_ERR_RESOURCE : WEFT_ERR_SYSTEM,
                     "UCX cannot %s: %s%s%s", doing, weft_ucx.ucs_status_string(status),
                     logged.chars[0] != '\0' ? ": " : "", logged.chars);
}

/* On loading, UCX takes these signals for its debugger. They stay the program's. */
static weft_status open_library(const char *file)
{
#define SYMBOL(name) WEFT_SYMBOL(weft_ucx, name)
    static const weft_symbol symbols[] = {{"ucs_log_push_handler", (void *)&push_handler},
                                          WEFT_UCX_FUNCTIONS(SYMBOL)};
    static const int signals[] = {SIGHUP, SIGILL, SIGBUS, SIGFPE, SIGSEGV};
    struct sigaction actions[WEFT_COUNT_OF(signals)];

    for (size_t i = 0; i < WEFT_COUNT_OF(signals); i++)
        sigaction(signals[i], NULL, &actions[i]);
    const weft_status status = weft_library_load(file, symbols, WEFT_COUNT_OF(symbols));
    for (size_t i = 0; i < WEFT_COUNT_OF(signals); i++)
        sigaction(signals[i], &actions[i], NULL);
    return status;
}

static weft_status load(void)
{
    const char *given = weft_setting("WEFT_UCX_LIBRARY");
    unsigned major, minor, release;

    if (open_library(given ? given : "libucp.so.0") != WEFT_OK)
        return weft_fail(WEFT_ERR_SYSTEM,
                         "a group across hosts needs UCX 1.%d or later: install libucx0 (Debian, "
                         "Ubuntu), ucx (Fedora, conda-forge), or name its libucp.so.0 in "
                         "WEFT_UCX_LIBRARY (%s)",
                         OLDEST_MINOR, weft_last_error());
    weft_ucx.ucp_get_version(&major, &minor, &release);
    if (major == 1 && minor < OLDEST_MINOR)
        return weft_fail(WEFT_ERR_SYSTEM, "UCX is %u.%u, but weft needs 1.%d or later", major,
                         minor, OLDEST_MINOR);
    prefixes_transports = major > 1 || minor > 17;
    is_verbose = getenv("UCX_LOG_LEVEL") != NULL;
    push_handler(capture_log);
    return WEFT_OK;
}

static void load_once(void)
{
    weft_error_keep(&load_failure, load());
}

weft_status weft_ucx_load(const char **version)
{
    pthread_once(&once, load_once);
    WEFT_TRY(weft_error_raise(&load_failure));
    if (version)
        *version = weft_ucx.ucp_get_version_string();
    return WEFT_OK;
}

/* Adds ",mlx5_0:1" for each port of each InfiniBand or RoCE adapter. */
static bool add_rdma_ports(weft_text *devices)
{
    glob_t ports;
    char adapter[64], port[8];

    if (glob("/sys/class/infiniband/*/ports/*", 0, NULL, &ports) != 0)
        return false;
    for (size_t i = 0; i < ports.gl_pathc; i++)
        if (sscanf(ports.gl_pathv[i], "/sys/class/infiniband/%63[^/]/ports/%7s", adapter, port) ==
            2)
            weft_text_add(devices, ",%s:%s", adapter, port);
    globfree(&ports);
    return true;
}

static void set_default(ucp_config_t *config, const char *name, const char *value)
{
    static const char tcp[] = "TCP_";
    const weft_text variable = weft_format("UCX_%s", name);
    if (!prefixes_transports && strncmp(name, tcp, strlen(tcp)) == 0)
        name += strlen(tcp);
    if (!getenv(variable.chars))
        weft_ucx.ucp_config_modify(config, name, value);
}

static void configure(ucp_config_t *config, const weft_interface *interface)
{
    weft_text devices = weft_format("%s", interface->name);
    const bool rdma = !weft_sockaddr_is_loopback(&interface->address) && add_rdma_ports(&devices);

    set_default(config, "NET_DEVICES", devices.chars);
    set_default(config, "TLS", rdma ? "ib,tcp" : "tcp");
    /* Each segment costs two system calls, and the default for sending is 8 KiB. */
    const weft_text segment = weft_format("%d", WEFT_TRANSPORT_MESSAGE_BYTES + 1024);
    set_default(config, "TCP_TX_SEG_SIZE", segment.chars);
    set_default(config, "TCP_RX_SEG_SIZE", segment.chars);
    /* A blocking connect to a host that is cut off would outlast the group's timeout. */
    set_default(config, "TCP_CONN_NB", "y");
    /* This would begin UCX's handshake before ucx.c has made that safe. */
    weft_ucx.ucp_config_modify(config, "RESOLVE_REMOTE_EP_ID", "off");
    /* One rail keeps eager messages in order. */
    weft_ucx.ucp_config_modify(config, "MAX_EAGER_RAILS", "1");
}

/* A forked child has no copy of UCX's thread, but shares that thread's descriptors with its parent.
 */
static weft_status count_worker(int change)
{
    weft_process_lock();
    const bool inherited = workers > 0 && workers_generation != weft_process_generation();
    if (!inherited) {
        workers += change;
        workers_generation = weft_process_generation();
    }
    weft_process_unlock();
    if (inherited)
        return weft_fail(WEFT_ERR_FORKED, "UCX does not work in the fork of a process that uses "
                                          "it: start this process with spawn or exec");
    return WEFT_OK;
}

static ucs_status_t create_context(weft_transport_context *context)
{
    /* weft sends no tags, but only with that feature does UCX skip the transports that cannot wake
     * a sleeper, such as those of Amazon's EFA. The groups' workers run on different threads. */
    const ucp_params_t params = {.field_mask =
                                     UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
                                 .features = UCP_FEATURE_AM | UCP_FEATURE_WAKEUP | UCP_FEATURE_TAG,
                                 .mt_workers_shared = 1};
    ucp_config_t *config;
    ucp_context_h handle = NULL;
    ucs_status_t status = weft_ucx.ucp_config_read(NULL, NULL, &config);

    if (status != UCS_OK)
        return status;
    configure(config, &context->interface);
    /* The oldest API version, so that a library older than the headers accepts the call. */
    status = weft_ucx.ucp_init_version(1, OLDEST_MINOR, &params, config, &handle);
    weft_ucx.ucp_config_release(config);
    context->handle = handle;
    return status;
}

weft_status weft_ucx_context_retain(weft_transport_context *context)
{
    WEFT_TRY(weft_ucx_load(NULL));
    WEFT_TRY(count_worker(1));
    weft_ucx_capture_log();
    pthread_mutex_lock(&context->lock);
    const ucs_status_t status = context->users > 0 ? UCS_OK : create_context(context);
    context->users += status == UCS_OK;
    pthread_mutex_unlock(&context->lock);
    if (status == UCS_OK)
        return WEFT_OK;
    count_worker(-1);
    return weft_ucx_fail("start", status);
}

void weft_ucx_context_release(weft_transport_context *context)
{
    pthread_mutex_lock(&context->lock);
    if (--context->users == 0)
        weft_ucx.ucp_cleanup(context->handle);
    pthread_mutex_unlock(&context->lock);
    count_worker(-1);
}
