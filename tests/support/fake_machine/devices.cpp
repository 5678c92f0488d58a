// Devices, contexts, errors and memory.
#include <dlfcn.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <map>
#include <mutex>
#include <sstream>
#include <string>
#include <vector>

#include "gpu.h"
#include "state.h"

constexpr size_t TOTAL_BYTES = 80ul << 30, CONTEXT_BYTES = 500ul << 20;
constexpr int NOT_INITIALISED = 3, NOT_SUPPORTED = 801, VERSION = 13000;

thread_local int current_device;
std::atomic<int> sticky_error;
std::atomic<bool> is_link_down;

static thread_local int last_error;
static std::atomic<bool> is_initialised, has_context[MAX_GPUS];
static int gpu_of[MAX_GPUS], device_count;  // as NVML numbers them
static std::mutex memory_lock;
static size_t used_bytes[MAX_GPUS];
static auto &allocations = *new std::map<void *, std::pair<int, size_t>>;

void log_event(const char *what) {
  if (FILE *log = fopen((std::string(state_file()) + ".log").c_str(), "ae")) {
    fprintf(log, "%d %s\n", getpid(), what);
    fclose(log);
  }
}

// CUDA_VISIBLE_DEVICES is read once, as the driver does.
static void initialise() {
  static std::once_flag once;
  std::call_once(once, [] {
    if (const char *visible = getenv("CUDA_VISIBLE_DEVICES")) {
      std::istringstream entries(visible);
      for (std::string entry; getline(entries, entry, ',');) gpu_of[device_count++] = atoi(entry.c_str());
    } else {
      for (; device_count < get(DRIVER, "count"); device_count++) gpu_of[device_count] = device_count;
    }
    is_initialised = true;
  });
}

static void add_use(int device, long bytes) {
  std::lock_guard<std::mutex> locked(memory_lock);
  auto path = std::string(state_file()) + ".use/" + std::to_string(gpu_of[device]) + "-" + std::to_string(getpid());
  if (FILE *use = fopen(path.c_str(), "we")) {
    fprintf(use, "%zu", used_bytes[device] += bytes);
    fclose(use);
  }
}

void make_context() {
  initialise();
  if (has_context[current_device].exchange(true)) return;
  log_event(("context on GPU " + std::to_string(gpu_of[current_device])).c_str());
  add_use(current_device, CONTEXT_BYTES);
}

// A GPU that the test has lost fails in CUDA as well as in NVML.
void read_faults() {
  for (int device = 0; device < device_count; device++)
    if (has_context[device] && get(gpu_of[device], "error")) sticky_error = cudaErrorLaunchFailure;
}

cudaError_t note_error(int error) {
  if (error && error != cudaErrorNotReady) last_error = error;
  return (cudaError_t)error;
}

// For scripts.
API void fake_illegal_access() { sticky_error = cudaErrorIllegalAddress; }
API void fake_peer_access_error() { sticky_error = cudaErrorContained; }
API void fake_link_down() { is_link_down = true; }

// The driver's own calls.
static int driver_status() { return is_initialised ? 0 : NOT_INITIALISED; }
API int cuInit(unsigned) { return initialise(), 0; }
API int cuDriverGetVersion(int *version) { return *version = VERSION, 0; }
API int cuDeviceGetCount(int *count) { return *count = device_count, driver_status(); }
API int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, driver_status(); }
API int cuDeviceGetAttribute(int *value, int, int) { return *value = 0; }
API int cuGetErrorString(int, const char **text) { return *text = "stand-in error", 0; }

API int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) {
  *flags = 0, *is_active = has_context[device];
  return driver_status();
}

API int cuCtxGetCurrent(void **context) {
  *context = has_context[current_device] ? &has_context[current_device] : nullptr;
  return driver_status();
}

static int not_supported() { return NOT_SUPPORTED; }

API cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned, unsigned long long,
                                                 cudaDriverEntryPointQueryResult *result) {
  static void *self = dlopen("libcuda.so.1", RTLD_NOLOAD | RTLD_LAZY);
  if (!(*function = dlsym(self, name))) *function = (void *)not_supported;
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

// The runtime. Asking about a device makes no context; choosing or using one does.
API cudaError_t cudaDriverGetVersion(int *version) { return *version = VERSION, cudaSuccess; }
API cudaError_t cudaRuntimeGetVersion(int *version) { return *version = VERSION, cudaSuccess; }
API cudaError_t cudaGetDevice(int *device) { return initialise(), *device = current_device, cudaSuccess; }
API cudaError_t cudaDeviceCanAccessPeer(int *can, int, int) { return *can = 0, cudaSuccess; }
API cudaError_t cudaPeekAtLastError() { return (cudaError_t)(sticky_error ? sticky_error.load() : last_error); }

API cudaError_t cudaGetLastError() {
  cudaError_t error = cudaPeekAtLastError();
  last_error = 0;
  return error;
}

API cudaError_t cudaGetDeviceCount(int *count) {
  initialise();
  return (*count = device_count) ? cudaSuccess : cudaErrorNoDevice;
}

API cudaError_t cudaSetDevice(int device) {
  initialise();
  if (device >= device_count) return note_error(cudaErrorInvalidDevice);
  current_device = device;
  make_context();
  return cudaSuccess;
}

API cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int device) {
  initialise();
  *properties = {};
  strcpy(properties->name, "Stand-in GPU");
  properties->major = 9;
  properties->pciBusID = gpu_of[device];
  properties->totalGlobalMem = TOTAL_BYTES;
  properties->multiProcessorCount = 132;
  properties->warpSize = 32;
  properties->maxThreadsPerBlock = 1024;
  properties->maxThreadsPerMultiProcessor = 2048;
  properties->maxBlocksPerMultiProcessor = 32;
  properties->sharedMemPerBlock = 49152;
  for (int axis = 0; axis < 3; axis++) properties->maxThreadsDim[axis] = 1024, properties->maxGridSize[axis] = 65535;
  return cudaSuccess;
}

API cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr attribute, int) {
  initialise();
  *value = attribute == cudaDevAttrComputeCapabilityMajor ? 9 : 0;
  return cudaSuccess;
}

// Pages that nobody touches cost nothing, so a script may take tens of GiB.
static void *allocate(size_t bytes) {
  make_context();
  return mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

API cudaError_t cudaMalloc(void **memory, size_t bytes) {
  if (used_bytes[current_device] + bytes > TOTAL_BYTES) return note_error(cudaErrorMemoryAllocation);
  *memory = allocate(bytes);
  add_use(current_device, bytes);
  std::lock_guard<std::mutex> locked(memory_lock);
  allocations[*memory] = {current_device, bytes};
  return cudaSuccess;
}

// The pages stay, as a queued copy may yet touch them.
API cudaError_t cudaFree(void *memory) {
  make_context();
  std::unique_lock<std::mutex> locked(memory_lock);
  auto freed = allocations.extract(memory);
  locked.unlock();
  if (freed) add_use(freed.mapped().first, -(long)freed.mapped().second);
  return cudaSuccess;
}

API cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
  make_context();
  *total_bytes = TOTAL_BYTES, *free_bytes = TOTAL_BYTES - used_bytes[current_device];
  return cudaSuccess;
}

static auto &pinned = *new std::map<const char *, size_t>;

static bool is_pinned(const void *memory) {
  std::lock_guard<std::mutex> locked(memory_lock);
  auto next = pinned.upper_bound((const char *)memory);
  return next != pinned.begin() && (const char *)memory < std::prev(next)->first + std::prev(next)->second;
}

API cudaError_t cudaHostRegister(void *memory, size_t bytes, unsigned) {
  make_context();
  if (get(DRIVER, "cannot_pin")) return note_error(cudaErrorInvalidValue);
  std::lock_guard<std::mutex> locked(memory_lock);
  bool is_new = pinned.emplace((const char *)memory, bytes).second;
  return note_error(is_new ? cudaSuccess : cudaErrorHostMemoryAlreadyRegistered);
}

API cudaError_t cudaHostUnregister(void *memory) {
  std::lock_guard<std::mutex> locked(memory_lock);
  return note_error(pinned.erase((const char *)memory) ? cudaSuccess : cudaErrorHostMemoryNotRegistered);
}

API cudaError_t cudaHostAlloc(void **memory, size_t bytes, unsigned) {
  *memory = allocate(bytes);
  std::lock_guard<std::mutex> locked(memory_lock);
  pinned[(const char *)*memory] = bytes;
  return cudaSuccess;
}

API cudaError_t cudaFreeHost(void *memory) { return cudaHostUnregister(memory); }

API cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *attributes, const void *memory) {
  *attributes = {};
  attributes->type = is_pinned(memory) ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered;
  return cudaSuccess;
}

// A copy to or from pageable memory blocks its caller.
API cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
  if (kind == cudaMemcpyDeviceToDevice || is_pinned(kind == cudaMemcpyDeviceToHost ? to : from)) {
    if (kind == cudaMemcpyDeviceToHost) log_event(("pinned copy of " + std::to_string(bytes) + " bytes").c_str());
    enqueue(stream, [=] { return memmove(to, from, bytes), true; });
    return note_error(sticky_error);
  }
  if (cudaError_t error = drain(stream)) return error;
  memmove(to, from, bytes);
  return cudaSuccess;
}

API cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, cudaMemcpyKind) {
  cudaError_t error = drain(nullptr);
  memmove(to, from, bytes);
  return error;
}

API cudaError_t cudaMemsetAsync(void *memory, int value, size_t bytes, cudaStream_t stream) {
  enqueue(stream, [=] { return memset(memory, value, bytes), true; });
  return note_error(sticky_error);
}
