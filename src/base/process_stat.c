#include "base/process_stat.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

weft_process_stat weft_process_stat_of(pid_t process)
{
    char path[32], line[128] = "";

    snprintf(path, sizeof path, "/proc/%d/stat", (int)process);
    const int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return (weft_process_stat){0};
    /* "pid (name) state parent ...", where the name may hold anything. */
    const char *name_end = read(fd, line, sizeof line - 1) > 0 ? strrchr(line, ')') : NULL;
    close(fd);
    if (!name_end || strlen(name_end) <= 4)
        return (weft_process_stat){0};
    return (weft_process_stat){name_end[2], (pid_t)strtol(name_end + 4, NULL, 10)};
}
