/* The last rank dies in mid-run, and the others go on without it:
 *
 *   weft run -n 3 --keep-going build/examples/survive */
#include <weft/weft.h>

#include <signal.h>
#include <stdio.h>

/* The survivors must all list the same ranks. If another dies meanwhile this fails: try again. */
static weft_status regroup(weft_group **group)
{
    weft_group *broken = *group;
    int survivors[WEFT_MAX_RANKS];
    size_t count = 0;

    for (int rank = 0; rank < weft_group_size(broken); rank++)
        if (!weft_group_is_gone(broken, rank))
            survivors[count++] = rank;
    const weft_status status = weft_group_subset(broken, survivors, count, NULL, group);
    weft_group_destroy(broken);
    return status;
}

int main(void)
{
    weft_group *group;
    weft_status status = weft_group_create(NULL, &group);
    const int rank = weft_group_rank(group), last = weft_group_size(group) - 1;

    for (int step = 0; step < 4 && status == WEFT_OK; step++) {
        int32_t one = 1, ranks = 0;

        if (step == 2 && rank == last)
            raise(SIGKILL);
        status = weft_all_reduce(group, (weft_buffer){&one, 1, WEFT_INT32, NULL},
                                 (weft_buffer){&ranks, 1, WEFT_INT32, NULL}, WEFT_SUM, NULL);
        if (rank == 0 && status == WEFT_OK)
            printf("step %d: %d ranks\n", step, ranks);
        if (rank == 0 && status == WEFT_ERR_PEER_LOST)
            printf("step %d: %s\n", step, weft_last_error());
        if (status == WEFT_ERR_PEER_LOST)
            status = regroup(&group);
    }
    if (status != WEFT_OK)
        fprintf(stderr, "%s\n", weft_last_error());
    weft_group_destroy(group);
    return status != WEFT_OK;
}
