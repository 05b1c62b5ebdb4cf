// What the card says of itself, and the runtime's errors.
#include "card.h"

#include <stdio.h>
#include <unistd.h>

static __thread cudaError_t last_error;
static __thread int current_device;
static pid_t context_owner;

long setting(const char *name) {
    const char *value = getenv(name);
    return value ? atol(value) : 0;
}

cudaError_t fail(cudaError_t error) { return last_error = error; }

cudaError_t cudaPeekAtLastError(void) { return last_error; }

cudaError_t cudaGetLastError(void) {
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

bool has_context(void) { return context_owner != 0; }

// A loader's worker inherits the context, and may not use it.
bool is_forked_child(void) { return has_context() && context_owner != getpid(); }

// The runtime and the driver number their attributes alike.
int attribute(int which) {
    switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return setting("SIMULATED_GPU_ARCHITECTURE") / 10;
    case cudaDevAttrComputeCapabilityMinor: return setting("SIMULATED_GPU_ARCHITECTURE") % 10;
    case cudaDevAttrMultiProcessorCount: return setting("SIMULATED_GPU_MULTIPROCESSORS");
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return setting("SIMULATED_GPU_SHARED_KIB") << 10;
    case cudaDevAttrMaxRegistersPerBlock: return 65536;
    case cudaDevAttrWarpSize: return 32;
    default: return 1024;
    }
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr which, int device) {
    *value = attribute(which);
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    *properties = (struct cudaDeviceProp){
        .major = attribute(cudaDevAttrComputeCapabilityMajor),
        .minor = attribute(cudaDevAttrComputeCapabilityMinor),
        .multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount),
        .totalGlobalMem = setting("SIMULATED_GPU_MIB") << 20,
        .l2CacheSize = 50 << 20,
        .sharedMemPerBlock = 48 << 10,
        .sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
        .sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
        .regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerBlock),
        .warpSize = attribute(cudaDevAttrWarpSize),
        .maxThreadsPerBlock = 1024,
        .maxThreadsPerMultiProcessor = 2048,
    };
    snprintf(properties->name, sizeof properties->name, "Simulated sm_%d%d", properties->major, properties->minor);
    return cudaSuccess;
}

// The card answers to several indices, so that each rank can take its own.
cudaError_t cudaGetDeviceCount(int *count) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    bool is_hidden = visible && !*visible;
    *count = is_hidden ? 0 : setting("SIMULATED_GPU_COUNT");
    return is_hidden ? fail(cudaErrorNoDevice) : cudaSuccess;
}

cudaError_t cudaGetDevice(int *device) {
    if (!has_context()) context_owner = getpid();
    *device = current_device;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
    if (device >= setting("SIMULATED_GPU_COUNT")) return fail(cudaErrorInvalidDevice);
    current_device = device;
    return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int *can, int device, int peer) {
    *can = false;
    return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int *version) {
    *version = CUDART_VERSION;
    return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int *version) { return cudaDriverGetVersion(version); }
cudaError_t cudaProfilerStart(void) { return cudaSuccess; }
cudaError_t cudaProfilerStop(void) { return cudaSuccess; }

// Only a kernel of torch's that has no stand-in in aten.py gets this far.
unsigned __cudaPushCallConfiguration(void) { return fail(cudaErrorInvalidDeviceFunction); }

cudaError_t cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **args, size_t shared, cudaStream_t stream) {
    return fail(cudaErrorInvalidDeviceFunction);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *kernel, void **args) {
    return fail(cudaErrorInvalidDeviceFunction);
}
