/* Causal attention over two packed documents, split across the ranks:
 *
 *     weft run -n 2 build/examples/attention
 */
#include <weft/weft.h>

#include <stdio.h>

enum { LENGTH = 1000, SIZE = 16 };

static float zeros[LENGTH][SIZE], v[LENGTH][SIZE], out[LENGTH][SIZE], lse[LENGTH];
static int64_t positions[LENGTH];

static weft_status attend(weft_attention_plan *plan, int rank)
{
    const int64_t tokens = weft_attention_tokens(plan, rank);
    const weft_attention_args args = {.size = sizeof args,
                                      .batch = 1,
                                      .heads = 1,
                                      .head_size = SIZE,
                                      .q = {zeros},
                                      .k = {zeros},
                                      .v = {v},
                                      .out = {out},
                                      .lse = lse};
    weft_status status = weft_attention_positions(plan, rank, positions);

    /* All scores are equal, so each query gets the mean position of the keys that it sees. */
    for (int64_t token = 0; token < tokens; token++)
        v[token][0] = (float)positions[token];
    if (status == WEFT_OK)
        status = weft_attention_forward(plan, &args);
    for (int64_t token = 0; token < tokens && status == WEFT_OK; token++)
        if (positions[token] == LENGTH - 1)
            printf("the last token sees positions around %.1f\n", out[token][0]);
    return status;
}

int main(void)
{
    const int64_t documents[] = {300, 700};
    const weft_attention_options options = {.size = sizeof options,
                                            .length = LENGTH,
                                            .causal = true,
                                            .documents = documents,
                                            .document_count = 2};
    weft_group *group = NULL;
    weft_attention_plan *plan = NULL;

    const bool failed = weft_group_create(NULL, &group) != WEFT_OK ||
                        weft_attention_plan_create(group, &options, &plan) != WEFT_OK ||
                        attend(plan, weft_group_rank(group)) != WEFT_OK;
    if (failed)
        fprintf(stderr, "%s\n", weft_last_error());
    weft_attention_plan_destroy(plan);
    weft_group_destroy(group);
    return failed;
}
