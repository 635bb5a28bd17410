#include "bootstrap/store/job_secret.h"

#include "base/settings.h"
#include "bootstrap/store/key.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

bool weft_is_within_launch(const char *variable, const weft_group_options *options, int size)
{
    int64_t launched = 0;

    if (options->started_apart || weft_setting_number(variable, 1, INT32_MAX, &launched) != WEFT_OK)
        return false;
    for (size_t i = 0; options->job_ranks && i < options->job_rank_count; i++)
        if (options->job_ranks[i] >= launched)
            return false;
    return launched > 0 && (options->job_ranks || launched == size);
}

void weft_job_secret_take(weft_job_secret *self, const weft_secret *secret, const char *source)
{
    *self = (weft_job_secret){true, *secret};
    weft_text_add(&self->source, "%s", source);
}

/* `weft run` sets WEFT_RUN_ID to the digest of the key that it makes. */
static bool is_weft_runs(const weft_secret *secret)
{
    const char *id = weft_setting("WEFT_RUN_ID");
    return id && strcmp(id, weft_secret_name(secret).chars) == 0;
}

weft_status weft_job_secret_try_key(weft_job_secret *self, bool of_weft_run)
{
    weft_secret secret;

    if (self->is_set || !weft_setting("WEFT_KEY"))
        return WEFT_OK;
    WEFT_TRY(weft_secret_parse(weft_setting("WEFT_KEY"), "WEFT_KEY", &secret));
    if (of_weft_run || !is_weft_runs(&secret))
        weft_job_secret_take(self, &secret, "WEFT_KEY");
    return WEFT_OK;
}

weft_status weft_job_secret_export(void)
{
    char text[WEFT_SECRET_TEXT_BYTES];
    weft_job_secret users = {false};
    weft_secret own;

    WEFT_TRY(weft_job_secret_try_key(&users, false));
    WEFT_TRY(weft_random(&own, sizeof own));
    weft_words_format(own.words, WEFT_SECRET_WORDS, text);
    if (!users.is_set)
        setenv("WEFT_KEY", text, true);
    setenv("WEFT_RUN_ID", weft_secret_name(&own).chars, true);
    return WEFT_OK;
}

/* Makes the secret depend on a variable, if that is set. */
static weft_status mix_in(weft_secret *secret, const char *variable)
{
    const char *text = weft_setting(variable);
    return text ? weft_hmac(secret, variable, text, strlen(text), secret) : WEFT_OK;
}

weft_status weft_job_secret_find(weft_job_secret *self, const weft_group_options *options, int size,
                                 weft_error *absence)
{
    /* Open MPI's mpirun gives each job 128 random bits, for PSM. */
    static const char of_mpirun[] = "OMPI_MCA_orte_precondition_transports";
    weft_secret secret = {{0}};
    weft_text source = {""};

    WEFT_TRY(weft_job_secret_try_key(self, weft_is_within_launch("WEFT_SIZE", options, size)));
    if (self->is_set)
        return WEFT_OK;
    if (weft_setting(of_mpirun) && weft_is_within_launch("OMPI_COMM_WORLD_SIZE", options, size)) {
        WEFT_TRY(mix_in(&secret, of_mpirun));
        weft_job_secret_take(self, &secret, "mpirun");
        return WEFT_OK;
    }

    const weft_status status = weft_secret_read_home(true, &secret, &source);
    if (status != WEFT_OK) {
        weft_error_keep(absence,
                        weft_fail(status, "the job needs a secret: %s; or " WEFT_SECRET_ADVICE,
                                  weft_last_error()));
        return WEFT_OK;
    }
    /* Two steps of one user may get the same port, and must not mix. */
    if (weft_is_within_launch("SLURM_STEP_NUM_TASKS", options, size)) {
        WEFT_TRY(mix_in(&secret, "SLURM_JOB_ID"));
        WEFT_TRY(mix_in(&secret, "SLURM_STEP_ID"));
        weft_text_add(&source, " and Slurm's step");
    }
    weft_job_secret_take(self, &secret, source.chars);
    return WEFT_OK;
}

/* ---- The file in the user's home */

static weft_status find_folder(char folder[PATH_MAX])
{
    const char *home = weft_setting("HOME");
    struct passwd entry, *user = NULL;
    char texts[4096];

    if (!home && getpwuid_r(geteuid(), &entry, texts, sizeof texts, &user) == 0 && user)
        home = user->pw_dir;
    if (!home)
        return weft_fail(WEFT_ERR_SYSTEM, "HOME is not set");
    if (snprintf(folder, PATH_MAX, "%s/.weft", home) >= PATH_MAX)
        return weft_fail(WEFT_ERR_SYSTEM, "HOME is longer than a path may be");
    return WEFT_OK;
}

/* If several ranks make the file at once, the first wins, and all read its secret. */
static weft_status make_file(const char *folder)
{
    const weft_store store = weft_directory_store(folder);
    char text[WEFT_SECRET_TEXT_BYTES];

    WEFT_TRY(weft_secret_generate(text));
    return store.agree(store.context, "key", text, sizeof text);
}

static weft_status read_file(int fd, const char *path, weft_secret *secret)
{
    char text[4 * WEFT_SECRET_TEXT_BYTES] = "";
    struct stat info;

    if (fd < 0 || fstat(fd, &info) != 0 || read(fd, text, sizeof text - 1) < 0)
        return weft_fail_errno("cannot read %s", path);
    if (info.st_uid != geteuid())
        return weft_fail(WEFT_ERR_INVALID, "%s belongs to user %u, but must be this user's", path,
                         (unsigned)info.st_uid);
    if (info.st_mode & (S_IRWXG | S_IRWXO))
        return weft_fail(WEFT_ERR_INVALID,
                         "%s has the mode %o, so other users may know it: delete it, or run "
                         "`chmod 600` on it",
                         path, (unsigned)info.st_mode & ACCESSPERMS);
    if (weft_secret_parse(text, path, secret) != WEFT_OK)
        return weft_fail(WEFT_ERR_INVALID,
                         "%s must hold %d hexadecimal digits and nothing else: delete it to get a "
                         "new one",
                         path, WEFT_SECRET_TEXT_BYTES - 1);
    return WEFT_OK;
}

weft_status weft_secret_read_home(bool may_make, weft_secret *secret, weft_text *path)
{
    enum { FLAGS = O_RDONLY | O_CLOEXEC | O_NONBLOCK };
    char folder[PATH_MAX], file[PATH_MAX + sizeof "/key"];

    WEFT_TRY(find_folder(folder));
    snprintf(file, sizeof file, "%s/key", folder);
    weft_text_add(path, "%s", file);

    int fd = open(file, FLAGS);
    if (fd < 0 && errno == ENOENT) {
        if (!may_make)
            return weft_fail(WEFT_ERR_RESOURCE, "%s, which is made on first use", file);
        WEFT_TRY(make_file(folder));
        fd = open(file, FLAGS);
    }
    const weft_status status = read_file(fd, file, secret);
    if (fd >= 0)
        close(fd);
    return status;
}
