#include "bootstrap/store/launch.h"

#include "base/error.h"
#include "base/numbers.h"
#include "base/settings.h"
#include "net/interface.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Below the ports that Linux hands out by itself. */
enum { FIRST_SLURM_PORT = 20000, SLURM_PORTS = 10000 };

static weft_status read_identity(const weft_group_options *options, weft_launch *launch)
{
    if (options->ranks == 0)
        return weft_launcher_read(&launch->rank, &launch->size);
    if (options->ranks < 1 || options->ranks > WEFT_MAX_RANKS)
        return weft_fail(WEFT_ERR_INVALID, "ranks is %d, but a group has from 1 to %d",
                         options->ranks, WEFT_MAX_RANKS);
    if (options->rank < 0 || options->rank >= options->ranks)
        return weft_fail(WEFT_ERR_INVALID, "rank is %d, but must be from 0 to %d", options->rank,
                         options->ranks - 1);
    launch->rank = options->rank;
    launch->size = options->ranks;
    return WEFT_OK;
}

/* ---- Agreeing on the key */

static const char first_secret_entry[] = "weft-secret";

static weft_status agree_in_scope(void *context, const char *name, char *value, size_t capacity)
{
    const weft_launch *launch = context;
    const weft_text scoped =
        weft_format("%s-%s", name, weft_secret_name(&launch->job.secret).chars);
    return weft_store_agree(&launch->shared, scoped.chars, value, capacity);
}

/* Leaves a trace for the processes that have another secret, to explain their timeouts. */
static weft_status announce_secret(weft_launch *launch)
{
    const weft_text own = weft_secret_name(&launch->job.secret);
    char first[32], yes[sizeof first] = "yes";

    if (launch->client.is_connected) /* to rank 0's store, which lets no such process in */
        return WEFT_OK;
    memcpy(first, own.chars, sizeof first);
    WEFT_TRY(weft_store_agree(&launch->shared, first_secret_entry, first, sizeof first));
    return strcmp(first, own.chars) == 0
               ? WEFT_OK
               : weft_store_agree(&launch->shared, WEFT_TURNED_AWAY_ENTRY, yes, sizeof yes);
}

static weft_status agree_in(weft_store store, weft_launch *launch)
{
    launch->shared = store;
    launch->store = launch->job.is_set ? (weft_store){agree_in_scope, launch} : store;
    WEFT_TRY(weft_key_agree(&launch->store, &launch->key));
    if (!launch->job.is_set)
        return WEFT_OK;
    launch->key.secret = launch->job.secret;
    return announce_secret(launch);
}

/* Only the user can read the directory, so the key there is a secret already. */
static weft_status agree_in_directory(const char *directory, const char *source,
                                      weft_launch *launch)
{
    WEFT_TRY(weft_job_secret_try_key(&launch->job, false));
    return weft_in(source, agree_in(weft_directory_store(directory), launch));
}

/* A name that is loopback here is this host's real address to the others, so the store listens on
 * both. For "localhost" the launcher must show a second host, since one host must open no port. */
static weft_status host_store(weft_launch *launch)
{
    const weft_sockaddr *given = &launch->client.server;
    const weft_secret *secret = &launch->job.secret;
    const bool has_other_name =
        weft_name_is_local_alias(launch->route_host, given) ||
        (strcmp(launch->route_host, "localhost") == 0 && weft_launcher_spans_hosts(launch->size));
    weft_interface interface;

    WEFT_TRY(weft_store_server_start(*given, secret, &launch->servers[0]));
    if (launch->servers[0] && has_other_name && weft_interface_choose(NULL, &interface) == WEFT_OK)
        WEFT_TRY(
            weft_store_server_start(weft_sockaddr_at(interface.address, weft_sockaddr_port(given)),
                                    secret, &launch->servers[1]));
    launch->is_confined =
        launch->servers[0] && !launch->servers[1] && weft_sockaddr_is_loopback(given);
    return WEFT_OK;
}

/* The store is at `port` of `route_host`, where the rank that `serves` hosts it unless torchrun
 * does. With torchrun's store, the ranks of one host open no port, and can do without a secret. */
static weft_status agree_by_tcp(int port, bool serves, const char *source,
                                const weft_group_options *options, weft_launch *launch)
{
    const char *agent = weft_setting("TORCHELASTIC_USE_AGENT_STORE");

    WEFT_TRY(
        weft_in(source, weft_sockaddr_await(launch->route_host, port, launch->client.timeout_ms,
                                            &launch->client.server)));
    launch->client.host = launch->route_host;
    launch->client.is_pytorchs = !options->started_apart && agent && strcmp(agent, "True") == 0;
    WEFT_TRY(weft_job_secret_find(&launch->job, options, launch->size, &launch->secret_error));
    launch->client.job = &launch->job;
    if (!launch->client.is_pytorchs)
        WEFT_TRY(weft_error_raise(&launch->secret_error));
    if (serves && !launch->client.is_pytorchs)
        WEFT_TRY(host_store(launch));
    return agree_in(weft_tcp_store(&launch->client), launch);
}

/* Steps that run at once on one host must not share a port. */
static int64_t port_of_slurm_step(void)
{
    const char *job = weft_setting("SLURM_JOB_ID"), *step = weft_setting("SLURM_STEP_ID");

    if (!job || !step)
        return 0;
    return FIRST_SLURM_PORT + (int64_t)(weft_hash_text(weft_hash_text(0, job), step) % SLURM_PORTS);
}

/* Slurm sorts a step's nodes, so in a heterogeneous job or an arbitrary distribution rank 0 may not
 * be on the first. That node's first task serves. */
static bool serves_at_master(const weft_group_options *options, const weft_launch *launch)
{
    const char *node = weft_setting("SLURMD_NODENAME"), *task = weft_setting("SLURM_LOCALID");

    if (!node || !task || options->ranks != 0 || weft_setting("MASTER_ADDR") ||
        !weft_launcher_is_srun())
        return launch->rank == 0;
    return strcmp(node, launch->route_host) == 0 && strcmp(task, "0") == 0;
}

static weft_status agree_at_master(const weft_group_options *options, weft_launch *launch)
{
    int64_t port = port_of_slurm_step();

    WEFT_TRY(weft_setting_number("MASTER_PORT", 1, UINT16_MAX, &port));
    if (port == 0)
        return weft_fail(WEFT_ERR_INVALID, "MASTER_ADDR is set, so MASTER_PORT must be too");
    return agree_by_tcp((int)port, serves_at_master(options, launch),
                        weft_setting("MASTER_ADDR") ? "MASTER_ADDR" : "SLURM_STEP_NODELIST",
                        options, launch);
}

/* The first host of a list such as "rack[1-2]-node[07-09,12],login". */
static void take_first_host(const char *list, char *host, size_t capacity)
{
    size_t length = 0;

    for (bool in_range = false; *list && *list != ',' && length + 1 < capacity;) {
        if (*list == '[' || *list == ']')
            in_range = *list == '[';
        else
            host[length++] = *list;
        list++;
        if (in_range && (*list == '-' || *list == ','))
            list += strcspn(list, "]");
    }
    host[length] = '\0';
}

/* Open MPI makes a directory for each job on each host, and removes it afterwards. */
static const char *directory_of_mpirun(void)
{
    const char *here = getenv("OMPI_COMM_WORLD_LOCAL_SIZE"), *all = getenv("OMPI_COMM_WORLD_SIZE");
    return here && all && strcmp(here, all) == 0 ? weft_setting("PMIX_SERVER_TMPDIR") : NULL;
}

/* Whether WEFT_KEY also gives the bootstrap's address, which works only on one host. */
static bool bootstraps_from_key(const weft_group_options *options, const weft_launch *launch)
{
    const char *master = weft_setting("MASTER_ADDR");

    if (!weft_setting("WEFT_KEY"))
        return false;
    if (weft_setting("WEFT_RUN_ID"))
        return true;
    if (master)
        return (strcmp(master, "127.0.0.1") == 0 || strcmp(master, "localhost") == 0) &&
               weft_setting("WEFT_SIZE") && !options->host_label &&
               !weft_setting("WEFT_HOST_LABEL") && !weft_launcher_spans_hosts(launch->size);
    return !weft_is_within_launch("SLURM_STEP_NUM_TASKS", options, launch->size) &&
           !(directory_of_mpirun() &&
             weft_is_within_launch("OMPI_COMM_WORLD_SIZE", options, launch->size));
}

/* A user's jobs may share a key, so whatever else tells them apart is part of the address. */
static weft_status use_key_as_address(weft_launch *launch)
{
    const char *id = weft_setting("WEFT_RUN_ID"), *run = id ? id : weft_setting("MASTER_PORT");

    launch->is_confined = !id && weft_setting("MASTER_ADDR");
    WEFT_TRY(weft_secret_parse(weft_setting("WEFT_KEY"), "WEFT_KEY", &launch->key.secret));
    launch->key.address = weft_hash_text(weft_secret_digest(&launch->key.secret), run ? run : "");
    return WEFT_OK;
}

/* `place` is tcp://HOST:PORT or a directory. */
static weft_status agree_at(const char *place, const char *source,
                            const weft_group_options *options, weft_launch *launch)
{
    static const char scheme[] = "tcp://";
    int port;

    if (strncmp(place, scheme, strlen(scheme)) != 0)
        return agree_in_directory(place, source, launch);
    WEFT_TRY(
        weft_in(source, weft_sockaddr_split(place + strlen(scheme), launch->route_host, &port)));
    return agree_by_tcp(port, launch->rank == 0, source, options, launch);
}

static weft_status agree_as_launched(const weft_group_options *options, weft_launch *launch)
{
    if (weft_setting("WEFT_STORE"))
        return agree_at(weft_setting("WEFT_STORE"), "WEFT_STORE", options, launch);
    if (bootstraps_from_key(options, launch))
        return use_key_as_address(launch);
    if (launch->size == 1)
        return weft_random(&launch->key, sizeof launch->key);
    if (!weft_setting("MASTER_ADDR") && directory_of_mpirun())
        return agree_in_directory(directory_of_mpirun(), "PMIX_SERVER_TMPDIR", launch);
    if (launch->route_host[0] != '\0')
        return agree_at_master(options, launch);
    return weft_fail(WEFT_ERR_INVALID,
                     "this is rank %d of %d, with no way to find the others: start the job with "
                     "`weft run`, or set WEFT_STORE to tcp://HOST:PORT on rank 0's host, or to a "
                     "directory that they all see",
                     launch->rank, launch->size);
}

weft_status weft_launch_open(const weft_group_options *options, const weft_secret *inherited,
                             weft_launch *launch)
{
    memset(launch, 0, sizeof *launch);
    WEFT_TRY(read_identity(options, launch));
    /* A bad value is reported later, when the other ranks can be told. */
    weft_setting_timeout(options->timeout_ms, &launch->client.timeout_ms);
    if (weft_setting("MASTER_ADDR"))
        snprintf(launch->route_host, sizeof launch->route_host, "%s", weft_setting("MASTER_ADDR"));
    else if (weft_setting("SLURM_STEP_NODELIST"))
        take_first_host(weft_setting("SLURM_STEP_NODELIST"), launch->route_host,
                        sizeof launch->route_host);
    if (inherited)
        weft_job_secret_take(&launch->job, inherited, "the job's first group");

    if (options->store) {
        WEFT_TRY(weft_job_secret_try_key(
            &launch->job, weft_is_within_launch("WEFT_SIZE", options, launch->size)));
        return agree_in(*options->store, launch);
    }
    if (options->directory)
        return agree_at(options->directory, options->started_apart ? "address" : "directory",
                        options, launch);
    if (options->started_apart)
        return weft_fail(WEFT_ERR_INVALID, "started_apart needs a store or a directory");
    return agree_as_launched(options, launch);
}

static bool has_rejected_a_process(const weft_launch *launch)
{
    const char *const traces[] = {WEFT_TURNED_AWAY_ENTRY,
                                  launch->job.is_set ? WEFT_KEY_ENTRY : first_secret_entry};
    char value[2 * WEFT_SECRET_TEXT_BYTES] = "";
    weft_status status = WEFT_OK;

    const weft_error kept = weft_error_capture(WEFT_ERR_TIMEOUT);
    for (size_t i = 0; i < WEFT_COUNT_OF(traces) && status == WEFT_OK && !*value; i++)
        status = weft_store_agree(&launch->shared, traces[i], value, sizeof value);
    weft_error_raise(&kept);
    return status == WEFT_OK && *value;
}

void weft_launch_close(weft_launch *launch, weft_status status)
{
    enum { LINGER_MICROSECONDS = 300000 };

    /* Without an address, the store itself has timed out. */
    if (status == WEFT_ERR_TIMEOUT && launch->shared.agree && launch->key.address != 0 &&
        has_rejected_a_process(launch)) {
        weft_report_turned_away(status);
        if (launch->servers[0]) /* the other ranks are about to ask too */
            usleep(LINGER_MICROSECONDS);
    } else if (status == WEFT_ERR_TIMEOUT && launch->is_confined) {
        weft_describe("%s. No other host can join, because %s is loopback: if the job has several, "
                      "give this rank the address that they use",
                      weft_last_error(), launch->route_host);
    }
    weft_store_client_close(&launch->client);
    for (size_t i = 0; i < WEFT_COUNT_OF(launch->servers); i++)
        weft_store_server_stop(launch->servers[i]);
}
