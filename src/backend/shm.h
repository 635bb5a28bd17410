/* The back end for ranks on one host. */
#ifndef WEFT_BACKEND_SHM_H
#define WEFT_BACKEND_SHM_H

#include "bootstrap/config.h"
#include "call/backend.h"

extern const weft_backend weft_backend_shm;

weft_status weft_shm_open(const weft_group_config *config, weft_backend_instance *instance);

#endif
