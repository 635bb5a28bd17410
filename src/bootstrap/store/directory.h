/* A store in a directory that all ranks see: one file for each key. */
#ifndef WEFT_BOOTSTRAP_STORE_DIRECTORY_H
#define WEFT_BOOTSTRAP_STORE_DIRECTORY_H

#include <weft/group.h>

/* `path` is made if it is missing, and must outlive the store. */
weft_store weft_directory_store(const char *path);

#endif
