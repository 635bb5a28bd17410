/* Between the parts of `weft doctor`. */
#ifndef WEFT_CLI_DOCTOR_H
#define WEFT_CLI_DOCTOR_H

#include <stdbool.h>

void doctor_show(const char *topic, const char *value);

/* Returns false. */
bool doctor_problem(const char *topic, const char *value, const char *remedy);

/* Shows the driver, the GPUs and NCCL. Having no GPU is no problem. */
bool doctor_check_gpus(void);

#endif
