/* A secret's text and file, the HMAC, and the handshake. */
#include "bootstrap/store/job_secret.h"
#include "net/handshake.h"
#include "support/harness.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define DIGITS "0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef"

static void a_secret_may_be_typed_in_many_ways(weft_test *t)
{
    static const char *const same[] = {
        DIGITS "\n", DIGITS "\r\n", " \t" DIGITS " ", ("\xef\xbb\xbf" DIGITS),
        "0123456789ABCDEF0123456789ABCDEF0123456789ABCDEF0123456789ABCDEF"};
    static const char *const bad[] = {"",          "hunter2",         DIGITS "0", "\"" DIGITS "\"",
                                      "0x" DIGITS, DIGITS " " DIGITS, &DIGITS[1]};
    const weft_secret want = {
        {0x0123456789abcdef, 0x0123456789abcdef, 0x0123456789abcdef, 0x0123456789abcdef}};
    weft_secret got;

    (void)t;
    for (size_t i = 0; i < WEFT_COUNT_OF(same); i++) {
        CHECK_OK(weft_secret_parse(same[i], "it", &got));
        CHECK(weft_secrets_equal(&got, &want));
    }
    for (size_t i = 0; i < WEFT_COUNT_OF(bad); i++) {
        CHECK_FAILS(weft_secret_parse(bad[i], "it", &got), WEFT_ERR_INVALID,
                    "it must be 64 hexadecimal digits");
        CHECK(!strstr(weft_last_error(), "0123"));
    }
}

/* The ranks make the file at once. */
static void the_file_is_made_once_and_is_private(weft_test *t)
{
    weft_text path = {""};
    weft_secret own, all[4];
    struct stat info;

    umask(0);
    CHECK_OK(weft_secret_read_home(true, &own, &path));
    CHECK_OK(weft_all_gather(t->group, BUFFER(own.words, WEFT_UINT64),
                             (weft_buffer){all, 4 * (size_t)WEFT_SECRET_WORDS, WEFT_UINT64}, NULL));
    for (size_t i = 0; i < WEFT_COUNT_OF(all); i++)
        CHECK(weft_secrets_equal(&own, &all[i]));
    CHECK(stat(path.chars, &info) == 0 && (info.st_mode & ACCESSPERMS) == 0600);
    if (t->rank > 0)
        return;
    test_await(&t->common->finished, t->size - 1);
    CHECK(chmod(path.chars, 0640) == 0);
    CHECK_FAILS(weft_secret_read_home(true, &own, &(weft_text){""}), WEFT_ERR_INVALID,
                "has the mode 640, so other users may know it");
    CHECK(unlink(path.chars) == 0);
    CHECK_OK(weft_secret_read_home(true, &own, &(weft_text){""}));
    CHECK(!weft_secrets_equal(&own, &all[0]));
    CHECK(unlink(path.chars) == 0);
}

/* From Python: hmac.digest(bytes(range(32)), b"purpose\0data", "sha256") */
static void the_hmac_is_sha_256s(weft_test *t)
{
    static const char want[] = "2f78be185f75ba7111f1b05d5da361f45ef26a1b909f5e725b9276fbe5f81d12";
    unsigned char key[sizeof(weft_secret)];
    char got[sizeof want];
    weft_secret secret;

    (void)t;
    for (size_t i = 0; i < sizeof key; i++)
        key[i] = (unsigned char)i;
    memcpy(&secret, key, sizeof key);
    CHECK_OK(weft_hmac(&secret, "purpose", "data", 4, &secret));
    for (size_t i = 0; i < sizeof key; i++)
        snprintf(got + 2 * i, 3, "%02x", ((unsigned char *)&secret)[i]);
    CHECK_CONTAINS(got, want);
}

/* Returns how many messages were accepted. */
static int shake_hands(weft_secret of_client, weft_secret of_server, weft_proof *recording)
{
    weft_handshake ends[] = {{of_client, .is_client = true}, {of_server}};

    for (int i = 0; i < WEFT_HANDSHAKE_MESSAGES; i++) {
        CHECK_OK(weft_handshake_compose(&ends[i % 2], &recording[i]));
        if (weft_handshake_verify(&ends[1 - i % 2], &recording[i]) != WEFT_OK)
            return i;
    }
    CHECK(weft_handshake_is_done(&ends[0]) && weft_handshake_is_done(&ends[1]));
    return WEFT_HANDSHAKE_MESSAGES;
}

static void a_handshake_cannot_be_guessed_replayed_or_relayed(weft_test *t)
{
    const weft_secret secret = {{1, 2, 3, 4}};
    weft_proof recording[WEFT_HANDSHAKE_MESSAGES], fresh;
    weft_secret bound[2];

    (void)t;
    for (size_t bit = 0; bit < CHAR_BIT * sizeof secret; bit++) {
        weft_secret other = secret;
        other.words[bit / 64] ^= UINT64_C(1) << bit % 64;
        CHECK_EQ(shake_hands(other, secret, recording), 0);
    }
    for (int i = 0; i < 2; i++) {
        weft_sockaddr port;
        CHECK_OK(weft_sockaddr_resolve("127.0.0.1", 1000 + i, &port));
        CHECK_OK(weft_handshake_secret(&secret, &port, &bound[i]));
    }
    CHECK_EQ(shake_hands(bound[0], bound[1], recording), 0);
    CHECK_EQ(shake_hands(secret, secret, recording), WEFT_HANDSHAKE_MESSAGES);

    weft_handshake server = {secret}, client = {secret, .is_client = true};
    CHECK_OK(weft_handshake_verify(&server, &recording[0]));
    CHECK_OK(weft_handshake_compose(&server, &fresh));
    CHECK_EQ(weft_handshake_verify(&server, &recording[2]), WEFT_ERR_REFUSED);
    CHECK_EQ(weft_handshake_verify(&server, &fresh), WEFT_ERR_REFUSED);
    CHECK_OK(weft_handshake_compose(&client, &fresh));
    CHECK_EQ(weft_handshake_verify(&client, &recording[1]), WEFT_ERR_REFUSED);
    CHECK_EQ(weft_handshake_verify(&client, &fresh), WEFT_ERR_REFUSED);
}

int main(void)
{
    char home[] = "/tmp/weft-test-XXXXXX", folder[sizeof home + sizeof "/.weft"];

    CHECK(mkdtemp(home) && setenv("HOME", home, true) == 0);
    RUN(a_secret_may_be_typed_in_many_ways, 1, .no_group = true);
    RUN(the_file_is_made_once_and_is_private, 4, .processes = true);
    RUN(the_hmac_is_sha_256s, 1, .no_group = true);
    RUN(a_handshake_cannot_be_guessed_replayed_or_relayed, 1, .no_group = true);
    snprintf(folder, sizeof folder, "%s/.weft", home);
    CHECK(rmdir(folder) == 0 && rmdir(home) == 0);
    return test_finish();
}
