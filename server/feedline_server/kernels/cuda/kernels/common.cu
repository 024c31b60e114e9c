// What all kernels share. source.py joins the files, and defines the names in capitals.
//
// No kernel has shared memory, a barrier or a warp operation, so the same source runs on a CPU.
// Each takes a part's memory and the offset of its table there. The grid's row y works on the
// table's row y, which is one image. Places in a table are offsets too.

typedef long long Word;
typedef unsigned char Byte;

#define KERNEL(name) extern "C" __global__ void name(Byte* memory, Word table)
#define OWN_ROW ((Word*)(memory + table) + (Word)blockIdx.y * COLUMNS)
// This thread's share of an image's items. No image has as many as 2**30.
#define FOR_EACH(item, count) \
    for (int item = blockIdx.x * BLOCK + threadIdx.x; item < (count); item += gridDim.x * BLOCK)

template <typename T> __device__ inline T larger(T a, T b) { return a > b ? a : b; }
template <typename T> __device__ inline T smaller(T a, T b) { return a < b ? a : b; }
__device__ inline int clamped(int value, int most) { return larger(0, smaller(value, most)); }
