/* The lines of `weft doctor` on how data moves through shared memory. */
#include "doctor.h"
#include "options.h"
#include "run/job.h"

#include "coll/shm/probe.h"

#include <weft/weft.h>

#include <stdio.h>
#include <stdlib.h>

static void show_staging(const weft_tuning *tuning)
{
    const weft_copier copier = weft_copier_for(NULL, tuning, 2);
    weft_text text = {""};

    weft_text_add(&text, "chunks of %zu KiB%s, by %s; ", tuning->chunk_bytes >> 10,
                  tuning->is_oversubscribed ? " (longer here, since the ranks share a core)" : "",
                  tuning->uses_string_copy ? "rep movsb" : "vector stores");
    if (tuning->uses_non_temporal)
        weft_text_add(&text, "non-temporal stores above %.3g MiB on 2 ranks",
                      (double)copier.max_cached_bytes / 0x1p20);
    else
        weft_text_add(&text, "no non-temporal stores");
    doctor_show("shared memory", text.chars);
}

static void add_sizes(weft_text *text, weft_span sizes, const char *traffic)
{
    if (sizes.count == 0)
        weft_text_add(text, "no faster for %s data", traffic);
    else
        weft_text_add(text, "faster for %s data of %zu to %zu KiB", traffic, sizes.start >> 10,
                      (sizes.start + sizes.count) >> 10);
}

static void show_one_copy(const weft_tuning *tuning)
{
    weft_switch setting = WEFT_SWITCH_AUTO;
    weft_text text = {""};

    weft_setting_switch("WEFT_ONE_COPY", &setting);
    if (setting == WEFT_SWITCH_OFF) {
        weft_text_add(&text, "off, by WEFT_ONE_COPY");
    } else if (!tuning->allows_one_copy) {
        weft_text_add(&text, "off, since the kernel refuses process_vm_readv between ranks");
    } else {
        weft_text_add(&text, "%sprocess_vm_readv is ",
                      setting == WEFT_SWITCH_ON ? "forced by WEFT_ONE_COPY; " : "");
        add_sizes(&text, tuning->one_copy_bytes[WEFT_ONE_WAY], "one-way");
        weft_text_add(&text, ", and ");
        add_sizes(&text, tuning->one_copy_bytes[WEFT_TWO_WAY], "two-way");
    }
    doctor_show("one copy", text.chars);
}

int doctor_run_probe_rank(void)
{
    weft_group *group;

    if (weft_group_create(&(weft_group_options){sizeof(weft_group_options), "shm"}, &group) !=
        WEFT_OK) {
        cli_say("%s", weft_last_error());
        return EXIT_FAILURE;
    }
    if (weft_group_rank(group) == 0) {
        const weft_tuning tuning = weft_probe_recall();
        show_staging(&tuning);
        show_one_copy(&tuning);
    }
    weft_group_destroy(group);
    return EXIT_SUCCESS;
}

bool doctor_show_tuning(void)
{
    char *arguments[] = {"doctor", DOCTOR_PROBE_OPTION};

    fflush(stdout);
    return cli_job_run_self(2, WEFT_COUNT_OF(arguments), arguments) == 0 ||
           doctor_problem("shared memory", "the probe failed, for the reason printed above",
                          "see to the problems above");
}
