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
    weft_list waits; /* whose callbacks have not returned */
    int callers;     /* that are queueing a wait */
    bool has_thread;
} proxy;

typedef struct word_wait {
    weft_link link;
    proxy *proxy;
    const _Atomic uint64_t *word;
    uint64_t value;
} word_wait;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static weft_list proxies;

/* Under the lock. */
static bool is_busy(const proxy *self)
{
    return self->waits.first || self->callers > 0;
}

static void discard(word_wait *wait)
{
    pthread_mutex_lock(&lock);
    weft_list_remove(&wait->proxy->waits, &wait->link);
    pthread_mutex_unlock(&lock);
    free(wait);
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
    discard(wait);
}

/* A failed task stops the device's streams, whose callbacks then never come. */
static aclError run_next(const proxy *self)
{
    aclrtStreamStatus progress;
    const aclError result = weft_acl.aclrtProcessReport(IDLE_MS);

    if (result != ACL_ERROR_RT_REPORT_TIMEOUT)
        return result;
    const aclError state = weft_acl.aclrtStreamQuery(self->stream.handle, &progress);
    return state != ACL_SUCCESS ? state : result;
}

static weft_status run_callbacks(proxy *self)
{
    aclError result = ACL_SUCCESS;

    pthread_mutex_lock(&lock); /* which start_thread holds until it has subscribed this thread */
    while (result == ACL_SUCCESS || (result == ACL_ERROR_RT_REPORT_TIMEOUT && is_busy(self))) {
        pthread_mutex_unlock(&lock);
        result = run_next(self);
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
        if (is_busy(each) && each->served == stream.handle)
            return each;
        if (!is_busy(each) && !(idle && idle->has_thread))
            idle = each;
    }
    return idle;
}

static weft_status assign(weft_device_stream stream, word_wait *wait)
{
    proxy *self = find(stream);

    if (!self) {
        weft_device_stream own = stream;
        WEFT_TRY(own.ops->create_stream(own, WEFT_PRIORITY_NORMAL, &own.handle));
        if (!(self = weft_calloc(sizeof *self, "a stream for callbacks")))
            return WEFT_ERR_RESOURCE;
        self->stream = own;
        weft_list_append(&proxies, &self->link);
    }
    if (!self->has_thread)
        WEFT_TRY(start_thread(self));
    self->served = stream.handle;
    self->callers++;
    weft_list_append(&self->waits, &wait->link);
    wait->proxy = self;
    return WEFT_OK;
}

/* ---- On the caller's thread */

/* Takes over `wait`. */
static weft_status enqueue(weft_device_stream stream, word_wait *wait)
{
    const weft_device_stream own = wait->proxy->stream;
    weft_status status = weft_device_order(stream, own);

    if (status == WEFT_OK)
        status = WEFT_ACL(aclrtLaunchCallback, await_word, wait, ACL_CALLBACK_BLOCK, own.handle);
    if (status == WEFT_OK)
        return weft_device_order(own, stream);
    discard(wait);
    return status;
}

weft_status weft_acl_callback_wait(weft_device_stream stream, const _Atomic uint64_t *word,
                                   uint64_t value)
{
    word_wait *wait = weft_calloc(sizeof *wait, "a callback");

    if (!wait)
        return WEFT_ERR_RESOURCE;
    *wait = (word_wait){.word = word, .value = value};
    pthread_mutex_lock(&lock);
    weft_status status = assign(stream, wait);
    pthread_mutex_unlock(&lock);
    if (status != WEFT_OK) {
        free(wait);
        return status;
    }
    proxy *self = wait->proxy;
    status = enqueue(stream, wait);
    pthread_mutex_lock(&lock);
    self->callers--;
    pthread_mutex_unlock(&lock);
    return status;
}

static weft_poll poll_idle_threads(void *unused)
{
    bool any = false;

    (void)unused;
    pthread_mutex_lock(&lock);
    WEFT_FOR_EACH (proxy, each, &proxies)
        any |= each->has_thread && !is_busy(each);
    pthread_mutex_unlock(&lock);
    return any ? WEFT_POLL_IDLE : WEFT_POLL_DONE;
}

void weft_acl_callbacks_finish(void)
{
    weft_wait(&(weft_waiter){.poll = poll_idle_threads, .timeout_ms = FINISH_MS});
}
