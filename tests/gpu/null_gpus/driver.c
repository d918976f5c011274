// A stand-in for NVIDIA's libraries. TensorFlow's real GPU runtime runs on it; kernels do nothing.
// Copies are real. The host cannot read device addresses, so code that tries crashes, as on a GPU.
#include "null_gpus.h"

#include <cuda.h>
#include <driver_types.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define PAGE 4096
#define GPU_SPAN (1ULL << 37)  // Addresses are never used twice, so each GPU needs many.
#define SPAN (GPU_SPAN * MOST_GPUS)
#define MEMORY (8ULL << 30)

long null_gpu_counts[MOST_GPUS][COUNTERS];

static char *device_memory, *shadow, *pinned;
static size_t *sizes_by_page, used[MOST_GPUS], pinned_used, handles = 0x1000;
static __thread CUcontext current;

// Memory

static void *reserve(int access) {
  return mmap(0, SPAN, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

__attribute__((constructor)) static void start(void) {
  device_memory = reserve(PROT_NONE);
  shadow = reserve(PROT_READ | PROT_WRITE);
  pinned = reserve(PROT_READ | PROT_WRITE);
  sizes_by_page = reserve(PROT_READ | PROT_WRITE);
}

static size_t offset(const void *p) { return (char *)p - device_memory; }
static int on_device(const void *p) { return offset(p) < SPAN; }
static int is_pinned(const void *p) { return (size_t)((char *)p - pinned) < SPAN; }
static int owner(const void *p) { return offset(p) / GPU_SPAN; }
static CUcontext context_of(int gpu) { return (CUcontext)(16L * (gpu + 1)); }
static void *handle(void) { return (void *)__sync_add_and_fetch(&handles, 64); }
int current_gpu(void) { return current ? (size_t)current / 16 - 1 : 0; }
char *readable(const void *p) { return on_device(p) ? shadow + offset(p) : (char *)p; }

static void *take(char *from, size_t *taken, size_t n) {
  return from + __sync_fetch_and_add(taken, (n / PAGE + 2) * PAGE);
}

static void *allocate(size_t n) {
  return take(device_memory + current_gpu() * GPU_SPAN, &used[current_gpu()], n);
}

API(cuMemAlloc_v2, void **out, size_t n) {
  long *counts = null_gpu_counts[current_gpu()];
  *out = allocate(n);
  sizes_by_page[offset(*out) / PAGE] = n;
  COUNT(current_gpu(), ALLOCATIONS, 1);
  long held = COUNT(current_gpu(), BYTES_HELD, n), peak;
  while ((peak = counts[PEAK_BYTES]) < held)
    __sync_bool_compare_and_swap(&counts[PEAK_BYTES], peak, held);
  return 0;
}

API(cuMemFree_v2, void *p) {
  if (!on_device(p)) return 0;
  size_t n = sizes_by_page[offset(p) / PAGE];
  COUNT(owner(p), BYTES_HELD, -n);
  if (n > 16 * PAGE) madvise(readable(p), n, MADV_DONTNEED);
  return 0;
}

static int copy(void *to, const void *from, size_t n) {
  if (on_device(to) && !on_device(from)) {
    COUNT(owner(to), WRITES, 1);
    COUNT(owner(to), WRITTEN_BYTES, n);
  } else if (on_device(from) && !on_device(to)) {
    COUNT(owner(from), READS, 1);
    COUNT(owner(from), READ_BYTES, n);
  } else if (on_device(to) && owner(to) != owner(from)) {
    COUNT(owner(to), PEER_COPIES, 1);
    COUNT(owner(to), PEER_BYTES, n);
  }
  memmove(readable(to), readable(from), n);
  return 0;
}

#define COPIES(name) API(name, void *to, void *from, size_t n) { return copy(to, from, n); }
COPIES(cuMemcpyHtoD_v2) COPIES(cuMemcpyHtoDAsync_v2) COPIES(cuMemcpyAsync)
COPIES(cuMemcpyDtoH_v2) COPIES(cuMemcpyDtoHAsync_v2) COPIES(cudaMemcpyAsync)
COPIES(cuMemcpyDtoD_v2) COPIES(cuMemcpyDtoDAsync_v2) COPIES(cudaMemcpy)
API(cuMemcpyPeerAsync, void *to, void *a, void *from, void *b, size_t n) { return copy(to, from, n); }
API(cuMemsetD8Async, void *p, int value, size_t n) { memset(readable(p), value, n); return 0; }
API(cudaMemsetAsync, void *p, int value, size_t n) { memset(readable(p), value, n); return 0; }
API(cuMemGetInfo_v2, size_t *left, size_t *all) { *left = *all = MEMORY; return 0; }
API(cuMemHostAlloc, void **out, size_t n) { *out = take(pinned, &pinned_used, n); return 0; }
API(cuMemAddressReserve, void **out, size_t n) { *out = allocate(n); return 0; }

API(cuMemsetD32Async, void *p, unsigned value, size_t n) {
  for (unsigned *word = (unsigned *)readable(p); n--;) *word++ = value;
  return 0;
}

API(cuModuleGetGlobal_v2, void **out, size_t *n) {
  *out = allocate(1 << 20);
  if (n) *n = 1 << 20;
  return 0;
}

API(cuPointerGetAttribute, void *out, int which, void *p) {
  if (!on_device(p) && !is_pinned(p)) return CUDA_ERROR_INVALID_VALUE;
  int gpu = on_device(p) ? owner(p) : 0;
  if (which == CU_POINTER_ATTRIBUTE_MEMORY_TYPE)
    *(unsigned *)out = on_device(p) ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST;
  if (which == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) *(int *)out = gpu;
  if (which == CU_POINTER_ATTRIBUTE_CONTEXT) *(CUcontext *)out = context_of(gpu);
  return 0;
}

// Devices

// As with the real driver, CUDA_VISIBLE_DEVICES counts up to its first entry that is no GPU.
static int visible_gpus(void) {
  int installed = atoi(getenv("NULL_GPUS")), count = 0;
  char *list = getenv("CUDA_VISIBLE_DEVICES"), *end;
  if (!list) return installed;
  for (;; list = end + (*end == ','), count++) {
    long index = strtol(list, &end, 10);
    if (end == list || index < 0 || index >= installed) return count;
  }
}

// The figures of an A100.
static int attribute(int which) {
#define IS(name, value) case CU_DEVICE_ATTRIBUTE_##name: return value;
  switch (which) {
    IS(MAX_THREADS_PER_BLOCK, 1024) IS(MAX_THREADS_PER_MULTIPROCESSOR, 2048) IS(WARP_SIZE, 32)
    IS(MAX_BLOCK_DIM_X, 1024) IS(MAX_BLOCK_DIM_Y, 1024) IS(MAX_BLOCK_DIM_Z, 64)
    IS(MAX_GRID_DIM_X, 2147483647) IS(MAX_GRID_DIM_Y, 65535) IS(MAX_GRID_DIM_Z, 65535)
    IS(MAX_SHARED_MEMORY_PER_BLOCK, 49152) IS(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 166912)
    IS(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, 167936) IS(TOTAL_CONSTANT_MEMORY, 65536)
    IS(MAX_REGISTERS_PER_BLOCK, 65536) IS(MAX_REGISTERS_PER_MULTIPROCESSOR, 65536)
    IS(CLOCK_RATE, 1410000) IS(MEMORY_CLOCK_RATE, 1215000) IS(GLOBAL_MEMORY_BUS_WIDTH, 5120)
    IS(MULTIPROCESSOR_COUNT, 108) IS(MAX_BLOCKS_PER_MULTIPROCESSOR, 32) IS(L2_CACHE_SIZE, 40 << 20)
    IS(UNIFIED_ADDRESSING, 1) IS(VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, 1)
    IS(COMPUTE_CAPABILITY_MAJOR, 8)
  }
  return 0;
}

API(cuInit, void) { return visible_gpus() ? 0 : CUDA_ERROR_NO_DEVICE; }
GIVES(cuDeviceGetCount, int, visible_gpus()) GIVES(cudaGetDeviceCount, int, visible_gpus())
GIVES(cuCtxGetCurrent, CUcontext, current) GIVES_SECOND(cuStreamGetCtx, CUcontext, current)
GIVES(cuCtxGetDevice, int, current_gpu()) GIVES(cudaGetDevice, int, current_gpu())
GIVES(cuDeviceTotalMem_v2, size_t, MEMORY) GIVES(cuDeviceCanAccessPeer, int, 1)
API(cuCtxSetCurrent, CUcontext context) { current = context; return 0; }
API(cudaSetDevice, int gpu) { current = context_of(gpu); return 0; }
API(cuDeviceGet, int *out, int gpu) { *out = gpu; return 0; }
API(cuDeviceGetName, char *out, int n) { snprintf(out, n, "Null GPU"); return 0; }
API(cuDeviceGetAttribute, int *out, int which) { *out = attribute(which); return 0; }
API(cudaDeviceGetAttribute, int *out, int which) { *out = attribute(which); return 0; }
API(cuDevicePrimaryCtxRetain, CUcontext *out, int gpu) { *out = context_of(gpu); return 0; }
API(cuDevicePrimaryCtxGetState, int gpu, unsigned *flags, int *on) { *flags = *on = 0; return 0; }
API(nvmlSystemGetDriverVersion, char *out, unsigned n) { snprintf(out, n, "580.0.0"); return 0; }

API(cuDeviceGetPCIBusId, char *out, int n, int gpu) {
  snprintf(out, n, "0000:%02x:00.0", 0xe0 + gpu);
  return 0;
}

API(cudaGetDeviceProperties_v2, struct cudaDeviceProp *p) {
  *p = (struct cudaDeviceProp){
      .name = "Null GPU", .major = 8, .totalGlobalMem = MEMORY, .warpSize = 32,
      .multiProcessorCount = 108, .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048,
      .sharedMemPerBlock = 49152, .maxThreadsDim = {1024, 1024, 64},
      .maxGridSize = {2147483647, 65535, 65535}};
  return 0;
}

// Streams and kernels

#define COUNTS(name, counter) API(name, void) { COUNT(current_gpu(), counter, 1); return 0; }
COUNTS(cuLaunchKernel, LAUNCHES) COUNTS(cuLaunchKernelEx, LAUNCHES)
COUNTS(cudaLaunchKernel, LAUNCHES) COUNTS(cuCtxSynchronize, SYNCS)
COUNTS(cuStreamSynchronize, SYNCS) COUNTS(cuEventSynchronize, SYNCS)
COUNTS(cudaStreamSynchronize, SYNCS)

#define MAKES(name) GIVES(name, void *, handle())
MAKES(cuStreamCreate) MAKES(cuStreamCreateWithPriority) MAKES(cuEventCreate) MAKES(cuMemCreate)
MAKES(cuModuleLoadData) MAKES(cuModuleLoadDataEx) MAKES(cuModuleLoadFatBinary)
MAKES(cuModuleGetFunction) MAKES(cudaGetFuncBySymbol) MAKES(cudnnCreate) MAKES(cublasCreate_v2)
MAKES(cudnnCreateRNNDataDescriptor) MAKES(cudnnCreateRNNDescriptor)
MAKES(cublasLtCreate) MAKES(cublasLtMatmulDescCreate) MAKES(cublasLtMatrixLayoutCreate)
MAKES(cublasLtMatmulPreferenceCreate) RETURNS(__cudaRegisterFatBinary, void *, handle())

GIVES(cuOccupancyMaxActiveBlocksPerMultiprocessor, int, 2)
GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessor, int, 2)
GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int, 2)
GIVES(cuEventElapsedTime, float, 1) GIVES(cuEventElapsedTime_v2, float, 1)
GIVES(cuFuncGetAttribute, int, 1024) GIVES(cuMemGetAllocationGranularity, size_t, PAGE)
GIVES_SECOND(cuStreamIsCapturing, int, 0)
API(cuOccupancyMaxPotentialBlockSize, int *grid, int *block) { *grid = 216; *block = 1024; return 0; }
API(cuLaunchHostFunc, void *stream, void (*call)(void *), void *data) { call(data); return 0; }

API(cuStreamAddCallback, void *stream, void (*call)(void *, int, void *), void *data) {
  call(stream, 0, data);
  return 0;
}

static int priorities(int *low, int *high) {
  if (low) *low = 0;
  if (high) *high = -1;
  return 0;
}
API(cuCtxGetStreamPriorityRange, int *low, int *high) { return priorities(low, high); }
API(cudaDeviceGetStreamPriorityRange, int *low, int *high) { return priorities(low, high); }

API(cudaFuncGetAttributes, struct cudaFuncAttributes *a) {
  memset(a, 0, 56);  // Only the fields that every version of the struct has.
  a->maxThreadsPerBlock = 1024;
  a->ptxVersion = a->binaryVersion = 80;
  return 0;
}

// Versions and libraries

GIVES(cuDriverGetVersion, int, CUDA_VERSION) GIVES(cudaDriverGetVersion, int, CUDA_VERSION)
GIVES(cudaRuntimeGetVersion, int, CUDA_VERSION) RETURNS(cudnnGetVersion, size_t, 99999)
GIVES_SECOND(cublasGetVersion_v2, int, 120901) GIVES_SECOND(cublasGetMathMode, int, 0)
GIVES_SECOND(cublasGetPointerMode_v2, int, 0)
GIVES_SECOND(cuGetErrorName, const char *, NAME) GIVES_SECOND(cuGetErrorString, const char *, NAME)
RETURNS(cudaGetErrorName, const char *, NAME) RETURNS(cudaGetErrorString, const char *, NAME)
RETURNS(nvmlErrorString, const char *, NAME)
API(cudnnGetProperty, int which, int *out) { *out = which == 0 ? 9 : 99; return 0; }
API(cudnnGetTensorNdDescriptor, void *tensor, int most, int *type) { *type = 0; return 0; }
API(cudnnGetRNNWeightSpaceSize, void *library, void *rnn, size_t *n) { *n = 0; return 0; }

API(cudnnGetRNNTempSpaceSizes, void *library, void *rnn, int mode, void *x, size_t *work,
    size_t *reserve) {
  if (work) *work = PAGE;
  if (reserve) *reserve = PAGE;
  return 0;
}

API(cublasLtMatmulAlgoGetHeuristic, void *library, void *operation, void *a, void *b, void *c,
    void *d, void *preference, int wanted, char *results, int *found) {
  memset(results, 0, 96);
  *found = 1;
  return 0;
}
