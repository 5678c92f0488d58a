// Stands in for libcuda, libcudart, cuBLAS and NCCL, preloaded under the real CUDA build of torch.
//
// Device memory is host memory. Copies and collectives move real bytes, but kernels compute nothing. A stream is a
// real queue that a thread works off, so the CPU runs ahead of it, and a collective blocks it until the peers arrive.
#pragma once
#include <cuda_runtime_api.h>

#include <atomic>
#include <functional>

#define API extern "C" __attribute__((visibility("default")))

constexpr int MAX_GPUS = 8;

// Called again and again at the head of its stream, until it returns true.
using Operation = std::function<bool()>;

// devices.cpp
extern thread_local int current_device;
extern std::atomic<int> sticky_error;  // ends every later call, as an illegal memory access does
extern std::atomic<bool> is_link_down;
void make_context();
void read_faults();
cudaError_t note_error(int error);
void log_event(const char *what);

// streams.cpp
double now_s();
void enqueue(cudaStream_t stream, Operation operation);
cudaError_t drain(cudaStream_t stream);
bool is_capturing(cudaStream_t stream);
