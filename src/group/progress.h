/* Progress by the thread that waits for an asynchronous call. Handing a small call to another
 * thread and back costs many times what the call does. */
#ifndef WEFT_GROUP_PROGRESS_H
#define WEFT_GROUP_PROGRESS_H

#include "group/group.h"

/* Both fit weft_work's `progress`. The first runs the queued collectives up to the work's, as long
 * as they are claimable and the peers reach each in time. The second briefly polls the sends and
 * receives. */
void weft_progress_collectives(weft_work *work);
void weft_progress_transfers(weft_work *work);

/* Waits until no thread is in either function. All of the group's work must have ended. */
void weft_progress_join(weft_group *group);

#endif
