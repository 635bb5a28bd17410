/* Calls that are captured into a CUDA graph, and their replays. */
#include "gpu/fixture.h"

#include <string.h>

static void a_graph_replays_its_calls(weft_test *t)
{
    fixture gpu = fixture_open(t->rank);
    const weft_buffer sum = fixture_filled(&gpu, 5, 1), got = fixture_filled(&gpu, 5, 0);
    const weft_p2p_op shift[] = {{WEFT_SEND, sum, 1 - t->rank}, {WEFT_RECV, got, 1 - t->rank}};
    weft_work *live, *captured;

    fixture_begin_capture(gpu.stream);
    CHECK_FAILS(weft_all_reduce(t->group, sum, sum, WEFT_SUM, NULL), WEFT_ERR_INVALID,
                "first collective on a GPU cannot be captured");
    CHECK_FAILS(weft_batch_send_recv(t->group, shift, 2, NULL), WEFT_ERR_INVALID,
                "on a GPU cannot be captured into a graph: run it once before");
    fixture_destroy_graph(fixture_end_capture(gpu.stream));
    CHECK_OK(weft_group_connect_gpu(t->group, gpu.device));
    CHECK_OK(weft_batch_send_recv(t->group, shift, 2, NULL));

    /* weft's threads are still polling this call's event during the capture. */
    fixture_delay(gpu.stream, 0.05);
    CHECK_OK(weft_all_reduce(t->group, got, got, WEFT_SUM, &live));
    CHECK_OK(weft_stream_wait_for(gpu.stream, live));
    fixture_begin_capture(gpu.stream);
    CHECK_OK(weft_all_reduce(t->group, sum, sum, WEFT_SUM, NULL));
    CHECK_OK(weft_batch_send_recv(t->group, shift, 2, &captured));
    CHECK_OK(weft_stream_wait_for(gpu.stream, captured));
    CHECK_FAILS(weft_stream_wait(gpu.stream, 0), WEFT_ERR_INVALID, "being captured");
    CHECK_FAILS(weft_stream_run(gpu.stream, test_hold, NULL, NULL), WEFT_ERR_INVALID, "captured");
    test_complete(live);
    test_complete(captured);
    const fixture_graph graph = fixture_end_capture(gpu.stream);

    CHECK_EQ(fixture_read(&gpu, sum), 1);
    for (int replay = 0; replay < 3; replay++)
        fixture_replay(graph, gpu.stream);
    CHECK_EQ(fixture_read(&gpu, got), 8);
    fixture_destroy_graph(graph);
    fixture_group_works(&gpu, t->group);
    CHECK_OK(weft_group_synchronize_gpu(t->group));
    fixture_close(&gpu);
}

/* Each pair's stream joins the capture, and must be joined again. */
static void a_graph_replays_a_ring(weft_test *t)
{
    const int after = (t->rank + 1) % t->size, before = (t->rank + t->size - 1) % t->size;
    fixture gpu = fixture_open(t->rank);
    const weft_buffer own = fixture_filled(&gpu, 5, t->rank), got = fixture_filled(&gpu, 5, -1);
    const weft_p2p_op there[] = {{WEFT_SEND, own, after}, {WEFT_RECV, got, before}},
                      onward[] = {{WEFT_SEND, got, after}, {WEFT_RECV, own, before}};

    CHECK_OK(weft_batch_send_recv(t->group, there, 2, NULL));
    fixture_begin_capture(gpu.stream);
    CHECK_OK(weft_batch_send_recv(t->group, there, 2, NULL));
    CHECK_OK(weft_batch_send_recv(t->group, onward, 2, NULL));
    const fixture_graph graph = fixture_end_capture(gpu.stream);

    fixture_replay(graph, gpu.stream);
    fixture_replay(graph, gpu.stream);
    CHECK_EQ(fixture_read(&gpu, own), (t->rank + 4 * t->size - 4) % t->size);
    fixture_destroy_graph(graph);
    fixture_close(&gpu);
}

static void clear(const fixture *gpu, weft_buffer buffer)
{
    memset(fixture_on_host(gpu, buffer), 0, buffer.count * sizeof(int32_t));
    fixture_upload(gpu, buffer);
}

typedef enum exit_reason { DIES, DESTROYS, ABORTS, IDLES, OUTCOMES } exit_reason;

/* Rank 0 only replays, and waits as CUDA's users do. */
static void a_replay_ends_without_its_peer(weft_test *t)
{
    static const weft_status statuses[OUTCOMES] = {WEFT_ERR_PEER_LOST, WEFT_ERR_PEER_LOST,
                                                   WEFT_ERR_ABORTED, WEFT_ERR_TIMEOUT};
    static const char *const messages[OUTCOMES] = {
        "rank 1 died or exited, but rank 0 needed its GPU in a replay of all_reduce #2",
        "rank 1 destroyed its group, but rank 0 needed its GPU in a replay of all_reduce #2",
        "rank 1 aborted", "rank 0 timed out in a replay of all_reduce #2"};
    const exit_reason how = t->parameter;
    fixture gpu = fixture_open(t->rank);
    const weft_buffer src = fixture_filled(&gpu, 3, 1), first = fixture_filled(&gpu, 3, 0),
                      second = fixture_filled(&gpu, 3, 0);
    const weft_p2p_op shift[] = {{WEFT_SEND, src, 1 - t->rank}, {WEFT_RECV, first, 1 - t->rank}};

    fixture_group_works(&gpu, t->group);
    CHECK_OK(weft_batch_send_recv(t->group, shift, 2, NULL)); /* an idle communicator beside it */
    test_barrier(t, t->size);
    if (how == IDLES)
        weft_set_thread_timeout(test_short_timeout(1000));
    fixture_begin_capture(gpu.stream);
    CHECK_OK(weft_all_reduce(t->group, src, first, WEFT_SUM, NULL));
    CHECK_OK(weft_all_reduce(t->group, src, second, WEFT_SUM, NULL));
    const fixture_graph graph = fixture_end_capture(gpu.stream);
    weft_set_thread_timeout(0);
    fixture_replay(graph, gpu.stream);
    CHECK(fixture_read(&gpu, first) == 2 && fixture_read(&gpu, second) == 2);
    CHECK_OK(weft_group_synchronize_gpu(t->group));
    test_barrier(t, t->size);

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
        fixture_replay(graph, gpu.stream);
        CHECK(fixture_read(&gpu, first) == FIXTURE_POISON &&
              fixture_read(&gpu, second) == FIXTURE_POISON);
        CHECK_FAILS(weft_group_synchronize_gpu(t->group), statuses[how], messages[how]);
        CHECK_FAILS(weft_barrier(t->group, NULL), statuses[how], messages[how]);
    }
    t->common->flags[0] = 1;
    fixture_destroy_graph(graph);
    fixture_finish(t, &gpu);
}

/* The kernels pair up and end, and only the hosts know that the types differ. */
static void a_mismatch_at_capture_spoils_the_replays(weft_test *t)
{
    fixture gpu = fixture_open(t->rank);
    weft_buffer data = fixture_filled(&gpu, 3, 1);

    fixture_group_works(&gpu, t->group);
    if (t->rank == 1) {
        test_await(&t->common->flags[0], 1);
        data.dtype = WEFT_UINT32;
        CHECK_FAILS(fixture_outcome(&gpu, weft_all_reduce(t->group, data, data, WEFT_SUM, NULL)),
                    WEFT_ERR_MISMATCH, "differ in type");
    } else {
        fixture_begin_capture(gpu.stream);
        CHECK_OK(weft_all_reduce(t->group, data, data, WEFT_SUM, NULL));
        const fixture_graph graph = fixture_end_capture(gpu.stream);
        fixture_replay(graph, gpu.stream);
        t->common->flags[0] = 1;
        CHECK_EQ(fixture_read(&gpu, data), FIXTURE_POISON);
        fixture_destroy_graph(graph);
    }
    fixture_finish(t, &gpu);
}

int main(void)
{
    RUN_ON_GPUS(a_graph_replays_its_calls, 2, .processes = true);
    RUN_ON_GPUS(a_graph_replays_a_ring, 3, .processes = true);
    for (exit_reason how = 0; how < (exit_reason)fixture_take(OUTCOMES, 1); how++)
        RUN_ON_GPUS(a_replay_ends_without_its_peer, 2, .parameter = how, .processes = true);
    RUN_ON_GPUS(a_mismatch_at_capture_spoils_the_replays, 2, .processes = true);
    return test_finish();
}
