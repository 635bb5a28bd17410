#include "group/fault/errors.h"

#include <stdio.h>
#include <string.h>

_Static_assert(TEST_MAX_RANKS <= 10, "a rank is one digit");

weft_text in_job_ranks(const char *message)
{
    weft_text text = {""};

    for (char *to = text.chars; *message != '\0';) {
        char job_rank;
        int length = 0;

        if (sscanf(message, "rank %*c (rank %c of the job)%n", &job_rank, &length) == 1 && length) {
            to += sprintf(to, "rank %c", job_rank);
            message += length;
        } else {
            *to++ = *message++;
        }
    }
    return text;
}

/* The rank in the first "rank N" that `words` follow, or -1. */
static int rank_before(const char *text, const char *words)
{
    const char *found = strstr(text, words);
    return found && found > text && found[-1] >= '0' && found[-1] <= '9' ? found[-1] - '0' : -1;
}

/* Whether `words` follow no rank but `rank`. */
static bool is_only_said_of(const char *text, const char *words, int rank)
{
    for (const char *at = text; (at = strstr(at, words)); at++)
        if (at == text || at[-1] != '0' + rank)
            return false;
    return true;
}

static bool blames_for_loss(const plan *planned, const char *text)
{
    const int victim = planned->victim;

    return rank_before(text, " died or exited, but") == victim ||
           rank_before(text, " died, exited or destroyed its group, but") == victim ||
           (planned->fault == FAULT_EXIT && rank_before(text, " destroyed its group") == victim);
}

static bool says(const char *text, const char *before, int rank, const char *after)
{
    return strstr(text, weft_format("%srank %d%s", before, rank, after).chars) != NULL;
}

/* The victim is among the late ranks, or ends their chain of waits. No other rank is silent. */
static bool blames_for_timeout(const plan *planned, const char *text)
{
    static const char *const silences[] = {" (no answer", ", which is stopped",
                                           ", which does not answer"};
    const bool is_busy = planned->fault == FAULT_TOO_LATE;
    const int victim = planned->victim;
    bool is_named = says(text, "", victim, " (last call");

    for (size_t i = 0; i < WEFT_COUNT_OF(silences); i++) {
        if (!is_only_said_of(text, silences[i], is_busy ? -1 : victim))
            return false;
        is_named |= says(text, "", victim, silences[i]);
    }
    /* A busy rank may have a call in flight, through which the chain goes on. */
    if (is_busy)
        is_named |= says(text, "for ", victim, ", which is not waiting") ||
                    says(text, "for ", victim, ", which waits asynchronously") ||
                    says(text, "for ", victim, ", which closes a cycle");
    return is_named && strstr(text, " timed out ") && !strstr(text, "deadlock");
}

static bool blames_victim(const plan *planned, const char *text)
{
    switch (faults[planned->fault].status) {
    case WEFT_ERR_PEER_LOST:
        return blames_for_loss(planned, text);
    case WEFT_ERR_TIMEOUT:
        return blames_for_timeout(planned, text);
    case WEFT_ERR_ABORTED:
        return rank_before(text, " aborted the group: " PLANNED_ABORT) == planned->victim;
    default:
        return false;
    }
}

bool is_right_error(const plan *planned, const atomic_bool *has_aborted, weft_status status,
                    const char *message)
{
    const weft_text text = in_job_ranks(message);
    const int aborter = rank_before(text.chars, " aborted the group: " FOLLOWING_ABORT);
    /* A stream keeps a failure, and so its rank refuses the calls on it in other groups. */
    const bool is_quoted = status == WEFT_ERR_REFUSED && planned->has_subgroups &&
                           rank_before(text.chars, " refused ") >= 0;

    if (aborter >= 0 && (status == WEFT_ERR_ABORTED || is_quoted))
        return has_aborted[aborter];
    return (status == faults[planned->fault].status || is_quoted) &&
           blames_victim(planned, text.chars);
}
