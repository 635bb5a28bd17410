#include "base/process.h"
#include "store/tcp.h"
#include "support/harness.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static char directory[] = "/tmp/weft-test-XXXXXX";

static void without_a_launcher_the_group_has_one_rank(weft_test *t)
{
    CHECK_OK(weft_group_create(NULL, &t->group));
    CHECK_EQ(weft_group_size(t->group), 1);
    test_group_works(t->group);
}

/* The directory is reused from run to run, with the key that the first one left. */
static void launchers_meet_in_a_directory(weft_test *t)
{
    static const char *const names[][2] = {{"RANK", "WORLD_SIZE"},
                                           {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
                                           {"PMI_RANK", "PMI_SIZE"},
                                           {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"}};

    setenv(names[t->parameter][0], (char[]){(char)('0' + t->rank), '\0'}, true);
    setenv(names[t->parameter][1], "3", true);
    CHECK_FAILS(weft_group_create(NULL, &t->group), WEFT_ERR_INVALID,
                "of 3, with no way to find the others");
    setenv("WEFT_STORE", directory, true);
    CHECK_OK(weft_group_create(NULL, &t->group));
    CHECK_EQ(weft_group_rank(t->group), t->rank);
    CHECK_EQ(weft_group_size(t->group), 3);
    test_group_works(t->group);
}

static void set_number(const char *name, int value)
{
    weft_text text = {""};

    weft_text_add(&text, "%d", value);
    setenv(name, text.chars, true);
}

static int free_port(void)
{
    weft_endpoint endpoint;
    int fd;

    CHECK_OK(weft_endpoint_resolve("127.0.0.1", 0, &endpoint));
    CHECK_OK(weft_tcp_listen(&endpoint, &fd));
    weft_fd_close(fd);
    return weft_endpoint_port(&endpoint);
}

/* Rank 0 comes last, so the others wait for its store. Then they make a second group at once. */
static void meet_at_rank_0(weft_test *t, const char *rank, const char *size)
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

static void launchers_meet_at_the_master(weft_test *t)
{
    setenv("MASTER_ADDR", "localhost", true);
    setenv("WORLD_SIZE", "3", true);
    setenv("RANK", "1", true);
    CHECK_FAILS(weft_group_create(NULL, &t->group), WEFT_ERR_INVALID, "so MASTER_PORT must be too");
    set_number("MASTER_PORT", (int)t->parameter);
    meet_at_rank_0(t, "RANK", "WORLD_SIZE");
}

static void launchers_meet_at_a_url(weft_test *t)
{
    weft_text url = {""};

    weft_text_add(&url, "tcp://127.0.0.1:%d", (int)t->parameter);
    setenv("WEFT_STORE", url.chars, true);
    meet_at_rank_0(t, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE");
}

/* The step's first host is 127.0.0.1, written as Slurm would write a range of names. */
static void srun_needs_no_settings(weft_test *t)
{
    setenv("SLURM_STEP_NODELIST", "127.[0,4].0.[1-3,7],127.0.0.9", true);
    set_number("SLURM_JOB_ID", (int)t->parameter);
    setenv("SLURM_STEP_ID", "0", true);
    meet_at_rank_0(t, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS");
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
    for (uint64_t launcher = 0; launcher < 4; launcher++)
        RUN(launchers_meet_in_a_directory, 3, .parameter = launcher, .processes = true,
            .no_group = true);
    RUN(launchers_meet_at_the_master, 3, .parameter = (uint64_t)free_port(), .processes = true,
        .no_group = true);
    RUN(launchers_meet_at_a_url, 3, .parameter = (uint64_t)free_port(), .processes = true,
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
