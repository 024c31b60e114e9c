// Runs the kernel's source, unchanged, on the CPU: one thread after another.
#include <math.h>

#define __global__
#define __device__
static thread_local struct { unsigned x; } blockIdx, threadIdx;

#include "kernel.cu"

extern "C" void launch(Word blocks, Word images, Word count, Word values, Word item, Word planar) {
    for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x)
        for (threadIdx.x = 0; threadIdx.x < BLOCK; ++threadIdx.x)
            warp((const Word*)images, count, (const unsigned*)values, item, planar);
}
