/* Attaching the caller's callbacks to work handles. */
#include "stream/serial_order.h"

#include <link.h>
#include <stdlib.h>

typedef struct user_callback {
    weft_callback_node node;
    weft_work *work;
    weft_callback *function;
    void *context;
    weft_serial_entry entry;
} user_callback;

static void run(weft_callback_node *node)
{
    user_callback *self = (user_callback *)node;
    const weft_error *error = &self->work->error;

    weft_serial_enter(&self->entry);
    self->function(self->context, error->status, error->status == WEFT_OK ? "" : error->message);
    weft_serial_enter(NULL);
    weft_serial_remove(&self->entry);
    weft_work_release(self->work);
    free(self);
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

/* A function's offset in its program or library. Unlike the address, the offset is the same on all
 * ranks. Generated code has none, and gets 0. */
static uint64_t name_of(weft_callback *callback)
{
    uintptr_t address = (uintptr_t)callback;
    return dl_iterate_phdr(subtract_base, &address) ? address : 0;
}

static weft_status attach(weft_work *work, weft_callback *callback, void *context, bool is_passive)
{
    WEFT_TRY(weft_work_check(work));
    if (!callback)
        return weft_fail(WEFT_ERR_INVALID, "callback is NULL");
    user_callback *self = weft_calloc(sizeof *self, "a callback");
    const weft_status status = self ? weft_callback_queue_reserve(&self->node) : WEFT_ERR_RESOURCE;
    if (status != WEFT_OK) {
        free(self);
        return status;
    }
    *self = (user_callback){
        {run, .queue = self->node.queue}, weft_work_retain(work), callback, context};
    weft_serial_add_callback(&self->entry, is_passive ? 0 : name_of(callback), work, is_passive);
    weft_work_add_callback(work, &self->node);
    return WEFT_OK;
}

weft_status weft_work_on_done(weft_work *work, weft_callback *callback, void *context)
{
    return weft_in("work_on_done", attach(work, callback, context, false));
}

weft_status weft_work_notify(weft_work *work, weft_callback *callback, void *context)
{
    return weft_in("work_notify", attach(work, callback, context, true));
}
