#include "base/process.h"
#include "bootstrap/store/launch.h"
#include "net/tcp.h"
#include "support/harness.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static char directory[] = "/tmp/weft-test-XXXXXX";

static void without_a_launcher_the_group_has_one_rank(weft_test *t)
{
    CHECK_OK(weft_group_create(NULL, &t->group));
    CHECK_EQ(weft_group_size(t->group), 1);
    test_group_works(t->group);
}

static const char *const pairs[][2] = {{"RANK", "WORLD_SIZE"},
                                       {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
                                       {"MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"},
                                       {"PMI_RANK", "PMI_SIZE"},
                                       {"FLUX_TASK_RANK", "FLUX_JOB_SIZE"},
                                       {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"},
                                       {"PALS_RANKID", "PMI_SIZE"},
                                       {"PMI_ID", "WEFT_SIZE"}};

/* The directory is reused from run to run, with the key that the first one left. */
static void launchers_bootstrap_in_a_directory(weft_test *t)
{
    setenv(pairs[t->parameter][0], (char[]){(char)('0' + t->rank), '\0'}, true);
    setenv(pairs[t->parameter][1], "3", true);
    CHECK_FAILS(weft_group_create(NULL, &t->group), WEFT_ERR_INVALID,
                "of 3, with no way to find the others");
    setenv("WEFT_STORE", directory, true);
    CHECK_OK(weft_group_create(NULL, &t->group));
    CHECK_EQ(weft_group_rank(t->group), t->rank);
    CHECK_EQ(weft_group_size(t->group), 3);
    test_group_works(t->group);
}

/* `outcome` is the rank and the size, or a part of the error. */
static void check_identity(const char *variables, const char *outcome)
{
    weft_text words = {""}, found = {""};
    int rank, size;

    CHECK(clearenv() == 0);
    weft_text_add(&words, "%s", variables);
    for (char *rest = words.chars; rest;) {
        const char *name = strsep(&rest, "=");
        setenv(name, strsep(&rest, " "), true);
    }
    if (weft_launcher_read(&rank, &size) == WEFT_OK)
        weft_text_add(&found, "rank %d of %d.", rank, size);
    else
        CHECK(weft_launcher_is_present()); /* or each would start its own `weft bench` */
    CHECK_CONTAINS(found.chars[0] != '\0' ? found.chars : weft_last_error(), outcome);
}

static void a_rank_without_a_size_never_runs_alone(weft_test *t)
{
    static const char *const ranks[] = {
        "PMI_ID",   "PALS_RANKID", "ALPS_APP_PE",         "PMIX_RANK",
        "PMI_RANK", "RANK",        "OMPI_COMM_WORLD_RANK"};

    for (size_t i = 0; i < WEFT_COUNT_OF(ranks); i++) {
        setenv(ranks[i], "0", true);
        CHECK_FAILS(weft_group_create(NULL, &t->group), WEFT_ERR_INVALID, "set WEFT_SIZE");
        CHECK_CONTAINS(weft_last_error(), ranks[i]);
        unsetenv(ranks[i]);
    }
    check_identity("PMIX_RANK=3 WEFT_SIZE=1", "rank 0 of 1.");
    check_identity("PMIX_RANK=3 WEFT_SIZE=4", "rank 3 of 4.");
    check_identity("PMIX_RANK=3 WEFT_SIZE=4 WEFT_RANK=1", "rank 1 of 4.");
    check_identity("PMIX_RANK=3 WEFT_SIZE=2", "PMIX_RANK");
    check_identity("SLURM_PROCID=1 SLURM_NTASKS=2", "SLURM_PROCID is \"1\"");
}

#define BATCH "SLURM_JOB_ID=7 SLURM_NTASKS=4 SLURM_PROCID=0"
#define SHELL BATCH " SLURM_STEP_NUM_TASKS=1"
#define STEP BATCH " SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=2"

static void launchers_run_inside_slurm(weft_test *t)
{
    (void)t;
    check_identity(BATCH, "rank 0 of 1.");
    CHECK(!weft_launcher_is_present());
    check_identity(BATCH " WEFT_SIZE=2", "so WEFT_RANK must be too");
    check_identity(BATCH " PALS_RANKID=0", "set WEFT_SIZE");

    check_identity(SHELL " PMIX_RANK=0", "rank 0 of 1.");
    check_identity(SHELL " PMIX_RANK=1", "set WEFT_SIZE");
    check_identity(SHELL " PMIX_RANK=0 PMI_ID=0", "set WEFT_SIZE");
    check_identity(SHELL " PMI_RANK=0 PMI_SIZE=1 PMI_ID=0", "set WEFT_SIZE");
    check_identity(SHELL " PMI_RANK=0 PMI_SIZE=2", "rank 0 of 2.");
    check_identity(SHELL " PMIX_RANK=0 PMI_ID=1 WEFT_SIZE=2", "rank 1 of 2.");
    check_identity(SHELL " PMIX_RANK=0 PMI_RANK=1 PMI_SIZE=2", "rank 1 of 2.");
    check_identity(SHELL " PMI_ID=1 MV2_COMM_WORLD_RANK=1 MV2_COMM_WORLD_SIZE=2", "rank 1 of 2.");

    check_identity(STEP " PMIX_RANK=2 PALS_RANKID=2 RANK=2", "rank 2 of 4.");
    check_identity(STEP " PMIX_RANK=2 RANK=0 WORLD_SIZE=1", "rank 0 of 1.");
}

static void set_number(const char *name, int value)
{
    weft_text text = {""};

    weft_text_add(&text, "%d", value);
    setenv(name, text.chars, true);
}

static int free_port(void)
{
    weft_sockaddr address;
    int fd;

    CHECK_OK(weft_sockaddr_resolve("127.0.0.1", 0, &address));
    CHECK_OK(weft_tcp_listen(&address, &fd));
    weft_fd_close(fd);
    return weft_sockaddr_port(&address);
}

/* Rank 0 comes last, so the others wait for its store. Then they make a second group at once. */
static void use_store_at_rank_0(weft_test *t, const char *rank, const char *size)
{
    set_number(rank, t->rank);
    set_number(size, t->size);
    if (t->rank == 0)
        test_sleep(0.05);
    for (int run = 0; run < 2; run++) {
        weft_group_destroy(t->group);
        CHECK_OK(weft_group_create(NULL, &t->group));
        CHECK_EQ(weft_group_rank(t->group), t->rank);
        test_group_works(t->group);
    }
}

static void launchers_bootstrap_at_the_master(weft_test *t)
{
    setenv("MASTER_ADDR", "localhost", true);
    setenv("WORLD_SIZE", "3", true);
    setenv("RANK", "1", true);
    CHECK_FAILS(weft_group_create(NULL, &t->group), WEFT_ERR_INVALID, "so MASTER_PORT must be too");
    set_number("MASTER_PORT", (int)t->parameter);
    use_store_at_rank_0(t, "RANK", "WORLD_SIZE");
}

static void launchers_bootstrap_at_a_url(weft_test *t)
{
    weft_text url = {""};

    weft_text_add(&url, "tcp://127.0.0.1:%d", (int)t->parameter);
    setenv("WEFT_STORE", url.chars, true);
    use_store_at_rank_0(t, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE");
}

/* The step's first host is 127.0.0.1, written as Slurm would write a range of names. */
static void srun_needs_no_settings(weft_test *t)
{
    setenv("SLURM_STEP_NODELIST", "127.[0,4].0.[1-3,7],127.0.0.9", true);
    set_number("SLURM_JOB_ID", (int)t->parameter);
    setenv("SLURM_STEP_ID", "0", true);
    use_store_at_rank_0(t, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS");
}

static void a_bad_variable_is_named(weft_test *t)
{
    static const char *const settings[][2] = {{"WEFT_TIMEOUT_MS", "soon"},
                                              {"WEFT_TIMEOUT_MS", "0"},
                                              {"WEFT_TIMEOUT_MS", "5s"},
                                              {"WEFT_HIGH_PRIORITY", ""},
                                              {"WEFT_ISA", "AVX9"},
                                              {"WEFT_BACKEND", "pigeon"},
                                              {"WEFT_SIZE", "513"},
                                              {"WEFT_SIZE", "2"},
                                              {"WEFT_RANK", "1"},
                                              {"WEFT_KEY", "abc"},
                                              {"WEFT_STORE", "/dev/null/x"},
                                              {"WEFT_STORE", "tcp://127.0.0.1"},
                                              {"WEFT_STORE", "tcp://127.0.0.1:65536"},
                                              {"WEFT_STORE", "tcp://:80"},
                                              {"WEFT_TRACE", "/dev/null"}};

    for (size_t i = 0; i < WEFT_COUNT_OF(settings); i++) {
        setenv(settings[i][0], settings[i][1], true);
        CHECK(weft_group_create(NULL, &t->group) != WEFT_OK);
        CHECK_CONTAINS(weft_last_error(), settings[i][0]);
        unsetenv(settings[i][0]);
    }
}

static void options_may_be_older_or_newer(weft_test *t)
{
    struct {
        weft_group_options known;
        uint64_t unknown;
    } newer = {{.size = sizeof newer}, 1};
    const weft_group_options older = {.size = offsetof(weft_group_options, rank), .ranks = -7};

    CHECK_FAILS(weft_group_create(&(weft_group_options){0}, &t->group), WEFT_ERR_INVALID,
                "options.size is 0");
    CHECK_FAILS(weft_group_create(&newer.known, &t->group), WEFT_ERR_INVALID,
                "sets a field at byte");
    newer.unknown = 0;
    CHECK_OK(weft_group_create(&newer.known, &t->group));
    weft_group_destroy(t->group);
    CHECK_OK(weft_group_create(&older, &t->group));
}

int main(void)
{
    char path[64];

    CHECK(mkdtemp(directory));
    RUN(without_a_launcher_the_group_has_one_rank, 1, .no_group = true);
    for (uint64_t launcher = 0; launcher < WEFT_COUNT_OF(pairs); launcher++)
        RUN(launchers_bootstrap_in_a_directory, 3, .parameter = launcher, .processes = true,
            .no_group = true);
    RUN(a_rank_without_a_size_never_runs_alone, 1, .no_group = true);
    RUN(launchers_run_inside_slurm, 1, .no_group = true);
    RUN(launchers_bootstrap_at_the_master, 3, .parameter = (uint64_t)free_port(), .processes = true,
        .no_group = true);
    RUN(launchers_bootstrap_at_a_url, 3, .parameter = (uint64_t)free_port(), .processes = true,
        .no_group = true);
    RUN(srun_needs_no_settings, 3, .parameter = (uint64_t)getpid(), .processes = true,
        .no_group = true);
    RUN(a_bad_variable_is_named, 1, .no_group = true);
    RUN(options_may_be_older_or_newer, 1, .no_group = true);
    for (size_t i = 0; i < 2; i++) {
        snprintf(path, sizeof path, "%s/%s", directory, i == 0 ? "weft-key" : "weft-host");
        unlink(path);
    }
    CHECK(rmdir(directory) == 0);
    return test_finish();
}
