// One pass for a whole ragged batch: antialiased resize, flip, pad, normalize and layout.
//
// A thread makes one output pixel. There is no shared memory, barrier or warp operation, so the
// same source runs on a CPU. launch.py defines the names in capitals.

typedef long long Word;
typedef unsigned char Byte;

// The inputs that one output uses along an axis. The filter is Pillow's.
struct Taps {
    // The first input, counted from the decoded region's corner.
    Word first;
    int count;
    // The first input's distance from the centre, and the distance at which weights reach 0.
    float offset, reach;

    __device__ float weight(int tap) const { return reach - fabsf(offset + tap); }
};

__device__ inline Word larger(Word a, Word b) { return a > b ? a : b; }
__device__ inline Word smaller(Word a, Word b) { return a < b ? a : b; }

__device__ inline Taps taps_of(const Word* image, int axis, Word output) {
    const Word size = image[SOURCE_SIZE + axis];
    const Word shift = image[SOURCE + axis] - image[REGION + axis];
    const Word index = image[FLIP + axis] ? image[WINDOW_SIZE + axis] - 1 - output : output;
    // Double, as a float would misplace the centre in a large image.
    const double step = (double)size / (double)image[SCALED_SIZE + axis];
    const double reach = step > 1 ? step : 1;
    const double centre = ((double)(image[WINDOW + axis] + index) + 0.5) * step - 0.5;
    const Word low = larger((Word)floor(centre - reach) + 1, larger(0, -shift));
    const Word high =
        smaller((Word)ceil(centre + reach), smaller(size, image[REGION_SIZE + axis] - shift));
    return Taps{low + shift, (int)(high - low), (float)((double)low - centre), (float)reach};
}

__device__ inline void resample(const Word* image, Word x, Word y, int* levels) {
    const Taps across = taps_of(image, 0, x), down = taps_of(image, 1, y);
    // The steps are signed, which is how an EXIF orientation is undone.
    const Word step_x = image[STEPS], step_y = image[STEPS + 1];
    const Byte* corner = (const Byte*)image[INPUT] + across.first * step_x + down.first * step_y;
    float sums[3] = {0, 0, 0}, total = 0;
    for (int row = 0; row < down.count; ++row) {
        float line[3] = {0, 0, 0}, line_total = 0;
        for (int column = 0; column < across.count; ++column) {
            const Byte* pixel = corner + row * step_y + column * step_x;
            const float weight = across.weight(column);
            for (int channel = 0; channel < 3; ++channel) line[channel] += weight * pixel[channel];
            line_total += weight;
        }
        const float weight = down.weight(row);
        for (int channel = 0; channel < 3; ++channel) sums[channel] += weight * line[channel];
        total += weight * line_total;
    }
    for (int channel = 0; channel < 3; ++channel) {
        levels[channel] = (int)larger(0, smaller(255, (Word)(sums[channel] / total + 0.5f)));
    }
}

// `images` has a row of COLUMNS words for each image. `values` has 257 items for each channel: one
// for each level, then the fill. Each item is the bits of an output of `item_size` bytes.
extern "C" __global__ void warp(
    const Word* images, Word count, const unsigned* values, Word item_size, Word planar
) {
    // The last image whose first block is not past this one.
    Word low = 0, high = count;
    while (high - low > 1) {
        const Word middle = (low + high) / 2;
        if (images[middle * COLUMNS + FIRST_BLOCK] <= (Word)blockIdx.x) low = middle;
        else high = middle;
    }
    const Word* image = images + low * COLUMNS;
    const Word width = image[SIZE], area = width * image[SIZE + 1];
    const Word pixel = ((Word)blockIdx.x - image[FIRST_BLOCK]) * BLOCK + threadIdx.x;
    if (pixel >= area) return;

    const Word x = pixel % width - image[AT], y = pixel / width - image[AT + 1];
    int levels[3] = {256, 256, 256};
    if (x >= 0 && x < image[WINDOW_SIZE] && y >= 0 && y < image[WINDOW_SIZE + 1]) {
        resample(image, x, y, levels);
    }
    for (int channel = 0; channel < 3; ++channel) {
        const unsigned value = values[257 * channel + levels[channel]];
        const Word at = planar ? channel * area + pixel : 3 * pixel + channel;
        if (item_size == 1) ((Byte*)image[OUTPUT])[at] = (Byte)value;
        else if (item_size == 2) ((unsigned short*)image[OUTPUT])[at] = (unsigned short)value;
        else ((unsigned*)image[OUTPUT])[at] = value;
    }
}
