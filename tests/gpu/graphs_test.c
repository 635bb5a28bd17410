/* Calls that are captured into a CUDA graph, and their replays. */
#include "gpu/rig.h"

#include <string.h>

static void a_graph_replays_its_calls(weft_test *t)
{
    rig gpu = rig_open(t->rank);
    const weft_buffer sum = rig_filled(&gpu, 5, 1), got = rig_filled(&gpu, 5, 0);
    const weft_p2p_op shift[] = {{WEFT_SEND, sum, 1 - t->rank}, {WEFT_RECV, got, 1 - t->rank}};
    weft_work *live, *captured;

    rig_begin_capture(gpu.stream);
    CHECK_FAILS(weft_all_reduce(t->group, sum, sum, WEFT_SUM, NULL), WEFT_ERR_INVALID,
                "first collective on a GPU cannot be captured");
    CHECK_FAILS(weft_batch_send_recv(t->group, shift, 2, NULL), WEFT_ERR_INVALID,
                "on a GPU cannot be captured into a graph: run it once before");
    rig_destroy_graph(rig_end_capture(gpu.stream));
    CHECK_OK(weft_group_connect_gpu(t->group, gpu.device));
    CHECK_OK(weft_batch_send_recv(t->group, shift, 2, NULL));

    /* weft's threads are still asking CUDA about this one during the capture. */
    rig_delay(gpu.stream, 0.05);
    CHECK_OK(weft_all_reduce(t->group, got, got, WEFT_SUM, &live));
    CHECK_OK(weft_stream_wait_for(gpu.stream, live));
    rig_begin_capture(gpu.stream);
    CHECK_OK(weft_all_reduce(t->group, sum, sum, WEFT_SUM, NULL));
    CHECK_OK(weft_batch_send_recv(t->group, shift, 2, &captured));
    CHECK_OK(weft_stream_wait_for(gpu.stream, captured));
    CHECK_FAILS(weft_stream_wait(gpu.stream, 0), WEFT_ERR_INVALID, "being captured");
    CHECK_FAILS(weft_stream_run(gpu.stream, test_hold, NULL, NULL), WEFT_ERR_INVALID, "captured");
    test_complete(live);
    test_complete(captured);
    const rig_graph graph = rig_end_capture(gpu.stream);

    CHECK_EQ(rig_read(&gpu, sum), 1);
    for (int replay = 0; replay < 3; replay++)
        rig_replay(graph, gpu.stream);
    CHECK_EQ(rig_read(&gpu, got), 8);
    rig_destroy_graph(graph);
    rig_group_works(&gpu, t->group);
    CHECK_OK(weft_group_synchronize_gpu(t->group));
    rig_close(&gpu);
}

/* Each pair's stream joins the capture, and must be joined again. */
static void a_graph_replays_a_ring(weft_test *t)
{
    const int after = (t->rank + 1) % t->size, before = (t->rank + t->size - 1) % t->size;
    rig gpu = rig_open(t->rank);
    const weft_buffer own = rig_filled(&gpu, 5, t->rank), got = rig_filled(&gpu, 5, -1);
    const weft_p2p_op there[] = {{WEFT_SEND, own, after}, {WEFT_RECV, got, before}},
                      onward[] = {{WEFT_SEND, got, after}, {WEFT_RECV, own, before}};

    CHECK_OK(weft_batch_send_recv(t->group, there, 2, NULL));
    rig_begin_capture(gpu.stream);
    CHECK_OK(weft_batch_send_recv(t->group, there, 2, NULL));
    CHECK_OK(weft_batch_send_recv(t->group, onward, 2, NULL));
    const rig_graph graph = rig_end_capture(gpu.stream);

    rig_replay(graph, gpu.stream);
    rig_replay(graph, gpu.stream);
    CHECK_EQ(rig_read(&gpu, own), (t->rank + 4 * t->size - 4) % t->size);
    rig_destroy_graph(graph);
    rig_close(&gpu);
}

static void clear(const rig *gpu, weft_buffer buffer)
{
    memset(rig_on_host(gpu, buffer), 0, buffer.count * sizeof(int32_t));
    rig_upload(gpu, buffer);
}

typedef enum exit_reason { DIES, DESTROYS, ABORTS, IDLES, FATES } exit_reason;

/* Rank 0 only replays, and waits as CUDA's users do. */
static void a_replay_ends_without_its_peer(weft_test *t)
{
    static const weft_status statuses[FATES] = {WEFT_ERR_PEER_LOST, WEFT_ERR_PEER_LOST,
                                                WEFT_ERR_ABORTED, WEFT_ERR_TIMEOUT};
    static const char *const messages[FATES] = {
        "rank 1 died or exited, but rank 0 needed its GPU in a replay of all_reduce #2",
        "rank 1 destroyed its group, but rank 0 needed its GPU in a replay of all_reduce #2",
        "rank 1 aborted", "rank 0 timed out in a replay of all_reduce #2"};
    const exit_reason how = t->parameter;
    rig gpu = rig_open(t->rank);
    const weft_buffer src = rig_filled(&gpu, 3, 1), first = rig_filled(&gpu, 3, 0),
                      second = rig_filled(&gpu, 3, 0);
    const weft_p2p_op shift[] = {{WEFT_SEND, src, 1 - t->rank}, {WEFT_RECV, first, 1 - t->rank}};

    rig_group_works(&gpu, t->group);
    CHECK_OK(weft_batch_send_recv(t->group, shift, 2, NULL)); /* an idle communicator beside it */
    test_meet(t, t->size);
    if (how == IDLES)
        weft_set_thread_timeout(test_short_timeout(1000));
    rig_begin_capture(gpu.stream);
    CHECK_OK(weft_all_reduce(t->group, src, first, WEFT_SUM, NULL));
    CHECK_OK(weft_all_reduce(t->group, src, second, WEFT_SUM, NULL));
    const rig_graph graph = rig_end_capture(gpu.stream);
    weft_set_thread_timeout(0);
    rig_replay(graph, gpu.stream);
    CHECK(rig_read(&gpu, first) == 2 && rig_read(&gpu, second) == 2);
    CHECK_OK(weft_group_synchronize_gpu(t->group));
    test_meet(t, t->size);

    if (t->rank == 1) {
        if (how == DIES)
            test_die(t);
        if (how == ABORTS)
            weft_group_abort(t->group, NULL);
        if (how == IDLES)
            test_await(&t->common->flags[0], 1);
    }
    for (int replay = 0; t->rank == 0 && replay < 3; replay++) {
        clear(&gpu, first);
        clear(&gpu, second);
        rig_replay(graph, gpu.stream);
        CHECK(rig_read(&gpu, first) == RIG_POISON && rig_read(&gpu, second) == RIG_POISON);
        CHECK_FAILS(weft_group_synchronize_gpu(t->group), statuses[how], messages[how]);
        CHECK_FAILS(weft_barrier(t->group, NULL), statuses[how], messages[how]);
    }
    t->common->flags[0] = 1;
    rig_destroy_graph(graph);
    rig_finish(t, &gpu);
}

/* The kernels pair up and end, and only the hosts know that the types differ. */
static void a_mismatch_at_capture_spoils_the_replays(weft_test *t)
{
    rig gpu = rig_open(t->rank);
    weft_buffer data = rig_filled(&gpu, 3, 1);

    rig_group_works(&gpu, t->group);
    if (t->rank == 1) {
        test_await(&t->common->flags[0], 1);
        data.dtype = WEFT_UINT32;
        CHECK_FAILS(rig_outcome(&gpu, weft_all_reduce(t->group, data, data, WEFT_SUM, NULL)),
                    WEFT_ERR_MISMATCH, "differ in type");
    } else {
        rig_begin_capture(gpu.stream);
        CHECK_OK(weft_all_reduce(t->group, data, data, WEFT_SUM, NULL));
        const rig_graph graph = rig_end_capture(gpu.stream);
        rig_replay(graph, gpu.stream);
        t->common->flags[0] = 1;
        CHECK_EQ(rig_read(&gpu, data), RIG_POISON);
        rig_destroy_graph(graph);
    }
    rig_finish(t, &gpu);
}

int main(void)
{
    RUN_ON_GPUS(a_graph_replays_its_calls, 2, .processes = true);
    RUN_ON_GPUS(a_graph_replays_a_ring, 3, .processes = true);
    for (exit_reason how = 0; how < (exit_reason)rig_take(FATES, 1); how++)
        RUN_ON_GPUS(a_replay_ends_without_its_peer, 2, .parameter = how, .processes = true);
    RUN_ON_GPUS(a_mismatch_at_capture_spoils_the_replays, 2, .processes = true);
    return test_finish();
}
