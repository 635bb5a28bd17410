#include "store/launch.h"

#include "base/error.h"
#include "base/numbers.h"
#include "base/settings.h"
#include "store/directory.h"
#include "store/place.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* A job of several ranks must never pass for several jobs of one, so know every launcher. */
static const struct {
    const char *rank, *size;
} launchers[] = {
    {"WEFT_RANK", "WEFT_SIZE"},
    {"RANK", "WORLD_SIZE"},
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
    {"PMI_RANK", "PMI_SIZE"},
    {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"},
};

/* Below the ports that Linux hands out by itself. */
enum { FIRST_SLURM_PORT = 20000, SLURM_PORTS = 10000 };

bool weft_launch_is_launched(void)
{
    for (size_t i = 0; i < WEFT_COUNT_OF(launchers); i++)
        if (getenv(launchers[i].size))
            return true;
    return false;
}

static weft_status read_launcher(weft_launch *launch)
{
    int64_t rank = 0, size = 1;

    if (getenv("WEFT_RANK") && !getenv("WEFT_SIZE"))
        return weft_fail(WEFT_ERR_INVALID, "WEFT_RANK is set, so WEFT_SIZE must be too");
    for (size_t i = 0; i < WEFT_COUNT_OF(launchers); i++) {
        if (!getenv(launchers[i].size))
            continue;
        WEFT_TRY(weft_setting_number(launchers[i].size, 1, WEFT_MAX_RANKS, &size));
        WEFT_TRY(weft_setting_number(launchers[i].rank, 0, size - 1, &rank));
        if (size > 1 && !getenv(launchers[i].rank))
            return weft_fail(WEFT_ERR_INVALID, "%s is set, so %s must be too", launchers[i].size,
                             launchers[i].rank);
        break;
    }
    launch->rank = (int)rank;
    launch->size = (int)size;
    return WEFT_OK;
}

static weft_status read_identity(const weft_group_options *options, weft_launch *launch)
{
    if (options->ranks == 0)
        return read_launcher(launch);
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

static weft_status agree_in(const char *directory, const char *source, weft_launch *launch)
{
    launch->store = weft_directory_store(directory);
    return weft_in(source, weft_key_agree(&launch->store, &launch->key));
}

/* A name that is loopback here is this host's real address to the others, so it gets both. */
static weft_status host_store(weft_launch *launch)
{
    const weft_endpoint *given = &launch->client.server;
    weft_interface interface;

    WEFT_TRY(weft_store_server_start(*given, &launch->servers[0]));
    if (!launch->servers[0] || !weft_name_misleads(launch->toward, given) ||
        weft_interface_choose(NULL, &interface) != WEFT_OK)
        return WEFT_OK;
    return weft_store_server_start(weft_endpoint_at(interface.address, weft_endpoint_port(given)),
                                   &launch->servers[1]);
}

/* At the client's server, which rank 0 hosts unless torchrun does. */
static weft_status agree_by_tcp(weft_launch *launch)
{
    const char *agent = weft_setting("TORCHELASTIC_USE_AGENT_STORE");

    if (launch->rank == 0 && !(agent && strcmp(agent, "True") == 0))
        WEFT_TRY(host_store(launch));
    launch->store = weft_tcp_store(&launch->client);
    return weft_key_agree(&launch->store, &launch->key);
}

static weft_status agree_at_url(const char *host_and_port, weft_launch *launch)
{
    WEFT_TRY(weft_in("WEFT_STORE", weft_endpoint_parse(host_and_port, &launch->client.server)));
    const int brackets = host_and_port[0] == '[';
    snprintf(launch->toward, sizeof launch->toward, "%.*s",
             (int)(strrchr(host_and_port, ':') - host_and_port) - 2 * brackets,
             host_and_port + brackets);
    return agree_by_tcp(launch);
}

/* Steps that run at once on one host must not share a port. */
static int64_t port_of_slurm_step(void)
{
    const char *job = weft_setting("SLURM_JOB_ID"), *step = weft_setting("SLURM_STEP_ID");

    if (!job || !step)
        return 0;
    return FIRST_SLURM_PORT + (int64_t)(weft_hash_text(weft_hash_text(0, job), step) % SLURM_PORTS);
}

static weft_status agree_at_master(weft_launch *launch)
{
    int64_t port = port_of_slurm_step();

    WEFT_TRY(weft_setting_number("MASTER_PORT", 1, UINT16_MAX, &port));
    if (port == 0)
        return weft_fail(WEFT_ERR_INVALID, "MASTER_ADDR is set, so MASTER_PORT must be too");
    WEFT_TRY(weft_in(weft_setting("MASTER_ADDR") ? "MASTER_ADDR" : "SLURM_STEP_NODELIST",
                     weft_endpoint_resolve(launch->toward, (int)port, &launch->client.server)));
    return agree_by_tcp(launch);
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

/* Open MPI makes one for each job on each host, and removes it afterwards. */
static const char *directory_of_mpirun(void)
{
    const char *here = getenv("OMPI_COMM_WORLD_LOCAL_SIZE"), *all = getenv("OMPI_COMM_WORLD_SIZE");
    return here && all && strcmp(here, all) == 0 ? weft_setting("PMIX_SERVER_TMPDIR") : NULL;
}

static weft_status agree_as_launched(weft_launch *launch)
{
    static const char scheme[] = "tcp://";
    const char *store = weft_setting("WEFT_STORE");
    char text[WEFT_KEY_TEXT_BYTES];

    if (store && strncmp(store, scheme, strlen(scheme)) == 0)
        return agree_at_url(store + strlen(scheme), launch);
    if (store)
        return agree_in(store, "WEFT_STORE", launch);
    if (weft_setting("WEFT_KEY"))
        return weft_key_parse(weft_setting("WEFT_KEY"), "WEFT_KEY", &launch->key);
    if (launch->size == 1) {
        WEFT_TRY(weft_key_generate(text));
        return weft_key_parse(text, "a new key", &launch->key);
    }
    if (!weft_setting("MASTER_ADDR") && directory_of_mpirun())
        return agree_in(directory_of_mpirun(), "PMIX_SERVER_TMPDIR", launch);
    if (launch->toward[0] != '\0')
        return agree_at_master(launch);
    return weft_fail(WEFT_ERR_INVALID,
                     "this is rank %d of %d, with no way to find the others: start the job with "
                     "`weft run`, or set WEFT_STORE to tcp://HOST:PORT on rank 0's host, or to a "
                     "directory that they all see",
                     launch->rank, launch->size);
}

weft_status weft_launch_open(const weft_group_options *options, weft_launch *launch)
{
    memset(launch, 0, sizeof *launch);
    WEFT_TRY(read_identity(options, launch));
    /* A bad value is reported later, when the other ranks can be told. */
    weft_setting_timeout(options->timeout_ms, &launch->client.timeout_ms);
    if (weft_setting("MASTER_ADDR"))
        snprintf(launch->toward, sizeof launch->toward, "%s", weft_setting("MASTER_ADDR"));
    else if (weft_setting("SLURM_STEP_NODELIST"))
        take_first_host(weft_setting("SLURM_STEP_NODELIST"), launch->toward, sizeof launch->toward);

    if (options->store) {
        launch->store = *options->store;
        return weft_key_agree(&launch->store, &launch->key);
    }
    return options->directory ? agree_in(options->directory, "directory", launch)
                              : agree_as_launched(launch);
}

void weft_launch_close(weft_launch *launch)
{
    for (size_t i = 0; i < WEFT_COUNT_OF(launch->servers); i++)
        weft_store_server_stop(launch->servers[i]);
}
