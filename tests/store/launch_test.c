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
    char key_file[64];

    CHECK(mkdtemp(directory));
    RUN(without_a_launcher_the_group_has_one_rank, 1, .no_group = true);
    for (uint64_t launcher = 0; launcher < 4; launcher++)
        RUN(launchers_meet_in_a_directory, 3, .parameter = launcher, .processes = true,
            .no_group = true);
    RUN(a_bad_variable_is_named, 1, .no_group = true);
    RUN(options_may_be_older_or_newer, 1, .no_group = true);
    snprintf(key_file, sizeof key_file, "%s/weft-key", directory);
    unlink(key_file);
    CHECK(rmdir(directory) == 0);
    return test_finish();
}
