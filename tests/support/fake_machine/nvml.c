/* Stands in for libnvidia-ml.so.1 (and for the few calls of libcuda.so.1 that tell CUDA's device order).
 * With -DOLD_DRIVER the newer calls are missing. */
#include <dirent.h>
#include <signal.h>
#include <stdint.h>

#include "state.h"

enum { SUCCESS, UNINITIALIZED, NOT_SUPPORTED = 3, NO_PERMISSION, NOT_FOUND = 6, INSUFFICIENT_SIZE, TIMEOUT = 10 };
typedef unsigned long long u64;
struct process { unsigned pid; u64 bytes; unsigned gpu_instance, compute_instance; };
struct field { unsigned id, scope; long long at, latency; int type, status; u64 value; };
struct pci { char old_name[16]; unsigned domain, bus, device; };
struct event { void *device; u64 type, data; unsigned gpu_instance, compute_instance; };

static int sessions;
static char registered[100];
static long long events_read[100];

static void *handle_of(int device) { return (void *)(intptr_t)(device + 1); }
static int device_of(void *handle) { return (int)(intptr_t)handle - 1; }
static int status(void *handle) { return sessions ? get(device_of(handle), "error") : UNINITIALIZED; }

int fake_sessions(void) { return sessions; }
int nvmlInitWithFlags(unsigned flags) { int error = get(DRIVER, "error"); sessions += !error; return error; }
int nvmlInit_v2(void) { return nvmlInitWithFlags(0); }
int nvmlInit(void) { return nvmlInitWithFlags(0); }
int nvmlShutdown(void) { sessions--; return SUCCESS; }
int nvmlSystemGetDriverVersion(char *text, unsigned room) { snprintf(text, room, "stand-in"); return SUCCESS; }
const char *nvmlErrorString(int error) { return "stand-in error"; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = get(DRIVER, "count"); return SUCCESS; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **handle) { return status(*handle = handle_of(index)); }

int nvmlDeviceGetHandleByPciBusId_v2(const char *address, void **handle) {
  return status(*handle = handle_of(strtol(strchr(address, ':') + 1, NULL, 16)));
}

/* torch insists on these. */
int nvmlDeviceGetNvLinkRemoteDeviceType(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetComputeRunningProcesses(void *handle, unsigned *count) { *count = 0; return SUCCESS; }
int nvmlSystemGetCudaDriverVersion_v2(int *version) { *version = 13000; return SUCCESS; }

int nvmlDeviceGetUUID(void *handle, char *text, unsigned room) {
  int device = device_of(handle);
  snprintf(text, room, "%s-ab%06x-0000-0000-0000-000000000000", device < 100 ? "GPU" : "MIG", device);
  return status(handle);
}
int nvmlDeviceGetName(void *handle, char *text, unsigned room) {
  snprintf(text, room, "Model %lld", get(device_of(handle), "model"));
  return status(handle);
}

int nvmlDeviceGetPciInfo_v3(void *handle, struct pci *pci) {
  pci->bus = get(device_of(handle), "pci_bus");
  pci->device = get(device_of(handle), "pci_device");
  return status(handle);
}

/* The contexts that processes on the stand-in for CUDA have. A GPU that `keeps_memory` does so after their end. */
enum { MAX_CONTEXTS = 64 };
static unsigned contexts(int device, struct process *found) {
  char path[4096];
  unsigned count = 0;
  snprintf(path, sizeof path, "%s.use", state_file());
  DIR *folder = opendir(path);
  for (struct dirent *entry; folder && count < MAX_CONTEXTS && (entry = readdir(folder));) {
    int gpu, pid;
    if (sscanf(entry->d_name, "%d-%d", &gpu, &pid) != 2 || gpu != device) continue;
    snprintf(path, sizeof path, "%s.use/%s", state_file(), entry->d_name);
    if (kill(pid, 0) && !get(device, "keeps_memory")) remove(path);
    FILE *use = fopen(path, "re");
    if (!use) continue;
    found[count] = (struct process){pid};
    count += fscanf(use, "%llu", &found[count].bytes) == 1;
    fclose(use);
  }
  if (folder) closedir(folder);
  return count;
}

static int memory(void *handle, u64 *used) {
  struct process running[MAX_CONTEXTS];
  *used = get(device_of(handle), "used");
  for (unsigned i = contexts(device_of(handle), running); i--;) *used += running[i].bytes;
  return get(device_of(handle), "instances") ? NO_PERMISSION : status(handle);
}
int nvmlDeviceGetMemoryInfo(void *handle, u64 *total_free_used) {
  int result = memory(handle, &total_free_used[2]);
  total_free_used[2] += 500 << 20; /* the driver's reserve */
  return result;
}
int nvmlDeviceGetComputeRunningProcesses_v2(void *handle, unsigned *count, struct process *list) {
  int device = device_of(handle);
  unsigned room = *count;
  if (status(handle)) return status(handle);
  struct process running[MAX_CONTEXTS];
  unsigned given = get(device, "processes");
  *count = given + contexts(device, running);
  if (*count > room) return INSUFFICIENT_SIZE;
  for (unsigned i = 0; i < *count; i++)
    list[i] = i < given ? (struct process){at(device, "pid", i), at(device, "bytes", i)} : running[i - given];
  return SUCCESS;
}

#ifndef OLD_DRIVER
int nvmlDeviceGetMemoryInfo_v2(void *handle, u64 *fields) { return memory(handle, &fields[4]); }
int nvmlDeviceGetComputeRunningProcesses_v3(void *handle, unsigned *count, struct process *list) {
  return nvmlDeviceGetComputeRunningProcesses_v2(handle, count, list);
}
int nvmlDeviceGetTotalEccErrors(void *handle, int uncorrected, int aggregate, u64 *count) {
  *count = uncorrected && !aggregate ? get(device_of(handle), "uncorrectable") : 0;
  return status(handle);
}
int nvmlDeviceGetRemappedRows(void *handle, unsigned *corrected, unsigned *uncorrected, unsigned *pending, unsigned *failed) {
  *failed = get(device_of(handle), "remap_failed");
  return status(handle);
}

int nvmlDeviceGetFieldValues(void *handle, int count, struct field *field) {
  long long action = field->id == 230 ? at(device_of(handle), "recovery_action", 0) : ABSENT;
  *field = (struct field){field->id, .type = 1, .status = action == ABSENT ? NOT_SUPPORTED : SUCCESS, .value = action};
  return status(handle);
}
int nvmlDeviceGetNvLinkState(void *handle, unsigned link, unsigned *is_up) {
  *is_up = !(get(device_of(handle), "links_down") >> link & 1);
  return link < get(device_of(handle), "links") ? status(handle) : NOT_SUPPORTED;
}
int nvmlDeviceGetNumaNodeId(void *handle, unsigned *node) {
  *node = get(device_of(handle), "numa_node");
  return *node ? status(handle) : NOT_SUPPORTED;
}

int nvmlDeviceGetMigMode(void *handle, unsigned *current, unsigned *pending) {
  *current = *pending = get(device_of(handle), "instances") > 0;
  return *current ? status(handle) : NOT_SUPPORTED;
}
int nvmlDeviceGetMaxMigDeviceCount(void *handle, unsigned *count) { *count = 7; return status(handle); }
int nvmlDeviceGetMigDeviceHandleByIndex(void *handle, unsigned slot, void **instance) {
  *instance = handle_of(100 * (device_of(handle) + 1) + slot);
  return slot < get(device_of(handle), "instances") ? SUCCESS : NOT_FOUND;
}
int nvmlDeviceGetGpuInstanceId(void *handle, unsigned *id) { *id = device_of(handle) % 100 + 1; return SUCCESS; }
int nvmlDeviceGetComputeInstanceId(void *handle, unsigned *id) { *id = 0; return SUCCESS; }

int nvmlEventSetCreate(void **set) { *set = registered; return SUCCESS; }
int nvmlDeviceRegisterEvents(void *handle, u64 types, void *set) {
  int device = device_of(handle);
  if (device >= 100 || types != 8) return NOT_SUPPORTED;
  registered[device] = 1;
  events_read[device] = get(device, "xids");
  return SUCCESS;
}
int nvmlEventSetWait_v2(void *set, struct event *event, unsigned timeout_ms) {
  for (int device = 0; device < 100; device++) {
    if (!registered[device] || events_read[device] >= get(device, "xids")) continue;
    long long next = events_read[device]++;
    *event = (struct event){handle_of(device), 8, at(device, "xid", next), at(device, "xid_instance", next), 0};
    return SUCCESS;
  }
  return TIMEOUT;
}
#endif

int cuInit(unsigned flags) { return SUCCESS; }
int cuDeviceGetCount(int *count) { *count = get(DRIVER, "count"); return SUCCESS; }
int cuDeviceGet(int *device, int ordinal) { *device = at(DRIVER, "cuda_order", ordinal); return *device == ABSENT; }
int cuDeviceGetUuid(unsigned char *uuid, int device) {
  memset(uuid, 0, 16);
  uuid[0] = 0xab;
  uuid[3] = device;
  return SUCCESS;
}
