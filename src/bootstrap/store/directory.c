#include "bootstrap/store/key.h"

#include "base/error.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* Linking a finished file is atomic, and fails if the name is taken. */
static weft_status propose(const char *path, const char *value)
{
    char draft[PATH_MAX + sizeof ".XXXXXX"];
    const ssize_t length = (ssize_t)strlen(value);
    weft_status status = WEFT_OK;

    snprintf(draft, sizeof draft, "%s.XXXXXX", path);
    const int fd = mkostemp(draft, O_CLOEXEC);
    if (fd < 0)
        return weft_fail_errno("cannot write %s", path);
    if (write(fd, value, (size_t)length) != length || (link(draft, path) != 0 && errno != EEXIST))
        status = weft_fail_errno("cannot write %s", path);
    close(fd);
    unlink(draft);
    return status;
}

static weft_status read_value(const char *path, char *value, size_t capacity)
{
    const int fd = open(path, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
    weft_status status = WEFT_OK;
    struct stat info;
    ssize_t length;

    if (fd < 0) /* a read may find nothing */
        return errno == ENOENT && !*value ? WEFT_OK : weft_fail_errno("cannot read %s", path);
    if (fstat(fd, &info) != 0 || (length = read(fd, value, capacity - 1)) < 0)
        status = weft_fail_errno("cannot read %s", path);
    else if (info.st_uid != geteuid())
        status = weft_fail(WEFT_ERR_INVALID, "%s belongs to user %u: use a directory of your own",
                           path, (unsigned)info.st_uid);
    else
        value[length] = '\0';
    close(fd);
    return status;
}

/* NFS remembers that a file was missing, until its directory is opened again. */
static void refresh(const char *directory)
{
    const int fd = open(directory, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd >= 0)
        close(fd);
}

static weft_status agree(void *context, const char *key, char *value, size_t capacity)
{
    const char *directory = context;
    char path[PATH_MAX];

    if (mkdir(directory, 0700) != 0 && errno != EEXIST)
        return weft_fail_errno("cannot make the directory \"%s\"", directory);
    if ((size_t)snprintf(path, sizeof path, "%s/%s", directory, key) >= sizeof path)
        return weft_fail(WEFT_ERR_INVALID, "the directory's name is longer than a path may be");
    if (*value)
        WEFT_TRY(propose(path, value));
    else
        refresh(directory);
    return read_value(path, value, capacity);
}

weft_store weft_directory_store(const char *path)
{
    return (weft_store){agree, (void *)path};
}
