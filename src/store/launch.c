#include "store/launch.h"

#include "base/error.h"
#include "base/numbers.h"
#include "base/settings.h"
#include "store/directory.h"
#include "store/place.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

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

/* ---- The secret */

/* Whether all of the group's ranks seem to be among those that the variable `size` counts. If not,
 * some were started apart, and do not have what that launcher gave this one. */
static bool is_within(const char *size, const weft_group_options *options,
                      const weft_launch *launch)
{
    int64_t launched = 0;

    if (weft_setting_number(size, 1, INT32_MAX, &launched) != WEFT_OK)
        return false;
    for (size_t i = 0; options->job_ranks && i < options->job_rank_count; i++)
        if (options->job_ranks[i] >= launched)
            return false;
    return options->job_ranks || launched == launch->size;
}

/* `weft run` sets WEFT_RUN_ID to the digest of the key that it makes. */
static weft_text run_id_of(const weft_secret *secret)
{
    weft_text id = {""};

    weft_text_add(&id, "%016" PRIx64, weft_secret_digest(secret));
    return id;
}

static bool is_weft_runs(const weft_secret *secret)
{
    const char *id = weft_setting("WEFT_RUN_ID");
    return id && strcmp(id, run_id_of(secret).chars) == 0;
}

static weft_status read_key(weft_secret *secret)
{
    return weft_secret_parse(weft_setting("WEFT_KEY"), "WEFT_KEY", secret);
}

weft_status weft_launch_set_key(void)
{
    char text[WEFT_SECRET_TEXT_BYTES];
    weft_secret own, given;

    WEFT_TRY(weft_random(&own, sizeof own));
    weft_words_format(own.words, WEFT_SECRET_WORDS, text);
    if (weft_setting("WEFT_KEY"))
        WEFT_TRY(read_key(&given));
    if (!weft_setting("WEFT_KEY") || is_weft_runs(&given))
        setenv("WEFT_KEY", text, true);
    setenv("WEFT_RUN_ID", run_id_of(&own).chars, true);
    return WEFT_OK;
}

static void take_secret(weft_launch *launch, const weft_secret *secret, const char *source)
{
    launch->has_secret = true;
    launch->client.secret = *secret;
    weft_text_add(&launch->client.secret_source, "%s", source);
}

/* Takes WEFT_KEY if it is the user's, or `from_launcher` too. */
static weft_status try_key(bool from_launcher, weft_launch *launch)
{
    weft_secret secret;

    if (launch->has_secret || !weft_setting("WEFT_KEY"))
        return WEFT_OK;
    WEFT_TRY(read_key(&secret));
    if (from_launcher || !is_weft_runs(&secret))
        take_secret(launch, &secret, "WEFT_KEY");
    return WEFT_OK;
}

/* Open MPI's mpirun gives each job 128 random bits, for PSM. */
static weft_status try_mpirun(const weft_group_options *options, weft_launch *launch)
{
    const char *text = weft_setting("OMPI_MCA_orte_precondition_transports");
    weft_secret secret = {{0}};

    if (launch->has_secret || !text || !is_within("OMPI_COMM_WORLD_SIZE", options, launch))
        return WEFT_OK;
    WEFT_TRY(weft_hmac(&secret, "mpirun", text, strlen(text), &secret));
    take_secret(launch, &secret, "mpirun");
    return WEFT_OK;
}

/* A store at a port is open to anyone, so the secret cannot come from there. */
static weft_status find_secret(const weft_group_options *options, weft_launch *launch)
{
    weft_text path = {""};
    weft_secret secret;

    WEFT_TRY(try_key(is_within("WEFT_SIZE", options, launch), launch));
    WEFT_TRY(try_mpirun(options, launch));
    if (launch->has_secret)
        return WEFT_OK;
    const weft_status status = weft_secret_read_home(&secret, &path);
    if (status == WEFT_OK)
        take_secret(launch, &secret, path.chars);
    else
        weft_error_keep(&launch->no_secret,
                        weft_fail(status, "the job needs a secret: %s; or " WEFT_SECRET_ADVICE,
                                  weft_last_error()));
    return WEFT_OK;
}

/* ---- Agreeing on the key */

static const char first_secret_entry[] = "weft-secret";

static weft_status agree_in_scope(void *context, const char *name, char *value, size_t capacity)
{
    const weft_launch *launch = context;
    weft_text scoped = {""};

    weft_text_add(&scoped, "%s-%016" PRIx64, name, weft_secret_digest(&launch->client.secret));
    return weft_store_agree(&launch->shared, scoped.chars, value, capacity);
}

/* Leaves a trace for the processes that have another secret, to explain their timeouts. */
static weft_status announce_secret(weft_launch *launch)
{
    const weft_text own = run_id_of(&launch->client.secret);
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
    launch->store = launch->has_secret ? (weft_store){agree_in_scope, launch} : store;
    WEFT_TRY(weft_key_agree(&launch->store, &launch->key));
    if (!launch->has_secret)
        return WEFT_OK;
    launch->key.secret = launch->client.secret;
    return announce_secret(launch);
}

/* Only the user can read its entries, so the key there is a secret already. */
static weft_status agree_in_directory(const char *directory, const char *source,
                                      weft_launch *launch)
{
    WEFT_TRY(try_key(false, launch));
    return weft_in(source, agree_in(weft_directory_store(directory), launch));
}

/* A name that is loopback here is this host's real address to the others, so it gets both. */
static weft_status host_store(weft_launch *launch)
{
    const weft_endpoint *given = &launch->client.server;
    const weft_secret *secret = &launch->client.secret;
    weft_interface interface;

    WEFT_TRY(weft_store_server_start(*given, secret, &launch->servers[0]));
    if (!launch->servers[0] || !weft_name_misleads(launch->toward, given) ||
        weft_interface_choose(NULL, &interface) != WEFT_OK)
        return WEFT_OK;
    return weft_store_server_start(weft_endpoint_at(interface.address, weft_endpoint_port(given)),
                                   secret, &launch->servers[1]);
}

/* At the client's server, which rank 0 hosts unless torchrun does. With torchrun's, the ranks of
 * one host open no port, and can do without a secret. */
static weft_status agree_by_tcp(const weft_group_options *options, weft_launch *launch)
{
    const char *agent = weft_setting("TORCHELASTIC_USE_AGENT_STORE");

    launch->client.is_pytorchs = agent && strcmp(agent, "True") == 0;
    WEFT_TRY(find_secret(options, launch));
    if (!launch->client.is_pytorchs)
        WEFT_TRY(weft_error_raise(&launch->no_secret));
    if (launch->rank == 0 && !launch->client.is_pytorchs)
        WEFT_TRY(host_store(launch));
    return agree_in(weft_tcp_store(&launch->client), launch);
}

static weft_status agree_at_url(const char *host_and_port, const weft_group_options *options,
                                weft_launch *launch)
{
    WEFT_TRY(weft_in("WEFT_STORE", weft_endpoint_parse(host_and_port, &launch->client.server)));
    const int brackets = host_and_port[0] == '[';
    snprintf(launch->toward, sizeof launch->toward, "%.*s",
             (int)(strrchr(host_and_port, ':') - host_and_port) - 2 * brackets,
             host_and_port + brackets);
    return agree_by_tcp(options, launch);
}

/* Steps that run at once on one host must not share a port. */
static int64_t port_of_slurm_step(void)
{
    const char *job = weft_setting("SLURM_JOB_ID"), *step = weft_setting("SLURM_STEP_ID");

    if (!job || !step)
        return 0;
    return FIRST_SLURM_PORT + (int64_t)(weft_hash_text(weft_hash_text(0, job), step) % SLURM_PORTS);
}

static weft_status agree_at_master(const weft_group_options *options, weft_launch *launch)
{
    int64_t port = port_of_slurm_step();

    WEFT_TRY(weft_setting_number("MASTER_PORT", 1, UINT16_MAX, &port));
    if (port == 0)
        return weft_fail(WEFT_ERR_INVALID, "MASTER_ADDR is set, so MASTER_PORT must be too");
    WEFT_TRY(weft_in(weft_setting("MASTER_ADDR") ? "MASTER_ADDR" : "SLURM_STEP_NODELIST",
                     weft_endpoint_resolve(launch->toward, (int)port, &launch->client.server)));
    return agree_by_tcp(options, launch);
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

/* Whether WEFT_KEY is also where the ranks meet, which it can be only on one host. */
static bool meets_at_key(const weft_group_options *options, const weft_launch *launch)
{
    const char *master = weft_setting("MASTER_ADDR");

    if (!weft_setting("WEFT_KEY"))
        return false;
    if (weft_setting("WEFT_RUN_ID"))
        return true;
    if (master)
        return (strcmp(master, "127.0.0.1") == 0 || strcmp(master, "localhost") == 0) &&
               !options->host_label && !weft_setting("WEFT_HOST_LABEL");
    return !is_within("SLURM_STEP_NUM_TASKS", options, launch) &&
           !(directory_of_mpirun() && is_within("OMPI_COMM_WORLD_SIZE", options, launch));
}

static weft_status meet_at_key(weft_launch *launch)
{
    const char *run = weft_setting("WEFT_RUN_ID");

    WEFT_TRY(read_key(&launch->key.secret));
    launch->key.address = weft_hash_text(weft_secret_digest(&launch->key.secret), run ? run : "");
    return WEFT_OK;
}

static weft_status agree_as_launched(const weft_group_options *options, weft_launch *launch)
{
    static const char scheme[] = "tcp://";
    const char *store = weft_setting("WEFT_STORE");

    if (store && strncmp(store, scheme, strlen(scheme)) == 0)
        return agree_at_url(store + strlen(scheme), options, launch);
    if (store)
        return agree_in_directory(store, "WEFT_STORE", launch);
    if (meets_at_key(options, launch))
        return meet_at_key(launch);
    if (launch->size == 1)
        return weft_random(&launch->key, sizeof launch->key);
    if (!weft_setting("MASTER_ADDR") && directory_of_mpirun())
        return agree_in_directory(directory_of_mpirun(), "PMIX_SERVER_TMPDIR", launch);
    if (launch->toward[0] != '\0')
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
        snprintf(launch->toward, sizeof launch->toward, "%s", weft_setting("MASTER_ADDR"));
    else if (weft_setting("SLURM_STEP_NODELIST"))
        take_first_host(weft_setting("SLURM_STEP_NODELIST"), launch->toward, sizeof launch->toward);
    if (inherited)
        take_secret(launch, inherited, "the job's first group");

    if (options->store) {
        WEFT_TRY(try_key(is_within("WEFT_SIZE", options, launch), launch));
        return agree_in(*options->store, launch);
    }
    return options->directory ? agree_in_directory(options->directory, "directory", launch)
                              : agree_as_launched(options, launch);
}

static bool has_seen_stranger(const weft_launch *launch)
{
    const char *const traces[] = {WEFT_TURNED_AWAY_ENTRY,
                                  launch->has_secret ? WEFT_KEY_ENTRY : first_secret_entry};
    char value[2 * WEFT_SECRET_TEXT_BYTES] = "";
    weft_status status = WEFT_OK;
    weft_error kept;

    weft_error_keep(&kept, WEFT_ERR_TIMEOUT);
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
        has_seen_stranger(launch)) {
        weft_report_turned_away(status);
        if (launch->servers[0]) /* the other ranks are about to ask too */
            usleep(LINGER_MICROSECONDS);
    }
    weft_store_client_close(&launch->client);
    for (size_t i = 0; i < WEFT_COUNT_OF(launch->servers); i++)
        weft_store_server_stop(launch->servers[i]);
}
