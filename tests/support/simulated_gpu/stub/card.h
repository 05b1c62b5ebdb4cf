// A CUDA runtime and driver with no card behind them. Preloaded, they take the place of NVIDIA's under torch.
// Device memory is host memory. Every call finishes before it returns, and no native kernel ever runs.
#pragma once
#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

// device.c
long setting(const char *name);
int attribute(int which);
bool has_context(void);
bool is_forked_child(void);
cudaError_t fail(cudaError_t error);

// memory.c
enum cudaMemoryType type_of_memory(const void *address);

// streams.c
bool is_capturing(cudaStream_t stream);
bool is_capturing_thread(void);
cudaError_t invalidate_capture(void);
