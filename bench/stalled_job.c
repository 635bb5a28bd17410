/* For scale.py. After an all-reduce of 4 KiB, rank 0 prints a line, and keeps the others waiting in
 * a barrier until its input ends. */
#include <weft/weft.h>

#include <stdio.h>

int main(void)
{
    static float values[1024];
    const weft_buffer buffer = {values, 1024, WEFT_FLOAT32, NULL};
    weft_group *group;
    weft_status status = weft_group_create(NULL, &group);

    if (status == WEFT_OK)
        status = weft_all_reduce(group, buffer, buffer, WEFT_SUM, NULL);
    if (status == WEFT_OK && weft_group_rank(group) == 0) {
        puts("stalled");
        fflush(stdout);
        getchar();
    }
    if (status == WEFT_OK)
        status = weft_barrier(group, NULL);
    if (status != WEFT_OK)
        fprintf(stderr, "%s\n", weft_last_error());
    weft_group_destroy(group);
    return status != WEFT_OK;
}
