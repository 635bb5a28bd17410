/* Rank 0's store, and what anyone may send to its port. */
#include "base/process.h"
#include "bootstrap/store/client.h"
#include "bootstrap/store/key.h"
#include "bootstrap/store/protocol.h"
#include "bootstrap/store/server.h"
#include "support/fuzz.h"
#include "support/harness.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { ROOM = 2 * WEFT_STORE_REQUEST_BYTES };

static const weft_job_secret job = {true, {{1, 2, 3, 4}}};

static void random_text(uint64_t *seed, char *text)
{
    const size_t length = test_random(seed, WEFT_STORE_TEXT_BYTES);

    for (size_t i = 0; i < length; i++)
        text[i] = (char)(1 + test_random(seed, 255));
    text[length] = '\0';
}

/* A good request, with up to three changes: a byte, an awkward number, or another length. */
static size_t mutant(uint64_t *seed, char bytes[ROOM])
{
    static const uint64_t numbers[] = {0, 1, 127, 128, 1U << 31, UINT64_MAX - 7, UINT64_MAX};
    weft_store_request request;

    random_text(seed, request.key);
    random_text(seed, request.value);
    memset(bytes, 'x', ROOM);
    size_t count = weft_store_request_write(&request, bytes);
    const size_t lengths_at[] = {6, 14 + strlen(request.key), 22 + strlen(request.key)};

    for (uint64_t changes = test_random(seed, 4); changes > 0; changes--) {
        const uint64_t change = test_random(seed, 3);
        if (change == 0)
            bytes[test_random(seed, count + 1) % ROOM] = (char)test_random(seed, 256);
        else if (change == 1)
            memcpy(bytes + lengths_at[test_random(seed, 3)],
                   &numbers[test_random(seed, WEFT_COUNT_OF(numbers))], sizeof *numbers);
        else
            count = test_random(seed, ROOM);
    }
    return count;
}

/* Exactly sized, so that the address sanitizer sees any read past the end. */
static weft_parse parse(const char *bytes, size_t count, weft_store_request *request, size_t *taken)
{
    char *copy = memcpy(test_alloc(count), bytes, count);
    const weft_parse outcome = weft_store_request_parse(copy, count, request, taken);

    free(copy);
    return outcome;
}

static void the_parser_takes_only_what_a_client_writes(weft_test *t)
{
    uint64_t seed = test_setting("WEFT_TEST_SEED", 0), outcomes[3] = {0};
    char bytes[ROOM], again[ROOM];
    size_t taken;
    weft_store_request request;

    (void)t;
    for (uint64_t round = test_fuzz_rounds(100000); round > 0; round--) {
        const size_t count = mutant(&seed, bytes);
        const weft_parse outcome = parse(bytes, count, &request, &taken);

        outcomes[outcome]++;
        CHECK(outcome != WEFT_INCOMPLETE || count < WEFT_STORE_REQUEST_BYTES);
        if (outcome != WEFT_PARSED)
            continue;
        CHECK_EQ(weft_store_request_write(&request, again), taken);
        CHECK(taken <= count && memcmp(bytes, again, taken) == 0);
        CHECK_EQ(parse(bytes, test_random(&seed, taken), &request, &taken), WEFT_INCOMPLETE);
    }
    CHECK(outcomes[WEFT_INCOMPLETE] > 0 && outcomes[WEFT_PARSED] > 0 &&
          outcomes[WEFT_MALFORMED] > 0);
}

static weft_store_server *start_server(weft_store_client *client)
{
    weft_store_server *server;
    int fd;

    *client = (weft_store_client){.timeout_ms = TEST_TIMEOUT_MS, .job = &job};
    CHECK_OK(weft_sockaddr_resolve("127.0.0.1", 0, &client->server));
    CHECK_OK(weft_tcp_listen(&client->server, &fd));
    weft_fd_close(fd);
    CHECK_OK(weft_store_server_start(client->server, &job.secret, &server));
    CHECK(server);
    return server;
}

static void check_agreement(weft_store_client *client, const char *key, const char *proposal,
                            const char *want)
{
    const weft_store store = weft_tcp_store(client);
    char value[WEFT_STORE_TEXT_BYTES];

    snprintf(value, sizeof value, "%s", proposal);
    CHECK_OK(weft_store_agree(&store, key, value, sizeof value));
    CHECK(strcmp(value, want) == 0);
}

static void the_first_proposal_stays(weft_test *t)
{
    weft_store_client client;
    weft_store_server *server = start_server(&client), *second;

    (void)t;
    check_agreement(&client, "a", "", "");
    check_agreement(&client, "a", "first", "first");
    check_agreement(&client, "a", "second", "first");
    check_agreement(&client, "a", "", "first");
    check_agreement(&client, "b", "second", "second");
    CHECK_OK(weft_store_server_start(client.server, &job.secret, &second));
    CHECK(!second);
    weft_store_client_close(&client);
    weft_store_server_stop(server);
    test_await_no_threads();
}

/* A request with no handshake before it. */
static void propose_unproven(const weft_sockaddr *server, const char *key)
{
    const weft_tcp_wait connection = {weft_tcp_connect(server), UINT64_MAX};
    weft_store_request request = {"", "theirs"};
    char bytes[ROOM];

    snprintf(request.key, sizeof request.key, "/%s", key);
    CHECK_OK(weft_tcp_send(&connection, bytes, weft_store_request_write(&request, bytes)));
    memset(bytes, 0, sizeof bytes);
    CHECK_EQ(weft_tcp_receive(&connection, bytes, sizeof bytes), WEFT_ERR_PEER_LOST);
    CHECK(!memmem(bytes, sizeof bytes, "ours", 4));
    weft_fd_close(connection.fd);
}

static void an_outsider_neither_reads_nor_writes(weft_test *t)
{
    weft_store_client client;
    weft_store_server *server = start_server(&client);
    weft_store_client outsider = {client.server, TEST_TIMEOUT_MS,
                                  &(weft_job_secret){true, {{1, 2, 3, 5}}, {"a guess"}}};
    const weft_store store = weft_tcp_store(&outsider);
    char value[WEFT_STORE_TEXT_BYTES] = "theirs";

    (void)t;
    check_agreement(&client, "taken", "ours", "ours");
    check_agreement(&client, WEFT_TURNED_AWAY_ENTRY, "", "");
    CHECK_FAILS(weft_store_agree(&store, "free", value, sizeof value), WEFT_ERR_REFUSED,
                "turned away, because its secret, from a guess, is not rank 0's");
    propose_unproven(&client.server, "taken");
    propose_unproven(&client.server, "free");
    check_agreement(&client, "free", "", "");
    check_agreement(&client, WEFT_TURNED_AWAY_ENTRY, "", "yes");
    weft_store_client_close(&client);
    weft_store_server_stop(server);
}

static void evicted_clients_reconnect(weft_test *t)
{
    enum { CLIENTS = 200 };
    weft_store_client *clients = test_alloc(CLIENTS * sizeof *clients);
    weft_store_server *server = start_server(clients);

    (void)t;
    for (int i = 1; i < CLIENTS; i++)
        clients[i] = clients[0];
    for (int i = 0; i < 2 * CLIENTS; i++)
        check_agreement(&clients[i % CLIENTS], "key", i == 0 ? "first" : "", "first");
    for (int i = 0; i < CLIENTS; i++)
        weft_store_client_close(&clients[i]);
    weft_store_server_stop(server);
    free(clients);
}

static void it_listens_on_the_given_address_only(weft_test *t)
{
    weft_store_client client;
    weft_store_server *server = start_server(&client);
    weft_sockaddr other;
    int fd;

    (void)t;
    /* That would fail if the store had the port on every address. */
    CHECK_OK(weft_sockaddr_resolve("127.0.0.2", weft_sockaddr_port(&client.server), &other));
    CHECK_OK(weft_tcp_listen(&other, &fd));
    weft_fd_close(fd);
    weft_store_server_stop(server);
}

/* Garbage, requests that claim or have megabytes, and more silent clients than it keeps. */
static void bad_clients_neither_crash_nor_stall_it(weft_test *t)
{
    enum { CLIENTS = 400, FLOOD = 4 << 20 };
    weft_store_client client;
    weft_store_server *server = start_server(&client);
    char *flood = test_alloc(FLOOD);
    uint64_t seed = 0;
    int fds[CLIENTS];

    (void)t;
    check_agreement(&client, "weft-key", "kept", "kept");
    for (int i = 0; i < CLIENTS; i++) {
        const weft_tcp_wait connection = {fds[i] = weft_tcp_connect(&client.server), UINT64_MAX};
        const size_t count = mutant(&seed, flood);
        CHECK(connection.fd >= 0);
        if (i % 2 == 0)
            weft_tcp_send(&connection, flood, i % 50 == 0 ? FLOOD : count);
        if (i % 40 == 0)
            check_agreement(&client, "weft-key", "other", "kept");
    }
    check_agreement(&client, "last", "value", "value");
    for (int i = 0; i < CLIENTS; i++)
        weft_fd_close(fds[i]);
    weft_store_server_stop(server);
    free(flood);
}

int main(void)
{
    RUN(the_parser_takes_only_what_a_client_writes, 1, .no_group = true);
    RUN(the_first_proposal_stays, 1, .no_group = true);
    RUN(an_outsider_neither_reads_nor_writes, 1, .no_group = true);
    RUN(evicted_clients_reconnect, 1, .no_group = true);
    RUN(it_listens_on_the_given_address_only, 1, .no_group = true);
    RUN(bad_clients_neither_crash_nor_stall_it, 1, .no_group = true);
    return test_finish();
}
