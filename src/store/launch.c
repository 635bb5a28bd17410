#include "store/launch.h"

#include "base/error.h"
#include "base/numbers.h"
#include "base/settings.h"
#include "store/directory.h"

#include <stdlib.h>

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

static weft_status agree_in(const char *directory, const char *source, weft_key *key)
{
    const weft_store store = weft_directory_store(directory);
    return weft_in(source, weft_key_agree(&store, key));
}

weft_status weft_launch_read(const weft_group_options *options, weft_launch *launch)
{
    char text[WEFT_KEY_TEXT_BYTES];

    WEFT_TRY(read_identity(options, launch));
    if (options->store)
        return weft_key_agree(options->store, &launch->key);
    if (options->directory)
        return agree_in(options->directory, "directory", &launch->key);
    if (weft_setting("WEFT_STORE"))
        return agree_in(weft_setting("WEFT_STORE"), "WEFT_STORE", &launch->key);
    if (weft_setting("WEFT_KEY"))
        return weft_key_parse(weft_setting("WEFT_KEY"), "WEFT_KEY", &launch->key);
    if (launch->size > 1)
        return weft_fail(WEFT_ERR_INVALID,
                         "this is rank %d of %d, with no way to find the others: start the job "
                         "with `weft run`, or set WEFT_STORE to a directory that they all see",
                         launch->rank, launch->size);
    WEFT_TRY(weft_key_generate(text));
    return weft_key_parse(text, "a new key", &launch->key);
}
