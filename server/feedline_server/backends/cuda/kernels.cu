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
    // The first input's distance from the centre, and the filter's unit of distance.
    float offset, unit;
    bool cubic;

    __device__ float weight(int tap) const {
        const float d = fabsf(offset + tap) / unit;
        if (!cubic) return 1 - d;
        return d < 1 ? (1.5f * d - 2.5f) * d * d + 1 : ((2.5f - 0.5f * d) * d - 4) * d + 2;
    }
};

__device__ inline Word larger(Word a, Word b) { return a > b ? a : b; }
__device__ inline Word smaller(Word a, Word b) { return a < b ? a : b; }

__device__ inline Taps taps_of(const Word* image, int axis, Word output) {
    const Word size = image[SOURCE_SIZE + axis];
    const Word shift = image[SOURCE + axis] - image[REGION + axis];
    const Word index = image[FLIP + axis] ? image[WINDOW_SIZE + axis] - 1 - output : output;
    // Double, as a float would misplace the centre in a large image.
    const double step = (double)size / (double)image[SCALED_SIZE + axis];
    const bool cubic = image[CUBIC] && step != 1;
    const double unit = step > 1 ? step : 1, reach = cubic ? 2 * unit : unit;
    const double centre = ((double)(image[WINDOW + axis] + index) + 0.5) * step - 0.5;
    const Word low = larger((Word)floor(centre - reach) + 1, larger(0, -shift));
    const Word high =
        smaller((Word)ceil(centre + reach), smaller(size, image[REGION_SIZE + axis] - shift));
    return Taps{low + shift, (int)(high - low), (float)((double)low - centre), (float)unit, cubic};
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

// The last image whose first block is not past this one.
__device__ inline Word image_of_block(const Word* images, Word count) {
    Word low = 0, high = count;
    while (high - low > 1) {
        const Word middle = (low + high) / 2;
        if (images[middle * COLUMNS + FIRST_BLOCK] <= (Word)blockIdx.x) low = middle;
        else high = middle;
    }
    return low;
}

// `images` has a row of COLUMNS words for each image. `values` has 257 items for each channel: one
// for each level, then the fill. Each item is the bits of an output of `item_size` bytes.
extern "C" __global__ void warp(
    const Word* images, Word count, const unsigned* values, Word item_size, Word planar
) {
    const Word* image = images + image_of_block(images, count) * COLUMNS;
    const Word width = image[SIZE], area = width * image[SIZE + 1];
    const Word pixel = ((Word)blockIdx.x - image[FIRST_BLOCK]) * BLOCK + threadIdx.x;
    if (pixel >= area) return;

    const Word x = pixel % width - image[AT], y = pixel / width - image[AT + 1];
    int levels[3] = {256, 256, 256};
    const Word in_x = pixel % width - image[HOLE], in_y = pixel / width - image[HOLE + 1];
    const bool erased =
        in_x >= 0 && in_x < image[HOLE_SIZE] && in_y >= 0 && in_y < image[HOLE_SIZE + 1];
    if (!erased && x >= 0 && x < image[WINDOW_SIZE] && y >= 0 && y < image[WINDOW_SIZE + 1]) {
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

// The ops that change colours. Their table has the warp's form, of which they use the size, the
// addresses and the first block. The arithmetic is that of backends/cpu/touch.py.

__device__ inline Byte level_of(float value) { return (Byte)larger(0, smaller(255, (Word)value)); }

__device__ inline float grey_of(const Byte* pixel) {
    return floorf(pixel[0] * 0.2989f + pixel[1] * 0.587f + pixel[2] * 0.114f);
}

__device__ inline Word reflected(Word index, Word size) {
    const Word period = larger(2 * size - 2, 1);
    index = larger(index, -index) % period;
    return index < size ? index : period - index;
}

__device__ inline float gaussian(Word offset, float sigma) {
    return expf(-0.5f * (offset / sigma) * (offset / sigma));
}

// Block n sums the grey levels of image n, for a change of contrast: each thread a share.
extern "C" __global__ void sum_greys(const Word* images, const Word* kinds, Word* sums) {
    const Word* image = images + (Word)blockIdx.x * COLUMNS;
    const Word area = kinds[blockIdx.x] == CONTRAST ? image[SIZE] * image[SIZE + 1] : 0;
    Word sum = 0;
    for (Word pixel = threadIdx.x; pixel < area; pixel += BLOCK) {
        sum += (Word)grey_of((const Byte*)image[INPUT] + 3 * pixel);
    }
    sums[(Word)blockIdx.x * BLOCK + threadIdx.x] = sum;
}

extern "C" __global__ void touch(
    const Word* images, Word count, const Word* kinds, const float* amounts, const Word* sums,
    Word blur_width, Word blur_height
) {
    const Word number = image_of_block(images, count), kind = kinds[number];
    const Word* image = images + number * COLUMNS;
    const Word width = image[SIZE], height = image[SIZE + 1];
    const Word pixel = ((Word)blockIdx.x - image[FIRST_BLOCK]) * BLOCK + threadIdx.x;
    if (pixel >= width * height) return;
    const Byte *all = (const Byte*)image[INPUT], *in = all + 3 * pixel;
    const float amount = amounts[number];
    float out[3] = {(float)in[0], (float)in[1], (float)in[2]};

    if (kind == BLUR) {
        float blurred[3] = {0, 0, 0}, total = 0;
        for (Word dy = -(blur_height / 2); dy <= blur_height / 2; ++dy) {
            const Byte* row = all + 3 * width * reflected(pixel / width + dy, height);
            const float down = gaussian(dy, amount);
            for (Word dx = -(blur_width / 2); dx <= blur_width / 2; ++dx) {
                const Byte* near = row + 3 * reflected(pixel % width + dx, width);
                const float weight = down * gaussian(dx, amount);
                for (int c = 0; c < 3; ++c) blurred[c] += weight * near[c];
                total += weight;
            }
        }
        for (int c = 0; c < 3; ++c) out[c] = blurred[c] / total + 0.5f;
    } else if (kind == HUE) {
        const float red = out[0], green = out[1], blue = out[2];
        const float high = fmaxf(red, fmaxf(green, blue));
        const float spread = high - fminf(red, fminf(green, blue));
        for (int c = 0; c < 3 && spread > 0; ++c) {
            const float hue = high == red     ? (green - blue) / spread
                              : high == green ? 2 + (blue - red) / spread
                                              : 4 + (red - green) / spread;
            float place = hue + 6 * amount + (5 - 2 * c);
            place -= 6 * floorf(place / 6);
            const float share = fmaxf(0, fminf(1, fminf(place, 4 - place)));
            out[c] = (high - spread * share) * (float)(255.999 / 255);
        }
    } else if (kind != NOTHING) {
        const float factor = kind == GREY ? 0 : amount;
        float other = kind == BRIGHTNESS ? 0 : grey_of(in);
        if (kind == CONTRAST) {
            Word sum = 0;
            for (int part = 0; part < BLOCK; ++part) sum += sums[number * BLOCK + part];
            other = (float)((double)sum / (double)(width * height));
        }
        for (int c = 0; c < 3; ++c) out[c] = out[c] * factor + other * (1 - factor);
    }
    for (int c = 0; c < 3; ++c) ((Byte*)image[OUTPUT])[3 * pixel + c] = level_of(out[c]);
}
