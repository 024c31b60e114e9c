// Runs the kernels' source, unchanged, on the CPU: one thread after another.
#include <math.h>

#define __global__
#define __device__
static thread_local struct { unsigned x; } blockIdx, threadIdx;

#include "kernel.cu"

// `kernel` is a place in launch.KERNELS.
extern "C" void launch(Word kernel, Word blocks, const Word* a) {
    const Word* images = (const Word*)a[0];
    for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
        for (threadIdx.x = 0; threadIdx.x < BLOCK; ++threadIdx.x) {
            if (kernel == 0) warp(images, a[1], (unsigned*)a[2], a[3], a[4]);
            if (kernel == 1) sum_greys(images, (Word*)a[1], (Word*)a[2]);
            if (kernel == 2) touch(images, a[1], (Word*)a[2], (float*)a[3], (Word*)a[4], a[5], a[6]);
        }
    }
}
