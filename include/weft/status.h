/* Versions, statuses and error messages. */
#ifndef WEFT_STATUS_H
#define WEFT_STATUS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define WEFT_VERSION "0.1.0"

#ifdef __cplusplus
#define WEFT_API extern "C" __attribute__((visibility("default")))
#else
#define WEFT_API __attribute__((visibility("default")))
#endif

typedef enum weft_status {
    WEFT_OK = 0,
    WEFT_ERR_INVALID,     /* this rank passed a bad argument or setting */
    WEFT_ERR_REFUSED,     /* another rank could not make the call; the message has its reason */
    WEFT_ERR_MISMATCH,    /* the ranks disagree about the call */
    WEFT_ERR_PEER_LOST,   /* a rank died, exited or destroyed its group */
    WEFT_ERR_TIMEOUT,     /* a deadline passed */
    WEFT_ERR_ABORTED,     /* a rank aborted the group */
    WEFT_ERR_INTERRUPTED, /* the interrupt check ended a wait */
    WEFT_ERR_RESOURCE,    /* memory, descriptors or threads ran out, or a limit was reached */
    WEFT_ERR_SYSTEM,      /* any other failure of the system, a store, CUDA or NCCL */
    WEFT_ERR_FORKED,      /* the handle belongs to the parent of this process */
    WEFT_ERR_FUNCTION     /* one of the caller's own functions failed on a stream */
} weft_status;

/* The version of the loaded library. All ranks of a group need the same one. */
WEFT_API const char *weft_version(void);

/* The message of this thread's last failure, valid until its next failure. Never NULL. */
WEFT_API const char *weft_last_error(void);

/* The name of `status`, such as "timeout", or "unknown" for a value outside the enumeration. */
WEFT_API const char *weft_status_name(weft_status status);

/* Records `message` as this thread's last failure and returns `status`. Stream functions and
 * stores use it to say why they failed. */
WEFT_API weft_status weft_set_error(weft_status status, const char *message);

/* Installs a hook, for Ctrl-C for instance; NULL removes it. Every wait on an application thread
 * runs `check` about 20 times a second, and ends with WEFT_ERR_INTERRUPTED if it returns true.
 * Interrupting a blocking call aborts its group; interrupting a wait for a handle or a stream
 * leaves the work running. */
WEFT_API void weft_set_interrupt_check(bool (*check)(void));

#endif
