/* Whatever start-up reads from another process, damaged in every way. The store's requests are in
 * store/server_test.c. Most of it comes only after a handshake, which these tests therefore make.
 */
#include "base/process.h"
#include "bootstrap/join.h"
#include "bootstrap/store/protocol.h"
#include "support/fuzz.h"
#include "support/harness.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const weft_secret secret = {{1, 2, 3, 4}};
static const int job_ranks[] = {0, 1, 2};

/* Exactly sized, so that the address sanitizer sees any read past the end. */
static char *mutant_of(uint64_t *seed, const char *good)
{
    char text[2 * WEFT_STORE_TEXT_BYTES] = "";

    snprintf(text, sizeof text, "%s", good);
    text[test_mutate(seed, text, strlen(text), sizeof text - 1)] = '\0';
    return strdup(text);
}

static void texts_from_the_store(weft_test *t)
{
    static const char *const roots[] = {"00000000000000ff 127.0.0.1:80", "ff [::1]:65535"};
    uint64_t seed = test_setting("WEFT_TEST_SEED", 0), parsed[3] = {0}, number;
    const uint64_t rounds = test_fuzz_rounds(20000);
    char key[WEFT_SECRET_TEXT_BYTES], message[WEFT_STORE_TEXT_BYTES];
    weft_sockaddr root;
    weft_secret read;
    weft_proof proof = {{5, 6}, secret};

    (void)t;
    weft_words_format(secret.words, WEFT_SECRET_WORDS, key);
    weft_store_proof_format(&proof, message);
    for (uint64_t round = 0; round < rounds; round++) {
        char *texts[] = {mutant_of(&seed, key), mutant_of(&seed, message),
                         mutant_of(&seed, roots[round % 2])};
        parsed[0] += weft_secret_parse(texts[0], "it", &read) == WEFT_OK;
        parsed[1] += weft_store_proof_parse(texts[1], &proof);
        parsed[2] += weft_root_entry_parse(texts[2], &number, &root);
        for (size_t i = 0; i < WEFT_COUNT_OF(texts); i++)
            free(texts[i]);
    }
    for (size_t i = 0; i < WEFT_COUNT_OF(parsed); i++)
        CHECK(parsed[i] > 0 && parsed[i] < rounds);
}

/* The server goes on only if the first message is whole and unchanged, and never to the end. */
static void handshakes(weft_test *t)
{
    uint64_t seed = test_setting("WEFT_TEST_SEED", 0), refusals = 0;
    weft_proof good[2] = {0}, sent[2], replies[3];
    int pair[2];

    (void)t;
    CHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, pair) == 0);
    CHECK_OK(weft_handshake_compose(&(weft_handshake){secret, .is_client = true}, good));
    for (uint64_t round = test_fuzz_rounds(10000); round > 0; round--) {
        weft_handshake server = {secret};
        const size_t count =
            test_mutate(&seed, memcpy(sent, good, sizeof good), sizeof *good, sizeof sent);

        CHECK(write(pair[0], sent, count) == (ssize_t)count);
        const weft_io result = weft_handshake_advance(&server, pair[1]);
        refusals += result == WEFT_IO_CLOSED && errno == EACCES;
        CHECK(result != WEFT_IO_DONE);
        CHECK_EQ(weft_handshake_is_unverified(&server),
                 count < sizeof *good || memcmp(sent, good, sizeof *good) != 0);
        for (int end = 0; end < 2; end++)
            CHECK(read(pair[end], replies, sizeof replies) > 0 || errno == EAGAIN);
    }
    CHECK(refusals > 0 && close(pair[0]) == 0 && close(pair[1]) == 0);
}

static void join_requests(weft_test *t)
{
    const weft_group_config root = {0, 3, .job_ranks = job_ranks},
                            joiner = {1, 3, .job_ranks = job_ranks};
    uint64_t seed = test_setting("WEFT_TEST_SEED", 0), admitted = 0;
    weft_join_request *request = test_alloc(sizeof *request);
    int *claims = test_alloc(sizeof job_ranks);
    weft_join_request good;

    (void)t;
    weft_join_request_init(&good, &joiner);
    for (uint64_t round = test_fuzz_rounds(20000); round > 0; round--) {
        *request = good;
        test_mutate(&seed, request, offsetof(weft_join_request, failure.message), sizeof *request);
        memset(claims, 0, sizeof job_ranks);
        if (weft_join_request_check(claims, &root, request, 1) != WEFT_OK)
            continue;
        CHECK(request->size == 3 && request->rank >= 0 && request->rank < 3);
        admitted++;
    }
    CHECK(admitted > 0);
    free(request);
    free(claims);
}

static void ignore_event(void *context, const weft_error *cause)
{
    (void)context, (void)cause;
}

/* Returns a connection on which the router accepts messages from rank 1. */
static weft_tcp_wait connect_as_rank_1(const weft_sockaddr *address)
{
    weft_tcp_wait connection = {.deadline = UINT64_MAX};
    weft_monitor_msg msg = {WEFT_MSG_CONNECT, .value = 1};
    weft_secret bound;

    CHECK_OK(weft_handshake_secret(&secret, address, &bound));
    CHECK_OK(weft_handshake_connect(address, &bound, &connection));
    CHECK_OK(weft_tcp_send(&connection, &msg, sizeof msg));
    CHECK_OK(weft_tcp_receive(&connection, &msg, sizeof msg));
    CHECK_EQ(msg.kind, WEFT_MSG_ACCEPT);
    return connection;
}

/* Messages of every kind, some for an unknown group, each with a damaged status as its payload. */
static void send_messages(weft_remote_monitor *monitor, const weft_sockaddr *address,
                          uint64_t *seed, uint64_t count)
{
    enum { ROOM = 1024 };
    const weft_tcp_wait connection = connect_as_rank_1(address);
    weft_chain chain;
    char replies[1 << 16];

    for (; count > 0; count--) {
        struct {
            weft_monitor_msg msg;
            char payload[ROOM];
        } sent = {{(uint32_t)test_random(seed, WEFT_MSG_KINDS + 1), .group = count % 8 == 0,
                   .value = test_random(seed, 5) - 1}};
        const size_t sizes[] = {0, sizeof(weft_error),
                                sizeof(weft_rank_status) + offsetof(weft_chain, hops)};

        sent.msg.bytes = (uint32_t)test_mutate(seed, sent.payload, sizes[count % 3], ROOM);
        CHECK_OK(weft_tcp_send(&connection, &sent, sizeof sent.msg + sent.msg.bytes));
        weft_remote_monitor_progress(monitor);
        weft_node_trace(weft_remote_monitor_node(monitor), 1, &chain);
        weft_chain_describe(&chain, &(weft_text){""}, WEFT_MESSAGE_BYTES / 2);
        weft_tcp_read(connection.fd, replies, sizeof replies, &(size_t){0});
    }
    weft_fd_close(connection.fd);
}

/* A rank's exit reason is final, so every few messages get a new monitor. */
static void messages_to_a_monitor(weft_test *t)
{
    enum { MESSAGES = 100 };
    static const _Atomic uint64_t owner = 1;
    uint64_t seed = test_setting("WEFT_TEST_SEED", 0), broken = 0;
    weft_peer_info infos[3] = {0};
    weft_remote_monitor *monitor;
    weft_router *router;
    int listeners[3]; /* ranks 1 and 2 never answer at theirs */

    (void)t;
    for (uint64_t round = test_fuzz_rounds(5000) / MESSAGES; round > 0; round--) {
        for (int rank = 0; rank < 3; rank++) {
            CHECK_OK(weft_sockaddr_resolve("127.0.0.1", 0, &infos[rank].address));
            CHECK_OK(weft_tcp_listen(&infos[rank].address, &listeners[rank]));
        }
        CHECK_OK(weft_router_create(0, 3, infos, &secret, listeners[0], &router));
        weft_group_report *report = weft_group_report_create(0, 3, job_ranks);
        CHECK_OK(weft_remote_monitor_start(
            &(weft_remote_monitor_setup){0, 3, infos, router, .address = "", .job_ranks = job_ranks,
                                         .report = report, .machine_ranks = 3, .owner = &owner,
                                         .on_event = ignore_event},
            1, &monitor));
        send_messages(monitor, &infos[0].address, &seed, MESSAGES);
        broken += weft_remote_monitor_is_broken(monitor);
        weft_remote_monitor_stop(monitor);
        weft_router_destroy(router);
        weft_report_free(&report->head);
        weft_fd_close(listeners[1]);
        weft_fd_close(listeners[2]);
    }
    CHECK(broken > 0);
}

int main(void)
{
    RUN(texts_from_the_store, 1, .no_group = true);
    RUN(handshakes, 1, .no_group = true);
    RUN(join_requests, 1, .no_group = true);
    RUN(messages_to_a_monitor, 1, .no_group = true);
    return test_finish();
}
