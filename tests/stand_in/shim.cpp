// Runs the kernels' source, unchanged, on the CPU: one thread after another.
#include <math.h>

#define __global__
#define __device__
static thread_local struct { unsigned x, y; } gridDim, blockIdx, threadIdx;

static void atomicAdd(unsigned long long* sum, unsigned long long value) { *sum += value; }
static void atomicAdd(unsigned* sum, unsigned value) { *sum += value; }

#include "kernels.cu"

// Backwards, as no kernel may count on the order of its threads.
extern "C" void launch(
    void (*kernel)(Byte*, Word), unsigned width, unsigned height, Byte* memory, Word table
) {
    gridDim = {width, height};
    for (blockIdx.y = height; blockIdx.y--;) {
        for (blockIdx.x = width; blockIdx.x--;) {
            for (threadIdx.x = BLOCK; threadIdx.x--;) kernel(memory, table);
        }
    }
}
