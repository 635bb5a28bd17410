/* A first all-reduce:  weft run -n 4 build/examples/all_reduce */
#include <weft/weft.h>

#include <stdio.h>

int main(void)
{
    weft_group *group;
    if (weft_group_create(NULL, &group) != WEFT_OK) {
        fprintf(stderr, "%s\n", weft_last_error());
        return 1;
    }

    const int rank = weft_group_rank(group);
    float values[] = {1, (float)rank};
    const weft_buffer buffer = {.data = values, .count = 2, .dtype = WEFT_FLOAT32};

    const weft_status status = weft_all_reduce(group, buffer, buffer, WEFT_SUM, NULL);
    if (status == WEFT_OK)
        printf("rank %d: there are %g ranks, which add up to %g\n", rank, values[0], values[1]);
    else
        fprintf(stderr, "%s\n", weft_last_error());

    weft_group_destroy(group);
    return status != WEFT_OK;
}
