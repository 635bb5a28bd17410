/* Streams, events and graphs. One lock guards them all. */
#include "device.h"

#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

enum { LATE_US = 50, GREATEST_PRIORITY = -5 };

typedef struct step_list {
    step *first, *last;
} step_list;

/* Each captured stream gives a branch. A replay runs them side by side, ordered by their events. */
struct CUgraph_st {
    CUstream branches;
    bool spoilt;
    atomic_int other_references; /* of its instances, and of their launches */
};

struct CUstream_st {
    int device, priority;
    step_list steps;
    uint64_t queued, finished;
    bool running;
    CUgraph capture;
    CUstream branch;           /* holds its steps in the capture */
    uint64_t captured, joined; /* in the branch: the last call, and what others have waited for */
    CUstream next;
};

/* A position in a stream, or in its branch of a capture. */
struct CUevent_st {
    int device;
    CUstream stream;
    uint64_t position;
    CUgraph capture;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t advanced = PTHREAD_COND_INITIALIZER;
static struct CUstream_st default_streams[DEVICES];
static CUstream streams;
static CUgraph global_capture;
static int exclusive_drains[DEVICES];
static _Thread_local CUstreamCaptureMode capture_mode;

static CUresult unlock(CUresult result)
{
    pthread_mutex_unlock(&lock);
    return result;
}

static bool is_default(CUstream stream)
{
    return !stream || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD;
}

int device_of(CUstream stream)
{
    return is_default(stream) ? current_device() : stream->device;
}

/* Takes the lock too. */
static CUstream enter(CUstream stream)
{
    pthread_mutex_lock(&lock);
    if (!is_default(stream))
        return stream;
    default_streams[current_device()].device = current_device();
    return &default_streams[current_device()];
}

static void discard(step *entry)
{
    if (entry->destroy)
        entry->destroy(entry);
    free(entry);
}

static void *run_stream(void *context)
{
    CUstream stream = enter(context);

    for (step *entry; (entry = stream->steps.first);) {
        stream->steps.first = entry->next;
        pthread_mutex_unlock(&lock);
        usleep(LATE_US);
        entry->run(entry);
        discard(entry);
        pthread_mutex_lock(&lock);
        stream->finished++;
        pthread_cond_broadcast(&advanced);
    }
    stream->running = false;
    pthread_mutex_unlock(&lock);
    return NULL;
}

static void link_step(CUstream stream, step *entry)
{
    step_list *list = &stream->steps;

    entry->next = NULL;
    *(list->first ? &list->last->next : &list->first) = entry;
    list->last = entry;
    stream->queued++;
}

static void append(CUstream stream, step *entry)
{
    if (stream->capture) {
        link_step(stream->branch, entry);
        stream->captured = stream->branch->queued;
        return;
    }
    link_step(stream, entry);
    if (!stream->running)
        run_detached(run_stream, stream);
    stream->running = true;
}

void enqueue(CUstream stream, step *entry)
{
    stream = enter(stream);
    while (exclusive_drains[stream->device] > 0)
        pthread_cond_wait(&advanced, &lock);
    append(stream, entry);
    pthread_mutex_unlock(&lock);
}

CUresult cuCtxGetStreamPriorityRange(int *leastPriority, int *greatestPriority)
{
    current_device();
    *leastPriority = 0;
    *greatestPriority = GREATEST_PRIORITY;
    return CUDA_SUCCESS;
}

CUresult cuStreamCreateWithPriority(CUstream *phStream, unsigned flags, int priority)
{
    CUstream stream = zeroed(sizeof *stream);

    if (flags != CU_STREAM_NON_BLOCKING)
        misuse("a blocking stream would take turns with the default one");
    mock.allocations++;
    pthread_mutex_lock(&lock);
    *stream = (struct CUstream_st){current_device(), priority, .next = streams};
    *phStream = streams = stream;
    return unlock(CUDA_SUCCESS);
}

static CUresult spoil(CUgraph capture, CUresult result)
{
    capture->spoilt = true;
    return unlock(result);
}

CUresult cuStreamGetCtx(CUstream hStream, CUcontext *context)
{
    *context = context_of(device_of(hStream));
    return CUDA_SUCCESS;
}

CUresult cuStreamGetPriority(CUstream hStream, int *priority)
{
    *priority = enter(hStream)->priority;
    return unlock(CUDA_SUCCESS);
}

static void await_position(const struct CUevent_st *place)
{
    while (place->stream && place->stream->finished < place->position)
        pthread_cond_wait(&advanced, &lock);
}

CUresult cuStreamSynchronize(CUstream hStream)
{
    CUstream stream = enter(hStream);

    mock.synchronizations++;
    if (stream->capture)
        return spoil(stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    await_position(&(struct CUevent_st){.stream = stream, .position = stream->queued});
    return unlock(CUDA_SUCCESS);
}

CUresult cuCtxSynchronize(void)
{
    CUresult result = cuStreamSynchronize(NULL);

    pthread_mutex_lock(&lock);
    CUstream each = streams;
    pthread_mutex_unlock(&lock);
    for (CUstream next; each && result == CUDA_SUCCESS; each = next) {
        next = each->next;
        if (each->device == current_device())
            result = cuStreamSynchronize(each);
    }
    return result;
}

void drain_exclusively(int device)
{
    CUstream legacy = &default_streams[device];

    pthread_mutex_lock(&lock);
    exclusive_drains[device]++;
    await_position(&(struct CUevent_st){.stream = legacy, .position = legacy->queued});
    for (CUstream each = streams; each; each = each->next)
        if (each->device == device)
            await_position(&(struct CUevent_st){.stream = each, .position = each->queued});
    exclusive_drains[device]--;
    pthread_cond_broadcast(&advanced);
    pthread_mutex_unlock(&lock);
}

/* ---- Events */

CUresult cuEventCreate(CUevent *phEvent, unsigned Flags)
{
    (void)Flags;
    mock.allocations++;
    *phEvent = zeroed(sizeof **phEvent);
    (*phEvent)->device = current_device();
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent hEvent, CUstream hStream)
{
    CUstream stream = enter(hStream);

    if (stream->device != hEvent->device)
        return unlock(CUDA_ERROR_INVALID_HANDLE);
    *hEvent =
        (struct CUevent_st){stream->device, stream,
                            (stream->capture ? stream->branch : stream)->queued, stream->capture};
    return unlock(CUDA_SUCCESS);
}

CUresult cuEventQuery(CUevent hEvent)
{
    pthread_mutex_lock(&lock);
    if (global_capture && (hEvent->capture || capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL))
        return spoil(global_capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    if (hEvent->capture)
        return unlock(CUDA_ERROR_CAPTURED_EVENT);
    const bool reached = !hEvent->stream || hEvent->stream->finished >= hEvent->position;
    return unlock(reached && !mock.events_lag ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY);
}

typedef struct event_wait {
    step step;
    struct CUevent_st place;
} event_wait;

static void run_event_wait(step *self)
{
    pthread_mutex_lock(&lock);
    await_position(&((event_wait *)self)->place);
    pthread_mutex_unlock(&lock);
}

static step *wait_for(CUstream stream, uint64_t position)
{
    event_wait *wait = zeroed(sizeof *wait);

    *wait = (event_wait){{.run = run_event_wait}, {.stream = stream, .position = position}};
    return &wait->step;
}

static void join_capture(CUstream stream, CUgraph capture)
{
    if (stream->capture)
        return;
    stream->capture = capture;
    stream->branch = zeroed(sizeof *stream->branch);
    stream->branch->next = capture->branches;
    capture->branches = stream->branch;
}

void queue_behind_all(CUstream stream)
{
    stream = enter(stream);
    for (CUstream each = streams; each; each = each->next)
        if (each != stream && each->device == stream->device)
            append(stream, wait_for(each, each->queued));
    pthread_mutex_unlock(&lock);
}

CUresult cuStreamWaitEvent(CUstream hStream, CUevent hEvent, unsigned Flags)
{
    CUstream stream = enter(hStream);

    if (Flags != 0 || (hEvent->capture && hEvent->capture != global_capture))
        return unlock(CUDA_ERROR_INVALID_VALUE);
    if (stream->capture && !hEvent->capture)
        return spoil(stream->capture, CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
    if (hEvent->capture) {
        join_capture(stream, hEvent->capture);
        link_step(stream->branch, wait_for(hEvent->stream->branch, hEvent->position));
        if (hEvent->stream != stream && hEvent->position > hEvent->stream->joined)
            hEvent->stream->joined = hEvent->position;
        return unlock(CUDA_SUCCESS);
    }
    append(stream, wait_for(hEvent->stream, hEvent->position));
    return unlock(CUDA_SUCCESS);
}

/* ---- The host's part in a stream */

typedef struct host_step {
    step step;
    CUhostFn function;
    void *data;
    uint32_t value;
} host_step;

static void run_function(step *self)
{
    ((host_step *)self)->function(((host_step *)self)->data);
}

CUresult cuLaunchHostFunc(CUstream hStream, CUhostFn function, void *data)
{
    host_step *job = zeroed(sizeof *job);

    *job = (host_step){{.run = run_function}, function, data};
    enqueue(hStream, &job->step);
    return CUDA_SUCCESS;
}

static void run_value_wait(step *self)
{
    const host_step *job = (host_step *)self;

    while ((int32_t)(atomic_load((_Atomic uint32_t *)job->data) - job->value) < 0)
        usleep(LATE_US);
}

CUresult cuStreamWaitValue32(CUstream stream, CUdeviceptr addr, uint32_t value, unsigned flags)
{
    if (flags != CU_STREAM_WAIT_VALUE_GEQ)
        return CUDA_ERROR_NOT_SUPPORTED;
    host_step *job = zeroed(sizeof *job);
    *job = (host_step){{.run = run_value_wait},
                       .data = host_address((void *)(uintptr_t)addr, device_of(stream)),
                       .value = value};
    enqueue(stream, &job->step);
    return CUDA_SUCCESS;
}

typedef struct memory_op {
    step step;
    _Atomic uint32_t *words;
    uint64_t value;
} memory_op;

static void run_write(step *self)
{
    const memory_op *op = (memory_op *)self;
    *op->words = (uint32_t)op->value;
}

static void run_wait_for_bits(step *self)
{
    const memory_op *op = (memory_op *)self;

    while (((op->words[0] | (uint64_t)op->words[1] << 32) & op->value) == 0)
        usleep(LATE_US);
}

CUresult cuStreamBatchMemOp(CUstream stream, unsigned count, CUstreamBatchMemOpParams *ops,
                            unsigned flags)
{
    if (flags != 0 || count == 0 || count >= 256)
        return CUDA_ERROR_INVALID_VALUE;
    for (const CUstreamBatchMemOpParams *each = ops; each < ops + count; each++) {
        const bool waits = each->operation == CU_STREAM_MEM_OP_WAIT_VALUE_64;
        const CUdeviceptr address = waits ? each->waitValue.address : each->writeValue.address;
        if (waits ? each->waitValue.flags != CU_STREAM_WAIT_VALUE_AND
                  : each->operation != CU_STREAM_MEM_OP_WRITE_VALUE_32 || each->writeValue.flags)
            return CUDA_ERROR_NOT_SUPPORTED;
        if (address % (waits ? 8 : 4) != 0)
            return CUDA_ERROR_INVALID_VALUE;
        memory_op *op = zeroed(sizeof *op);
        *op = (memory_op){{.run = waits ? run_wait_for_bits : run_write},
                          (void *)host_address((void *)(uintptr_t)address, device_of(stream)),
                          waits ? each->waitValue.value64 : each->writeValue.value};
        enqueue(stream, &op->step);
    }
    return CUDA_SUCCESS;
}

/* ---- Graphs. A process captures one at a time, in the strictest mode. */

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode)
{
    const CUstreamCaptureMode previous = capture_mode;

    capture_mode = *mode;
    *mode = previous;
    return CUDA_SUCCESS;
}

bool is_any_capturing(void)
{
    pthread_mutex_lock(&lock);
    const bool capturing = global_capture != NULL;
    pthread_mutex_unlock(&lock);
    return capturing;
}

bool is_capturing(CUstream stream)
{
    const bool capturing = enter(stream)->capture != NULL;
    pthread_mutex_unlock(&lock);
    return capturing;
}

CUresult cuStreamIsCapturing(CUstream hStream, CUstreamCaptureStatus *captureStatus)
{
    *captureStatus =
        is_capturing(hStream) ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
    return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream hStream, CUstreamCaptureMode mode)
{
    CUstream stream = enter(hStream);

    if (global_capture || mode != CU_STREAM_CAPTURE_MODE_GLOBAL)
        return unlock(CUDA_ERROR_NOT_SUPPORTED);
    global_capture = zeroed(sizeof *global_capture);
    join_capture(stream, global_capture);
    return unlock(CUDA_SUCCESS);
}

CUresult cuStreamEndCapture(CUstream hStream, CUgraph *phGraph)
{
    CUstream origin = enter(hStream);
    bool unjoined = false;

    *phGraph = origin->capture;
    for (CUstream each = streams; each; each = each->next) {
        unjoined |= each != origin && each->captured > each->joined;
        each->capture = NULL;
        each->captured = each->joined = 0;
    }
    global_capture = NULL;
    return unlock(!*phGraph || (*phGraph)->spoilt ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED
                  : unjoined                      ? CUDA_ERROR_STREAM_CAPTURE_UNJOINED
                                                  : CUDA_SUCCESS);
}

CUresult cuGraphInstantiate(CUgraphExec *instance, CUgraph hGraph, unsigned long long flags)
{
    *instance = (CUgraphExec)hGraph;
    hGraph->other_references++;
    return flags == 0 ? CUDA_SUCCESS : CUDA_ERROR_NOT_SUPPORTED;
}

static void *run_branch(void *context)
{
    CUstream branch = context;

    for (step *entry = branch->steps.first, *next; entry; entry = next) {
        next = entry->next; /* after the last step the graph may be gone */
        entry->run(entry);
        pthread_mutex_lock(&lock);
        branch->finished++;
        pthread_cond_broadcast(&advanced);
        pthread_mutex_unlock(&lock);
    }
    return NULL;
}

static void replay(void *context)
{
    CUgraph graph = context;

    pthread_mutex_lock(&lock);
    for (CUstream each = graph->branches; each; each = each->next) {
        each->finished = 0;
        if (each->queued > 0)
            run_detached(run_branch, each);
    }
    for (CUstream each = graph->branches; each; each = each->next)
        await_position(&(struct CUevent_st){.stream = each, .position = each->queued});
    pthread_mutex_unlock(&lock);
    cuGraphDestroy(graph);
}

CUresult cuGraphLaunch(CUgraphExec instance, CUstream hStream)
{
    ((CUgraph)instance)->other_references++;
    return cuLaunchHostFunc(hStream, replay, instance);
}

CUresult cuGraphExecDestroy(CUgraphExec instance)
{
    return cuGraphDestroy((CUgraph)instance);
}

CUresult cuGraphDestroy(CUgraph hGraph)
{
    if (hGraph->other_references-- > 0)
        return CUDA_SUCCESS;
    for (CUstream branch; (branch = hGraph->branches); free(branch)) {
        hGraph->branches = branch->next;
        for (step *entry; (entry = branch->steps.first); discard(entry))
            branch->steps.first = entry->next;
    }
    free(hGraph);
    return CUDA_SUCCESS;
}
