/* The start-ups in progress in this process. Groups with the same members bootstrap at the same
 * address, so if a rank starts two at once, its peers cannot tell which is which. */
#include "api/internal.h"
#include "base/process.h"

typedef struct start_up {
    weft_link link;
    const weft_group_config *config;
    bool is_ambiguous;
} start_up;

/* Under the process lock. */
static weft_list in_progress;
static unsigned list_generation;

/* Compares job ranks: ranks may be threads, and a group rank depends on the members' order. */
static bool collide(const weft_group_config *a, const weft_group_config *b)
{
    return a->key.address == b->key.address && a->size > 1 &&
           a->job_ranks[a->rank] == b->job_ranks[b->rank];
}

static start_up *find_earlier(const start_up *self)
{
    start_up *other = WEFT_ITEM(start_up, self->link.previous);

    while (other && !collide(self->config, other->config))
        other = WEFT_ITEM(start_up, other->link.previous);
    return other;
}

static void enter(start_up *self)
{
    weft_process_lock();
    if (list_generation != weft_process_generation())
        in_progress = (weft_list){0};
    list_generation = weft_process_generation();
    weft_list_append(&in_progress, &self->link);
    start_up *earlier = find_earlier(self);
    if (earlier)
        self->is_ambiguous = earlier->is_ambiguous = true;
    weft_process_unlock();
}

static weft_poll poll_first(void *self)
{
    weft_process_lock();
    const bool is_first = !find_earlier(self);
    weft_process_unlock();
    return is_first ? WEFT_POLL_DONE : WEFT_POLL_IDLE;
}

static weft_status open_backend(weft_group_config *config, weft_backend_instance *instance)
{
    weft_node node;

    weft_node_add(&node, &(weft_node_setup){.owner = config->owner,
                                            .group = config->key.address,
                                            .rank = config->rank,
                                            .size = config->size,
                                            .job_ranks = config->job_ranks,
                                            .report = config->report,
                                            .machine_ranks = config->size});
    config->start_up = &node;
    const weft_status status = weft_backend_open(config, instance);
    config->start_up = NULL;
    if (status != WEFT_OK)
        weft_node_publish_failure(&node, weft_last_error());
    weft_node_remove(&node);
    return status;
}

weft_status weft_start_up(weft_group_config *config, weft_backend_instance *instance)
{
    start_up self = {.config = config};

    enter(&self);
    weft_status status = weft_wait(
        &(weft_waiter){.poll = poll_first, .context = &self, .timeout_ms = config->timeout_ms});
    if (status == WEFT_OK)
        status = open_backend(config, instance);
    weft_process_lock();
    weft_list_remove(&in_progress, &self.link);
    weft_process_unlock();
    if (!self.is_ambiguous || status == WEFT_ERR_INTERRUPTED)
        return status;

    const weft_error error = weft_error_capture(
        weft_fail(WEFT_ERR_MISMATCH,
                  "two threads of %s made groups of the same members at once, so the "
                  "ranks cannot tell which belong together: make one after the other",
                  weft_rank_name(config->job_ranks, config->rank).chars));
    if (status == WEFT_OK) {
        instance->backend->abort(instance->state, error.status);
        instance->backend->leave(instance->state);
        instance->backend->close(instance->state);
    }
    return weft_error_raise(&error);
}
