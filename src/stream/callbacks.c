#include "stream/callbacks.h"

#include "base/process.h"

#include <link.h>
#include <stdlib.h>

/* A callback attached from inside another goes to the next lane, so the outer one can wait for it.
 * One that waits for a later one of its own lane loses its turn after a while, to a spare thread.
 * That only decides when callbacks start: their places (places.h) order their collectives.
 * Threads end when they have nothing to wait for, which leaves an idle process none. */
enum { LANE_COUNT = 8, PATIENCE_MS = 500 };

/* Under the process lock, except for the atomics. */
typedef struct callback_lane {
    size_t listeners; /* made and not yet taken */
    weft_listener *first, *last;
    uint64_t turn; /* the run that has it, or 0 */
    uint64_t turn_ends;
    int idle_threads;
    unsigned generation;
    weft_eventcount eventcount;
    atomic_bool ready; /* there is a first, and no turn */
} callback_lane;

static callback_lane lanes[LANE_COUNT];
static uint64_t runs;
static _Thread_local size_t next_lane;
static _Thread_local uint64_t own_run;

static void *run_lane(void *context);

static weft_status keep_one_idle(callback_lane *lane)
{
    pthread_t thread;

    if (lane->idle_threads > 0)
        return WEFT_OK;
    WEFT_TRY(weft_thread_start(&thread, "weft-callbacks", run_lane, lane));
    pthread_detach(thread);
    lane->idle_threads++;
    return WEFT_OK;
}

static void unlock_lane(callback_lane *lane)
{
    atomic_store(&lane->ready, lane->first && !lane->turn);
    weft_process_unlock();
}

static weft_poll poll_lane(void *context)
{
    callback_lane *lane = context;
    return atomic_load(&lane->ready) ? WEFT_POLL_DONE : WEFT_POLL_IDLE;
}

/* NULL tells the thread to end. */
static weft_listener *take_turn(callback_lane *lane)
{
    for (;;) {
        const weft_status status = weft_wait(&(weft_waiter){.poll = poll_lane,
                                                            .context = lane,
                                                            .eventcount = &lane->eventcount,
                                                            .timeout_ms = PATIENCE_MS});
        weft_process_lock();
        weft_listener *listener = !lane->turn || weft_now() >= lane->turn_ends ? lane->first : NULL;
        const bool needless = status != WEFT_OK && (lane->listeners == 0 || lane->idle_threads > 1);
        lane->idle_threads -= listener || needless;
        if (listener) {
            lane->first = listener->next;
            lane->turn = own_run = ++runs;
            lane->turn_ends = weft_after(weft_now(), PATIENCE_MS);
            if (--lane->listeners > 0)
                keep_one_idle(lane);
        }
        unlock_lane(lane);
        if (listener || needless)
            return listener;
    }
}

static void *run_lane(void *context)
{
    callback_lane *lane = context;

    weft_wait_set_background();
    next_lane = (size_t)(lane - lanes + 1) % LANE_COUNT;
    for (weft_listener *listener; (listener = take_turn(lane));) {
        const weft_error *error = &listener->work->error;
        weft_place_enter(&listener->place);
        listener->callback(listener->context, error->status,
                           error->status == WEFT_OK ? "" : error->message);
        weft_place_enter(NULL);
        weft_place_leave(&listener->place);
        weft_process_lock();
        lane->idle_threads++;
        if (lane->turn == own_run)
            lane->turn = 0;
        unlock_lane(lane);
        weft_work_release(listener->work);
        free(listener);
    }
    return NULL;
}

uint64_t weft_callbacks_running(void)
{
    return own_run;
}

void weft_callbacks_yield(uint64_t run)
{
    for (callback_lane *lane = lanes; run != 0 && lane < lanes + LANE_COUNT; lane++) {
        if (lane->turn == run) {
            lane->turn = 0;
            atomic_store(&lane->ready, lane->first != NULL);
            weft_eventcount_notify(&lane->eventcount);
        }
    }
}

static int subtract_base(struct dl_phdr_info *object, size_t bytes, void *address)
{
    const uintptr_t offset = *(uintptr_t *)address - object->dlpi_addr;

    (void)bytes;
    for (size_t i = 0; i < object->dlpi_phnum; i++) {
        const ElfW(Phdr) *segment = &object->dlpi_phdr[i];
        if (segment->p_type == PT_LOAD && offset - segment->p_vaddr < segment->p_memsz) {
            *(uintptr_t *)address = offset;
            return 1;
        }
    }
    return 0;
}

/* A function's offset in its program or library, which unlike its address is the same on all ranks.
 * Generated code has none, and gets 0. */
static uint64_t name_of(weft_callback *callback)
{
    uintptr_t address = (uintptr_t)callback;
    return dl_iterate_phdr(subtract_base, &address) ? address : 0;
}

static weft_status reserve(callback_lane *lane)
{
    if (lane->generation != weft_process_generation())
        *lane = (callback_lane){.generation = weft_process_generation()};
    WEFT_TRY(keep_one_idle(lane));
    lane->listeners++;
    return WEFT_OK;
}

weft_status weft_listener_create(weft_work *work, weft_callback *callback, void *context,
                                 bool is_passive, weft_listener **listener)
{
    callback_lane *lane = &lanes[next_lane];
    weft_listener *made = weft_calloc(sizeof *made, "a callback");
    if (!made)
        return WEFT_ERR_RESOURCE;

    weft_process_lock();
    const weft_status status = reserve(lane);
    weft_process_unlock();
    if (status != WEFT_OK) {
        free(made);
        return status;
    }
    *made = (weft_listener){
        .work = weft_work_retain(work), .callback = callback, .context = context, .lane = lane};
    weft_place_take_for_callback(&made->place, is_passive ? 0 : name_of(callback), work,
                                 is_passive);
    *listener = made;
    return WEFT_OK;
}

void weft_listener_notify(weft_listener *listener)
{
    callback_lane *lane = listener->lane;

    listener->next = NULL;
    weft_process_lock();
    *(lane->first ? &lane->last->next : &lane->first) = listener;
    lane->last = listener;
    unlock_lane(lane);
    weft_eventcount_notify(&lane->eventcount);
}
