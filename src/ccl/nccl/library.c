#include "ccl/nccl/library.h"

#include "base/numbers.h"
#include "base/settings.h"

#include <dlfcn.h>
#include <glob.h>
#include <libgen.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#define SONAME "libnccl.so.2"

weft_nccl_functions weft_nccl_library;

/* Set once, by `load`. */
static weft_error failure;
static int loaded_version;

weft_status weft_nccl_check(const char *what, ncclResult_t result)
{
    if (result == ncclSuccess || result == ncclInProgress)
        return WEFT_OK;
    /* NCCL ignores the communicator here, and keeps one message for the process. */
    const char *detail = weft_nccl_library.ncclGetLastError(NULL);
    return weft_fail(WEFT_ERR_SYSTEM, "%s failed with NCCL error %d: %s%s%s", what, (int)result,
                     weft_nccl_library.ncclGetErrorString(result), *detail ? ": " : "", detail);
}

/* Finds NCCL's wheel in the environment that weft is installed in. `path` has PATH_MAX bytes. */
static bool find_wheel(char *path)
{
    char command[PATH_MAX] = "", pattern[2 * PATH_MAX];
    Dl_info library;
    glob_t found;

    /* The library lies in site-packages/weft/lib, and the command in bin. */
    dladdr(&loaded_version, &library);
    snprintf(path, PATH_MAX, "%s", library.dli_fname);
    snprintf(pattern, sizeof pattern, "%s/../../nvidia/nccl/lib/" SONAME, dirname(path));
    if (realpath(pattern, path))
        return true;
    if (!realpath("/proc/self/exe", command))
        return false;
    snprintf(pattern, sizeof pattern, "%s/../lib/python3*/*-packages/nvidia/nccl/lib/" SONAME,
             dirname(command));
    const bool exists = glob(pattern, 0, NULL, &found) == 0 && realpath(found.gl_pathv[0], path);
    globfree(&found);
    return exists;
}

/* A process has one NCCL. The wheel's comes before the system's, because a PyTorch that is imported
 * later takes whichever is loaded, and may need the wheel's version. */
static const char *choose_file(char *path)
{
    const char *named = weft_setting("WEFT_NCCL_LIBRARY");

    if (named)
        return named;
    return !dlopen(SONAME, RTLD_NOW | RTLD_NOLOAD) && find_wheel(path) ? path : SONAME;
}

weft_text weft_nccl_version_text(int version)
{
    return weft_format("%d.%d.%d", version / 10000, version / 100 % 100, version % 100);
}

static void load(void)
{
#define SYMBOL(name) WEFT_SYMBOL(weft_nccl_library, name)
    static const weft_symbol symbols[] = {
        {"ncclAlltoAll", (void *)&weft_nccl_library.ncclAlltoAll, .optional = true},
        {"ncclCommRevoke", (void *)&weft_nccl_library.ncclCommRevoke, .optional = true},
        WEFT_NCCL_FUNCTIONS(SYMBOL)};
    char path[PATH_MAX];
    const char *file = choose_file(path);
    weft_status status = weft_library_load(file, symbols, WEFT_COUNT_OF(symbols));

    if (status == WEFT_OK)
        status = WEFT_NCCL(ncclGetVersion, &loaded_version);
    /* Older versions launch on the caller's thread, which only an unsafe abort gets out of NCCL. */
    if (status == WEFT_OK && loaded_version < NCCL_VERSION(2, 23, 0))
        status = weft_fail(WEFT_ERR_SYSTEM, "%s is version %s", weft_nccl_file(),
                           weft_nccl_version_text(loaded_version).chars);
    if (loaded_version < NCCL_VERSION(2, 28, 3))
        weft_nccl_library.ncclAlltoAll = NULL;
    weft_error_keep(&failure, status);
}

weft_status weft_nccl_load(int *version)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, load);
    *version = loaded_version;
    return weft_in("NCCL 2.23 or later is needed", weft_error_raise(&failure));
}

const char *weft_nccl_file(void)
{
    return weft_library_file((void (*)(void))weft_nccl_library.ncclGetVersion);
}
