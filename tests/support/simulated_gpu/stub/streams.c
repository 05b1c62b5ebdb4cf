// Streams, events and the rules of a capture. What a graph holds is kept by graphs.py.
#include "card.h"

#include <pthread.h>

struct CUevent_st {
    double time;
    unsigned long long capture;  // in which it was recorded, or 0
};

double simulated_clock;  // in made-up milliseconds, which the Python side advances

static struct {
    cudaStream_t stream;  // NULL between captures
    unsigned long long id;
    pthread_t thread;
    bool is_invalid;
} capture;

static __thread enum cudaStreamCaptureMode thread_mode;

bool is_capturing(cudaStream_t stream) { return capture.stream && stream == capture.stream; }

// Such a thread may not allocate, free or wait. torch's allocator relaxes the mode to grow a graph's pool.
bool is_capturing_thread(void) {
    return capture.stream && pthread_equal(capture.thread, pthread_self()) && thread_mode != cudaStreamCaptureModeRelaxed;
}

cudaError_t invalidate_capture(void) {
    capture.is_invalid = true;
    return fail(cudaErrorStreamCaptureUnsupported);
}

// Streams

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0;
    *greatest = -5;
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
    *stream = malloc(1);
    return cudaSuccess;
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int *priority) {
    *priority = 0;
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    if (is_forked_child()) return fail(cudaErrorInitializationError);
    return is_capturing(stream) ? invalidate_capture() : cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) { return cudaStreamSynchronize(stream); }
cudaError_t cudaDeviceSynchronize(void) { return cudaStreamSynchronize(capture.stream); }

// Work never forks from a capture here, so a wait across its edge is a fault.
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
    if (!capture.stream || is_capturing(stream) == (event->capture == capture.id)) return cudaSuccess;
    invalidate_capture();
    return fail(cudaErrorStreamCaptureIsolation);
}

// Events

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
    *event = calloc(1, sizeof **event);
    return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    free(event);
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    if (is_forked_child()) return fail(cudaErrorInitializationError);
    simulated_clock += 0.001;  // so that no interval is zero
    event->time = simulated_clock;
    event->capture = is_capturing(stream) ? capture.id : 0;
    return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
    return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
    if (is_forked_child()) return fail(cudaErrorInitializationError);
    if (is_capturing_thread()) return invalidate_capture();
    return event->capture ? fail(cudaErrorCapturedEvent) : cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) { return cudaEventQuery(event); }

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
    *milliseconds = end->time - start->time;
    return cudaSuccess;
}

// Captures

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) {
    enum cudaStreamCaptureMode previous = thread_mode;
    thread_mode = *mode;
    *mode = previous;
    return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
    if (!stream || capture.stream) return fail(cudaErrorStreamCaptureUnsupported);
    capture.stream = stream;
    capture.id++;
    capture.thread = pthread_self();
    capture.is_invalid = false;
    return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    if (!is_capturing(stream)) *status = cudaStreamCaptureStatusNone;
    else *status = capture.is_invalid ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
    return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *graph, const cudaGraphNode_t **nodes, const cudaGraphEdgeData **edges,
                                     size_t *count) {
    if (id) *id = capture.id;
    if (graph) *graph = (cudaGraph_t)capture.id;
    if (count) *count = 0;
    return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    capture.stream = NULL;
    *graph = capture.is_invalid ? NULL : (cudaGraph_t)capture.id;
    return capture.is_invalid ? fail(cudaErrorStreamCaptureInvalidated) : cudaSuccess;
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) {
    *count = 1;  // or torch warns of an empty graph
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *executable, cudaGraph_t graph, unsigned long long flags) {
    *executable = (cudaGraphExec_t)graph;
    return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) { return cudaSuccess; }
cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return cudaSuccess; }

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
    return is_capturing_thread() ? invalidate_capture() : cudaSuccess;
}
