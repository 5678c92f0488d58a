// Kernels and cuBLAS, which succeed and compute nothing.
#include "gpu.h"

static cudaError_t launch() { return make_context(), cudaSuccess; }

API cudaError_t cudaLaunchKernel(const void *, dim3, dim3, void **, size_t, cudaStream_t) { return launch(); }
API cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *, const void *, void **) { return launch(); }
API cudaError_t __cudaLaunchKernel(void *, dim3, dim3, void **, size_t, cudaStream_t) { return launch(); }
API cudaError_t __cudaGetKernel(void **kernel, const void *function) { return *kernel = (void *)function, cudaSuccess; }
API unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, void *) { return 0; }
API cudaError_t __cudaPopCallConfiguration(dim3 *, dim3 *, size_t *, void *) { return cudaSuccess; }

API cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *attributes, const void *) {
  *attributes = {};
  attributes->ptxVersion = attributes->binaryVersion = 90;
  attributes->maxThreadsPerBlock = 1024;
  return cudaSuccess;
}

API int cublasCreate_v2(void **handle) { return *handle = new char, launch(); }
API int cublasGetMathMode(void *, int *mode) { return *mode = 0; }
API int cublasGetPointerMode_v2(void *, int *mode) { return *mode = 0; }

API int cublasLtMatmulAlgoGetHeuristic(void *, void *, void *, void *, void *, void *, void *, int, void *, int *found) {
  *found = 1;
  return 0;
}

#define SUCCEEDS(name) \
  API int name() { return 0; }

SUCCEEDS(cublasDestroy_v2)
SUCCEEDS(cublasSetMathMode)
SUCCEEDS(cublasSetPointerMode_v2)
SUCCEEDS(cublasSetSmCountTarget)
SUCCEEDS(cublasSetStream_v2)
SUCCEEDS(cublasSetWorkspace_v2)
SUCCEEDS(cublasGemmEx)
SUCCEEDS(cublasGemmStridedBatchedEx)
SUCCEEDS(cublasSgemm_v2)
SUCCEEDS(cublasSgemmStridedBatched)
SUCCEEDS(cublasSgemv_v2)
SUCCEEDS(cublasSdot_v2)
SUCCEEDS(cublasLtMatmul)
