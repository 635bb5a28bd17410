/* Prints the number of real GPUs, or fails with the reason why there are none. */
#include "gpu/rig.h"

#include <stdio.h>

int main(void)
{
    char reason[1024];
    const int gpus = rig_count_gpus(reason, sizeof reason);

    if (gpus > 0)
        printf("%d\n", gpus);
    else
        printf("%s\n", reason);
    return gpus == 0;
}
