/* HMAC-SHA-256, from libgcrypt. It loads in an eighth of the time that OpenSSL takes, and has no
 * exit handler, which would run while a rank's threads still answer connections. */
#include "base/secret.h"

#include "base/library.h"
#include "base/numbers.h"
#include "base/settings.h"

#include <pthread.h>
#include <string.h>

/* As in gcrypt.h, which the build does without. */
enum { GCRY_MD_SHA256 = 8, GCRY_MD_FLAG_HMAC = 2 };

typedef struct gcry_buffer {
    size_t size, offset, length;
    const void *data;
} gcry_buffer;

static struct {
    const char *(*gcry_check_version)(const char *least);
    const char *(*gcry_strerror)(unsigned code);
    unsigned (*gcry_md_hash_buffers)(int algorithm, unsigned flags, void *digest,
                                     const gcry_buffer *buffers, int count);
} gcrypt;

static const char *loaded_version;
static weft_error load_failure;

static void load(void)
{
    static const weft_symbol symbols[] = {WEFT_SYMBOL(gcrypt, gcry_check_version) WEFT_SYMBOL(
        gcrypt, gcry_strerror) WEFT_SYMBOL(gcrypt, gcry_md_hash_buffers)};
    const char *given = weft_setting("WEFT_GCRYPT_LIBRARY");

    if (weft_library_load(given ? given : "libgcrypt.so.20", symbols, WEFT_COUNT_OF(symbols)) ==
        WEFT_OK)
        loaded_version = gcrypt.gcry_check_version(NULL); /* which initialises it */
    else
        weft_error_keep(&load_failure,
                        weft_fail(WEFT_ERR_SYSTEM,
                                  "a group that uses a TCP port needs libgcrypt: install "
                                  "libgcrypt20 (Debian, Ubuntu), libgcrypt (Fedora, conda-forge), "
                                  "or name its libgcrypt.so.20 in WEFT_GCRYPT_LIBRARY (%s)",
                                  weft_last_error()));
}

weft_status weft_hmac_load(const char **version)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, load);
    if (version)
        *version = loaded_version;
    return weft_error_raise(&load_failure);
}

weft_status weft_hmac(const weft_secret *secret, const char *purpose, const void *data,
                      size_t bytes, weft_secret *mac)
{
    const weft_secret key = *secret;
    const gcry_buffer buffers[] = {{.length = sizeof key, .data = &key},
                                   {.length = strlen(purpose) + 1, .data = purpose},
                                   {.length = bytes, .data = data}};

    WEFT_TRY(weft_hmac_load(NULL));
    const unsigned code = gcrypt.gcry_md_hash_buffers(GCRY_MD_SHA256, GCRY_MD_FLAG_HMAC, mac,
                                                      buffers, WEFT_COUNT_OF(buffers));
    if (code != 0)
        return weft_fail(WEFT_ERR_SYSTEM, "libgcrypt cannot compute an HMAC: %s",
                         gcrypt.gcry_strerror(code));
    return WEFT_OK;
}
