#include "base/secret.h"

#include "base/numbers.h"
#include "base/settings.h"
#include "bootstrap/store/directory.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

weft_status weft_random(void *data, size_t bytes)
{
    return getrandom(data, bytes, 0) == (ssize_t)bytes ? WEFT_OK
                                                       : weft_fail_errno("cannot get random bytes");
}

void weft_words_format(const uint64_t *words, size_t count, char *text)
{
    for (size_t i = 0; i < count; i++)
        snprintf(text + i * WEFT_WORD_DIGITS, WEFT_WORD_DIGITS + 1, "%016" PRIx64, words[i]);
}

const char *weft_words_parse(const char *text, uint64_t *words, size_t count)
{
    if (strspn(text, "0123456789abcdefABCDEF") < count * WEFT_WORD_DIGITS)
        return NULL;
    for (size_t i = 0; i < count; i++, text += WEFT_WORD_DIGITS) {
        char digits[WEFT_WORD_DIGITS + 1] = "";
        words[i] = strtoull(memcpy(digits, text, WEFT_WORD_DIGITS), NULL, 16);
    }
    return text;
}

weft_status weft_secret_generate(char text[WEFT_SECRET_TEXT_BYTES])
{
    weft_secret secret;

    WEFT_TRY(weft_random(&secret, sizeof secret));
    weft_words_format(secret.words, WEFT_SECRET_WORDS, text);
    return WEFT_OK;
}

static const char *skip_space(const char *text)
{
    while (isspace((unsigned char)*text))
        text++;
    return text;
}

weft_status weft_secret_parse(const char *text, const char *source, weft_secret *secret)
{
    static const char byte_order_mark[] = "\xef\xbb\xbf";

    if (strncmp(text, byte_order_mark, strlen(byte_order_mark)) == 0)
        text += strlen(byte_order_mark);
    const char *rest = weft_words_parse(skip_space(text), secret->words, WEFT_SECRET_WORDS);
    if (rest && *skip_space(rest) == '\0')
        return WEFT_OK;
    return weft_fail(WEFT_ERR_INVALID,
                     "%s must be %d hexadecimal digits and nothing else, such as the output of "
                     "`openssl rand -hex 32`",
                     source, WEFT_SECRET_TEXT_BYTES - 1);
}

bool weft_secrets_equal(const weft_secret *a, const weft_secret *b)
{
    uint64_t difference = 0;

    for (size_t i = 0; i < WEFT_SECRET_WORDS; i++)
        difference |= a->words[i] ^ b->words[i];
    return difference == 0;
}

uint64_t weft_secret_digest(const weft_secret *secret)
{
    uint64_t digest = 0;

    for (size_t i = 0; i < WEFT_SECRET_WORDS; i++)
        digest = weft_hash(digest, secret->words[i]);
    return digest;
}

weft_text weft_secret_name(const weft_secret *secret)
{
    weft_text name = {""};

    weft_words_format(&(uint64_t){weft_secret_digest(secret)}, 1, name.chars);
    return name;
}

/* ---- The file */

static weft_status find_folder(char folder[PATH_MAX])
{
    const char *home = weft_setting("HOME");
    struct passwd entry, *user = NULL;
    char texts[4096];

    if (!home && getpwuid_r(geteuid(), &entry, texts, sizeof texts, &user) == 0 && user)
        home = user->pw_dir;
    if (!home)
        return weft_fail(WEFT_ERR_SYSTEM, "HOME is not set");
    if (snprintf(folder, PATH_MAX, "%s/.weft", home) >= PATH_MAX)
        return weft_fail(WEFT_ERR_SYSTEM, "HOME is longer than a path may be");
    return WEFT_OK;
}

/* Of several ranks that make it at once, one wins, and all read that one's. */
static weft_status make_file(const char *folder)
{
    const weft_store store = weft_directory_store(folder);
    char text[WEFT_SECRET_TEXT_BYTES];

    WEFT_TRY(weft_secret_generate(text));
    return store.agree(store.context, "key", text, sizeof text);
}

static weft_status read_file(int fd, const char *path, weft_secret *secret)
{
    char text[4 * WEFT_SECRET_TEXT_BYTES] = "";
    struct stat info;

    if (fd < 0 || fstat(fd, &info) != 0 || read(fd, text, sizeof text - 1) < 0)
        return weft_fail_errno("cannot read %s", path);
    if (info.st_uid != geteuid())
        return weft_fail(WEFT_ERR_INVALID, "%s belongs to user %u, but must be this user's", path,
                         (unsigned)info.st_uid);
    if (info.st_mode & (S_IRWXG | S_IRWXO))
        return weft_fail(WEFT_ERR_INVALID,
                         "%s has the mode %o, so other users may know it: delete it, or run "
                         "`chmod 600` on it",
                         path, (unsigned)info.st_mode & ACCESSPERMS);
    if (weft_secret_parse(text, path, secret) != WEFT_OK)
        return weft_fail(WEFT_ERR_INVALID,
                         "%s must hold %d hexadecimal digits and nothing else: delete it to get a "
                         "new one",
                         path, WEFT_SECRET_TEXT_BYTES - 1);
    return WEFT_OK;
}

weft_status weft_secret_read_home(bool may_make, weft_secret *secret, weft_text *path)
{
    enum { FLAGS = O_RDONLY | O_CLOEXEC | O_NONBLOCK };
    char folder[PATH_MAX], file[PATH_MAX + sizeof "/key"];

    WEFT_TRY(find_folder(folder));
    snprintf(file, sizeof file, "%s/key", folder);
    weft_text_add(path, "%s", file);

    int fd = open(file, FLAGS);
    if (fd < 0 && errno == ENOENT) {
        if (!may_make)
            return weft_fail(WEFT_ERR_RESOURCE, "%s, which is made on first use", file);
        WEFT_TRY(make_file(folder));
        fd = open(file, FLAGS);
    }
    const weft_status status = read_file(fd, file, secret);
    if (fd >= 0)
        close(fd);
    return status;
}
