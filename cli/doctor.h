/* What the files of `weft doctor` share. */
#ifndef WEFT_CLI_DOCTOR_H
#define WEFT_CLI_DOCTOR_H

#include <stdbool.h>

void doctor_show(const char *topic, const char *value);

/* Shows that there is none, and the last error as the reason. Returns false. */
bool doctor_show_absent(const char *topic);

/* Prints a problem and its remedy. Returns false. */
bool doctor_problem(const char *topic, const char *value, const char *remedy);

/* Shows the driver, the GPUs and NCCL. Having no GPU is no problem. */
bool doctor_check_gpus(void);

/* Likewise ACL, the NPUs and HCCL. */
bool doctor_check_npus(void);

/* Shows what the probe chooses. It runs this executable as 2 ranks, with the option below. */
bool doctor_show_tuning(void);
int doctor_run_probe_rank(void);
#define DOCTOR_PROBE_OPTION "--probe-rank"

#endif
