#include "bootstrap/join_request.h"

#include "call/diagnostics.h"

#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static weft_text version_text(void)
{
    return weft_format("%s (protocol %d)", weft_version(), WEFT_PROTOCOL);
}

_Static_assert(sizeof(WEFT_VERSION " (protocol 99)") <= sizeof (weft_join_request){0}.version,
               "it fits");

static const char *backend_of(const weft_group_config *config)
{
    return config->backend && strcmp(config->backend, "shm") != 0 ? config->backend : "neither";
}

void weft_join_request_init(weft_join_request *request, const weft_group_config *config)
{
    memset(request, 0, sizeof *request); /* its padding travels too */
    snprintf(request->version, sizeof request->version, "%.31s", version_text().chars);
    snprintf(request->backend, sizeof request->backend, "%s", backend_of(config));
    request->rank = config->rank;
    request->size = config->size;
    request->order = config->order;
    request->thread = (uint64_t)syscall(SYS_gettid);
    request->failure = config->failure;
    request->process = getpid();
    request->timeout_ms = config->timeout_ms;
}

/* `rank` comes from a request, so it may lie outside the group. */
static weft_text name_of(const weft_group_config *config, int rank)
{
    const weft_monitor *parent = config->hier_parent;

    if (rank >= 0 && rank < config->size)
        return parent ? weft_monitor_local_name(parent, rank)
                      : weft_rank_name(config->job_ranks, rank);
    return weft_format("rank %d", rank);
}

weft_status weft_join_request_check(int *claims, const weft_group_config *config,
                                    weft_join_request *request, int process)
{
    const int rank = request->rank;
    const bool in_range = rank >= 0 && rank < config->size;
    const int rival = in_range ? claims[rank] : 0;
    const weft_text own = name_of(config, config->rank), other = name_of(config, rank);

    request->version[sizeof request->version - 1] = '\0';
    request->backend[sizeof request->backend - 1] = '\0';
    request->failure.message[sizeof request->failure.message - 1] = '\0';
    if (in_range && rival == 0)
        claims[rank] = process;
    if (strcmp(request->version, version_text().chars) != 0)
        return weft_fail(WEFT_ERR_MISMATCH,
                         "the ranks differ in weft's version: %s has %s, %s has %s", own.chars,
                         version_text().chars, other.chars, request->version);
    if (request->failure.status != WEFT_OK)
        return weft_fail(WEFT_ERR_REFUSED, "%s cannot join: %s", other.chars,
                         request->failure.message);
    if (request->size != config->size || !in_range)
        return weft_fail(WEFT_ERR_MISMATCH,
                         "the ranks differ in the group's size: %s has %d, %s has %d", own.chars,
                         config->size, other.chars, request->size);
    if (strcmp(request->backend, backend_of(config)) != 0)
        return weft_fail(WEFT_ERR_MISMATCH,
                         "the ranks differ in asking for the ucx or hosts back end: %s asks "
                         "for %s, %s for %s",
                         own.chars, backend_of(config), other.chars, request->backend);
    if (request->order != config->order && (!config->parent || config->store))
        return weft_fail(WEFT_ERR_MISMATCH,
                         "the ranks differ in job_ranks: rank %d and rank %d give different lists",
                         config->rank, rank);
    if (request->order != config->order)
        return weft_fail(WEFT_ERR_MISMATCH,
                         "processes %d and %d list the group's ranks in different orders",
                         (int)getpid(), process);
    if (rival != 0)
        return weft_fail(WEFT_ERR_MISMATCH, "processes %d and %d both claim %s", rival, process,
                         other.chars);
    return WEFT_OK;
}
