/* The start-ups that are under way in this process. Groups of the same members meet at the same
 * address, so if a rank starts two at once, nothing says which pairs with which on the others. */
#ifndef WEFT_API_START_UP_H
#define WEFT_API_START_UP_H

#include "backend/select.h"

/* As weft_backend_open. Such start-ups run in turn, and each then breaks its group and fails, which
 * also tells the other ranks. */
weft_status weft_start_up(weft_group_config *config, weft_backend_instance *instance);

#endif
