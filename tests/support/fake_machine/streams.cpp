// Streams, events and graphs.
#include <signal.h>
#include <unistd.h>

#include <chrono>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "gpu.h"

struct Stream {
  std::deque<Operation> queue;
  bool is_capturing = false;
};

struct Event {
  std::shared_ptr<std::atomic<double>> reached_at;  // 0 until the stream gets there
  bool is_captured = false;
};

// Never destroyed: the GPU's thread outlives the process's destructors.
static auto &lock = *new std::mutex;
static auto &streams = *new std::vector<Stream *>{new Stream};
using Locked = std::lock_guard<std::mutex>;

static thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;
static std::atomic<bool> is_capture_global, is_capture_broken;
static std::atomic<unsigned long long> capture_id;

double now_s() { return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count(); }

static Stream &find(cudaStream_t stream) {
  static Stream &default_stream = *streams.front();
  return (uintptr_t)stream <= (uintptr_t)cudaStreamPerThread ? default_stream : *(Stream *)stream;
}

static void run_gpu() {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  for (long tick = 0;; tick++, usleep(3000)) {
    if (tick % 50 == 0) read_faults();
    Locked locked(lock);
    for (bool has_moved = !sticky_error; has_moved;) {
      has_moved = false;
      for (Stream *stream : streams)
        for (; !stream->queue.empty() && stream->queue.front()(); stream->queue.pop_front()) has_moved = true;
    }
  }
}

// What a graph captures is dropped: its replay only takes time.
void enqueue(cudaStream_t stream, Operation operation) {
  static std::once_flag once;
  std::call_once(once, [] { std::thread(run_gpu).detach(); });
  Locked locked(lock);
  if (!find(stream).is_capturing) find(stream).queue.push_back(operation);
}

bool is_capturing(cudaStream_t stream) {
  Locked locked(lock);
  return find(stream).is_capturing;
}

static bool is_idle(cudaStream_t stream) {
  Locked locked(lock);
  return find(stream).queue.empty();
}

cudaError_t drain(cudaStream_t stream) {
  while (!is_idle(stream) && !sticky_error) usleep(2000);
  return note_error(sticky_error);
}

// For scripts: a kernel that runs for so long.
API void fake_kernel(cudaStream_t stream, double seconds) {
  enqueue(stream, [seconds, ends_at = 0.0]() mutable {
    if (!ends_at) ends_at = now_s() + seconds;
    return now_s() >= ends_at;
  });
}

API cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned, int) {
  make_context();
  Locked locked(lock);
  *stream = (cudaStream_t)streams.emplace_back(new Stream);
  return cudaSuccess;
}

API cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

API cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *most) { return *least = 0, *most = -5, cudaSuccess; }
API cudaError_t cudaStreamGetPriority(cudaStream_t, int *priority) { return *priority = 0, cudaSuccess; }
API cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
API cudaError_t cudaStreamQuery(cudaStream_t stream) { return is_idle(stream) ? cudaSuccess : cudaErrorNotReady; }

API cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  make_context();
  return drain(stream);
}

API cudaError_t cudaDeviceSynchronize() {
  make_context();
  std::unique_lock<std::mutex> locked(lock);
  auto all = streams;
  locked.unlock();
  for (Stream *stream : all) drain((cudaStream_t)stream);
  return note_error(sticky_error);
}

static double reached_at(cudaEvent_t event) {
  auto at = std::atomic_load(&((Event *)event)->reached_at);
  return at ? at->load() : now_s();  // one that was never recorded counts as reached
}

API cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned) {
  make_context();
  *event = (cudaEvent_t) new Event;
  return cudaSuccess;
}

API cudaError_t cudaEventCreate(cudaEvent_t *event) { return cudaEventCreateWithFlags(event, 0); }
API cudaError_t cudaEventDestroy(cudaEvent_t) { return cudaSuccess; }

API cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  auto at = std::make_shared<std::atomic<double>>(0);
  std::atomic_store(&((Event *)event)->reached_at, at);
  ((Event *)event)->is_captured = is_capturing(stream);
  enqueue(stream, [at] { return *at = now_s(), true; });
  return note_error(sticky_error);
}

API cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

// CUDA's rule: during a global capture, a query from any thread that has not changed its own mode ruins it.
// So does any query of an event that was captured.
API cudaError_t cudaEventQuery(cudaEvent_t event) {
  make_context();
  if (sticky_error) return note_error(sticky_error);
  if (((Event *)event)->is_captured) {
    is_capture_broken = true;
    return note_error(cudaErrorCapturedEvent);
  }
  if (is_capture_global && capture_mode == cudaStreamCaptureModeGlobal) {
    is_capture_broken = true;
    return note_error(cudaErrorStreamCaptureUnsupported);
  }
  return reached_at(event) ? cudaSuccess : cudaErrorNotReady;
}

API cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  while (!reached_at(event) && !sticky_error) usleep(2000);
  return note_error(sticky_error);
}

API cudaError_t cudaEventElapsedTime(float *ms, cudaEvent_t start, cudaEvent_t end) {
  *ms = 1000 * (reached_at(end) - reached_at(start));
  return cudaSuccess;
}

// A stream that waits for a captured event joins the capture.
API cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  if (((Event *)event)->is_captured) {
    Locked locked(lock);
    find(stream).is_capturing = capture_id % 2;
  } else if (auto at = std::atomic_load(&((Event *)event)->reached_at)) {
    enqueue(stream, [at] { return *at != 0; });
  }
  return cudaSuccess;
}

API cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode *mode) {
  std::swap(capture_mode, *mode);
  return cudaSuccess;
}

API cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus *status) {
  *status = is_capturing(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

// The id is odd while a capture is under way.
API cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus *status, unsigned long long *id,
                                         cudaGraph_t *graph, const cudaGraphNode_t **, const cudaGraphEdgeData **,
                                         size_t *dependencies) {
  if (id) *id = capture_id;
  if (graph) *graph = (cudaGraph_t)capture_id.load();
  if (dependencies) *dependencies = 0;
  return cudaStreamIsCapturing(stream, status);
}

API cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  Locked locked(lock);
  find(stream).is_capturing = true;
  capture_id++;
  is_capture_broken = false, is_capture_global = mode == cudaStreamCaptureModeGlobal;
  return cudaSuccess;
}

API cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t *graph) {
  Locked locked(lock);
  for (Stream *stream : streams) stream->is_capturing = false;
  *graph = (cudaGraph_t)capture_id++;
  is_capture_global = false;
  return note_error(is_capture_broken ? cudaErrorStreamCaptureInvalidated : cudaSuccess);
}

API cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t *, size_t *count) { return *count = 1, cudaSuccess; }
API cudaError_t cudaGraphLaunch(cudaGraphExec_t, cudaStream_t stream) { return fake_kernel(stream, 0.01), cudaSuccess; }
API cudaError_t cudaGraphDestroy(cudaGraph_t) { return cudaSuccess; }
API cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) { return cudaSuccess; }

API cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *executable, cudaGraph_t graph, unsigned long long) {
  *executable = (cudaGraphExec_t)graph;
  return cudaSuccess;
}

// torch's newer NCCL back end ties its works to the graph that has captured them.
API cudaError_t cudaUserObjectCreate(cudaUserObject_t *object, void *held, cudaHostFn_t, unsigned, unsigned) {
  return *object = (cudaUserObject_t)held, cudaSuccess;
}
API cudaError_t cudaGraphRetainUserObject(cudaGraph_t, cudaUserObject_t, unsigned, unsigned) { return cudaSuccess; }
API cudaError_t cudaUserObjectRelease(cudaUserObject_t, unsigned) { return cudaSuccess; }
