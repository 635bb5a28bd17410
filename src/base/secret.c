#include "base/secret.h"

#include "base/numbers.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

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
