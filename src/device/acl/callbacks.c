/* A blocking callback holds its stream until it returns, and runs on the one thread that has
 * subscribed to that stream. The caller's stream may have a subscriber, or be destroyed at any
 * time. So the callback goes on a proxy stream, which events join to the caller's. */
#include "device/acl/callbacks.h"

#include "base/list.h"
#include "base/process.h"
#include "base/wait.h"
#include "device/acl/runtime.h"

#include <stdlib.h>

enum { EAGER_MS = 2, IDLE_MS = 20, FINISH_MS = 10 * IDLE_MS };

/* Never freed. A proxy serves one stream at a time, so that no wait holds up another stream. */
typedef struct proxy {
    weft_link link;
    weft_device_stream stream;
    const void *served;
    int users; /* its pending callbacks, and the threads that are queueing one */
    bool has_thread;
} proxy;

typedef struct word_wait {
    proxy *proxy;
    const _Atomic uint64_t *word;
    uint64_t value;
} word_wait;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static weft_list proxies;

static void release(proxy *self)
{
    pthread_mutex_lock(&lock);
    self->users--;
    pthread_mutex_unlock(&lock);
}

/* ---- On a proxy's thread */

static weft_poll poll_word(void *context)
{
    const word_wait *wait = context;
    return atomic_load(wait->word) >= wait->value ? WEFT_POLL_DONE : WEFT_POLL_IDLE;
}

static weft_poll poll_word_eagerly(void *wait)
{
    return poll_word(wait) == WEFT_POLL_DONE ? WEFT_POLL_DONE : WEFT_POLL_PROGRESS;
}

/* The device writes the word, and so cannot wake a sleeper. */
static void await_word(void *context)
{
    word_wait *wait = context;

    if (weft_wait(&(weft_waiter){.poll = poll_word_eagerly,
                                 .context = wait,
                                 .eventcount = &(weft_eventcount){0},
                                 .timeout_ms = EAGER_MS}) != WEFT_OK)
        weft_wait(&(weft_waiter){.poll = poll_word, .context = wait});
    release(wait->proxy);
    free(wait);
}

static weft_status run_callbacks(proxy *self)
{
    aclError result = ACL_SUCCESS;

    pthread_mutex_lock(&lock); /* which start_thread holds until it has subscribed this thread */
    while (result == ACL_SUCCESS || (result == ACL_ERROR_RT_REPORT_TIMEOUT && self->users > 0)) {
        pthread_mutex_unlock(&lock);
        result = weft_acl.aclrtProcessReport(IDLE_MS);
        pthread_mutex_lock(&lock);
    }
    weft_acl.aclrtUnSubscribeReport((uint64_t)pthread_self(), self->stream.handle);
    self->has_thread = false;
    pthread_mutex_unlock(&lock);
    return WEFT_OK;
}

static void *run(void *context)
{
    proxy *self = context;

    weft_wait_set_background();
    (void)WEFT_ENTERED(self->stream, run_callbacks(self));
    return NULL;
}

/* ---- On the caller's thread, under the lock */

static weft_status start_thread(proxy *self)
{
    pthread_t thread;

    WEFT_TRY(weft_thread_start(&thread, "weft-acl", run, self));
    self->has_thread = true;
    const weft_status status =
        WEFT_ACL(aclrtSubscribeReport, (uint64_t)thread, self->stream.handle);
    pthread_detach(thread);
    return status;
}

static proxy *find(weft_device_stream stream)
{
    proxy *idle = NULL;

    WEFT_FOR_EACH (proxy, each, &proxies) {
        if (each->stream.device != stream.device)
            continue;
        if (each->users > 0 && each->served == stream.handle)
            return each;
        if (each->users == 0 && !(idle && idle->has_thread))
            idle = each;
    }
    return idle;
}

static weft_status acquire(weft_device_stream stream, proxy **self)
{
    if (!(*self = find(stream))) {
        weft_device_stream own = stream;
        WEFT_TRY(own.ops->create_stream(own, WEFT_PRIORITY_NORMAL, &own.handle));
        if (!(*self = weft_calloc(sizeof **self, "a stream for callbacks")))
            return WEFT_ERR_RESOURCE;
        (*self)->stream = own;
        weft_list_append(&proxies, &(*self)->link);
    }
    if (!(*self)->has_thread)
        WEFT_TRY(start_thread(*self));
    (*self)->served = stream.handle;
    (*self)->users += 2; /* the callback, and this thread */
    return WEFT_OK;
}

/* ---- On the caller's thread */

static weft_status launch_callback(word_wait wait)
{
    word_wait *copy = weft_calloc(sizeof *copy, "a callback");

    if (!copy)
        return WEFT_ERR_RESOURCE;
    *copy = wait;
    const weft_status status = WEFT_ACL(aclrtLaunchCallback, await_word, copy, ACL_CALLBACK_BLOCK,
                                        wait.proxy->stream.handle);
    if (status != WEFT_OK)
        free(copy);
    return status;
}

weft_status weft_acl_callback_wait(weft_device_stream stream, const _Atomic uint64_t *word,
                                   uint64_t value)
{
    proxy *self;

    pthread_mutex_lock(&lock);
    weft_status status = acquire(stream, &self);
    pthread_mutex_unlock(&lock);
    WEFT_TRY(status);

    if ((status = weft_device_order(stream, self->stream)) == WEFT_OK)
        status = launch_callback((word_wait){self, word, value});
    if (status == WEFT_OK)
        status = weft_device_order(self->stream, stream);
    else
        release(self);
    release(self);
    return status;
}

static weft_poll poll_idle_threads(void *unused)
{
    bool any = false;

    (void)unused;
    pthread_mutex_lock(&lock);
    WEFT_FOR_EACH (proxy, each, &proxies)
        any |= each->has_thread && each->users == 0;
    pthread_mutex_unlock(&lock);
    return any ? WEFT_POLL_IDLE : WEFT_POLL_DONE;
}

void weft_acl_callbacks_finish(void)
{
    weft_wait(&(weft_waiter){.poll = poll_idle_threads, .timeout_ms = FINISH_MS});
}
