#include "bootstrap/store/job_secret.h"

#include "base/settings.h"

#include <stdlib.h>
#include <string.h>

bool weft_is_within_launch(const char *variable, const weft_group_options *options, int size)
{
    int64_t launched = 0;

    if (weft_setting_number(variable, 1, INT32_MAX, &launched) != WEFT_OK)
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
