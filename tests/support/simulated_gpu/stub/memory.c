// Device and pinned memory. New device memory holds NaNs, and freed memory faults.
#include "card.h"

#include <pthread.h>
#include <sys/mman.h>

typedef struct Block {
    char *start;
    size_t size;
    enum cudaMemoryType type;
    struct Block *next;
} Block;

static Block *blocks;
static size_t device_bytes;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static size_t total_bytes(void) { return setting("SIMULATED_GPU_MIB") << 20; }

// The link to the block that holds `address`, or to the end of the list. Hold the lock.
static Block **find(const char *address) {
    Block **link = &blocks;
    while (*link && !((*link)->start <= address && address < (*link)->start + (*link)->size)) link = &(*link)->next;
    return link;
}

enum cudaMemoryType type_of_memory(const void *address) {
    pthread_mutex_lock(&lock);
    Block *block = *find(address);
    enum cudaMemoryType type = block ? block->type : cudaMemoryTypeUnregistered;
    pthread_mutex_unlock(&lock);
    return type;
}

static cudaError_t allocate(void **address, size_t size, enum cudaMemoryType type) {
    bool on_device = type == cudaMemoryTypeDevice;
    if (is_forked_child()) return fail(cudaErrorInitializationError);
    if (is_capturing_thread()) return invalidate_capture();
    if (on_device && device_bytes + size > total_bytes()) return fail(cudaErrorMemoryAllocation);

    // Pages that are never touched cost nothing, so a dry run can fill a card that is larger than the host.
    *address = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (*address == MAP_FAILED) return fail(cudaErrorMemoryAllocation);
    if (on_device && !setting("SIMULATED_GPU_DRY")) memset(*address, 0xff, size);  // NaN in every float type

    Block *block = malloc(sizeof *block);
    pthread_mutex_lock(&lock);
    *block = (Block){*address, size, type, blocks};
    blocks = block;
    if (on_device) device_bytes += size;
    pthread_mutex_unlock(&lock);
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **address, size_t size) { return allocate(address, size, cudaMemoryTypeDevice); }

cudaError_t cudaHostAlloc(void **address, size_t size, unsigned flags) {
    return allocate(address, size, cudaMemoryTypeHost);
}

cudaError_t cudaFree(void *address) {
    if (!address) return cudaSuccess;
    if (is_forked_child()) return fail(cudaErrorInitializationError);
    if (is_capturing_thread()) return invalidate_capture();

    pthread_mutex_lock(&lock);
    Block **link = find(address), *block = *link;
    if (block) {
        *link = block->next;
        if (block->type == cudaMemoryTypeDevice) device_bytes -= block->size;
    }
    pthread_mutex_unlock(&lock);
    if (!block) return fail(cudaErrorInvalidValue);

    // The addresses stay taken, so that a later use is a segmentation fault.
    mprotect(block->start, block->size, PROT_NONE);
    madvise(block->start, block->size, MADV_DONTNEED);
    free(block);
    return cudaSuccess;
}

cudaError_t cudaFreeHost(void *address) { return cudaFree(address); }

cudaError_t cudaHostRegister(void *address, size_t size, unsigned flags) {
    if (is_forked_child()) return fail(cudaErrorInitializationError);
    if (is_capturing_thread()) return invalidate_capture();
    if (type_of_memory(address) != cudaMemoryTypeUnregistered) return fail(cudaErrorHostMemoryAlreadyRegistered);

    Block *block = malloc(sizeof *block);
    pthread_mutex_lock(&lock);
    *block = (Block){address, size, cudaMemoryTypeHost, blocks};
    blocks = block;
    pthread_mutex_unlock(&lock);
    return cudaSuccess;
}

cudaError_t cudaHostUnregister(void *address) {
    if (is_forked_child()) return fail(cudaErrorInitializationError);
    if (is_capturing_thread()) return invalidate_capture();

    pthread_mutex_lock(&lock);
    Block **link = find(address), *block = *link;
    if (block) *link = block->next;
    pthread_mutex_unlock(&lock);
    if (!block) return fail(cudaErrorHostMemoryNotRegistered);
    free(block);
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *available, size_t *total) {
    *total = total_bytes();
    *available = *total - device_bytes;
    return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *address) {
    *attributes = (struct cudaPointerAttributes){
        .type = type_of_memory(address),
        .devicePointer = (void *)address,
        .hostPointer = (void *)address,
    };
    return cudaGetDevice(&attributes->device);
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind, cudaStream_t stream) {
    if (is_forked_child()) return fail(cudaErrorInitializationError);
    if (is_capturing(stream)) return invalidate_capture();  // aten.py records the copies that a graph may hold
    if (!setting("SIMULATED_GPU_DRY")) memmove(to, from, size);
    return cudaSuccess;
}
