// One pass: antialiased resize, flip, pad, normalize and layout. Every operation has the type and
// the order that it has in kernels/cpu/kernel.py, so the bytes are the same.

// The inputs that each output uses along an axis.
struct Taps {
    int outputs;
    // The first input, counted from the corner of the region in memory, and how many there are.
    int *firsts, *counts;
    // By tap, and then by output.
    float* weights;

    __device__ Taps(Byte* memory, const Word* image, int axis)
        : outputs(image[WINDOW_SIZE + axis]), firsts((int*)(memory + image[TAPS + axis])),
          counts(firsts + outputs), weights((float*)(counts + outputs)) {}

    __device__ float& weight(int output, int tap) const { return weights[(Word)tap * outputs + output]; }
};

// Pillow's.
__device__ inline double filter(double distance, bool cubic) {
    if (!cubic) return 1 - distance;
    if (distance < 1) return (1.5 * distance - 2.5) * distance * distance + 1;
    return ((2.5 - 0.5 * distance) * distance - 4) * distance + 2;
}

KERNEL(find_taps) {
    const Word* image = OWN_ROW;
    FOR_EACH(item, image[WINDOW_SIZE] + image[WINDOW_SIZE + 1]) {
        const int axis = item >= image[WINDOW_SIZE], output = item - axis * image[WINDOW_SIZE];
        const Taps taps(memory, image, axis);
        const Word size = image[SOURCE_SIZE + axis];
        const Word shift = image[SOURCE + axis] - image[REGION + axis];
        const double step = (double)size / (double)image[SCALED_SIZE + axis];
        const bool cubic = image[FILTER] == BICUBIC && step != 1;
        const double unit = larger(step, 1.0), reach = cubic ? 2 * unit : unit;
        const Word index = image[FLIP + axis] ? taps.outputs - 1 - output : output;
        const double centre = ((double)(image[WINDOW + axis] + index) + 0.5) * step - 0.5;
        const Word low = larger((Word)floor(centre - reach) + 1, larger<Word>(0, -shift));
        const Word high = smaller(
            smaller((Word)ceil(centre + reach), low + image[MOST_TAPS + axis]),
            smaller(size, image[REGION_SIZE + axis] - shift)
        );
        double total = 0;
        for (Word tap = low; tap < high; ++tap) total += filter(fabs(tap - centre) / unit, cubic);
        for (Word tap = low; tap < high; ++tap) {
            taps.weight(output, tap - low) = filter(fabs(tap - centre) / unit, cubic) / total;
        }
        taps.firsts[output] = low + shift;
        taps.counts[output] = high - low;
    }
}

struct Rectangle {
    int left, top;
    unsigned width, height;

    __device__ Rectangle(const Word* corner, const Word* size)
        : left(corner[0]), top(corner[1]), width(size[0]), height(size[1]) {}

    __device__ bool has(int x, int y) const {
        return (unsigned)(x - left) < width && (unsigned)(y - top) < height;
    }
};

// SplitMix64, as in draws.py.
__device__ inline unsigned long long noise_at(unsigned long long seed, unsigned long long pixel) {
    unsigned long long word = seed + pixel * 0x9E3779B97F4A7C15ull;
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9ull;
    word = (word ^ word >> 27) * 0x94D049BB133111EBull;
    return word ^ word >> 31;
}

// A thread makes a pixel at a time. VALUES has 257 items for each channel: one for each level, and
// then the fill. NOISE has NOISE_VALUES for each. All are the bits of an output of ITEM_SIZE bytes.
KERNEL(warp_pixels) {
    const Word* image = OWN_ROW;
    const Taps across(memory, image, 0), down(memory, image, 1);
    const Rectangle window(image + AT, image + WINDOW_SIZE);
    const int width = image[SIZE], area = width * image[SIZE + 1], item_size = image[ITEM_SIZE];
    // The steps are signed, which is how an EXIF orientation is undone.
    const Word step_x = image[STEPS], step_y = image[STEPS + 1];
    const Byte* input = memory + image[INPUT];
    const unsigned* values = (const unsigned*)(memory + image[VALUES]);
    const unsigned* noise = (const unsigned*)(memory + image[NOISE]);
    const bool planar = image[PLANAR];
    Byte* out = memory + image[OUTPUT];
    FOR_EACH(pixel, area) {
        const int x = pixel % width, y = pixel / width;
        int levels[3] = {256, 256, 256};
        // The last hole that covers this pixel.
        const Word* hole = nullptr;
        for (int number = 0; number < image[HOLES]; ++number) {
            const Word* own = image + HOLE_COLUMNS * number;
            if (Rectangle(own + HOLE, own + HOLE_SIZE).has(x, y)) hole = own;
        }
        if (window.has(x, y) && !hole) {
            const int u = x - window.left, v = y - window.top;
            const int columns = across.counts[u], rows = down.counts[v];
            const Byte* corner = input + across.firsts[u] * step_x + down.firsts[v] * step_y;
            float sums[3] = {0, 0, 0};
            for (int column = 0; column < columns; ++column, corner += step_x) {
                float blended[3] = {0, 0, 0};
                for (int row = 0; row < rows; ++row) {
                    const float weight = down.weight(v, row);
                    for (int c = 0; c < 3; ++c) blended[c] += corner[row * step_y + c] * weight;
                }
                const float weight = across.weight(u, column);
                for (int c = 0; c < 3; ++c) sums[c] += blended[c] * weight;
            }
            for (int c = 0; c < 3; ++c) levels[c] = clamped((int)(sums[c] + 0.5f), 255);
        }
        const bool is_noise = hole && hole[NOISE_SEED];
        const unsigned long long picks =
            is_noise ? noise_at(hole[NOISE_SEED], pixel * hole[NOISE_VARIES]) : 0;
        for (int c = 0; c < 3; ++c) {
            const int pick = NOISE_VALUES * c + (picks >> NOISE_BITS * c) % NOISE_VALUES;
            const unsigned value = is_noise ? noise[pick] : values[257 * c + levels[c]];
            const Word at = planar ? (Word)c * area + pixel : 3 * (Word)pixel + c;
            if (item_size == 1) out[at] = (Byte)value;
            else if (item_size == 2) ((unsigned short*)out)[at] = (unsigned short)value;
            else ((unsigned*)out)[at] = value;
        }
    }
}
