// The steps between two passes, with the arithmetic of levels.py, colour_ops.py and affine.py in
// kernels/cpu.

__device__ inline float grey_of(const Byte* pixel) {
    return (float)(int)(pixel[0] * 0.2989f + pixel[1] * 0.587f + pixel[2] * 0.114f);
}

__device__ inline int reflected(int index, int size) {
    const int period = larger(2 * size - 2, 1);
    index = larger(index, -index) % period;
    return index < size ? index : period - index;
}

__device__ inline Byte level_of(float value) { return (Byte)fmaxf(0, fminf(255, value)); }

// A level after the earlier steps of its run of lookups.
__device__ inline int looked_up(const Byte* memory, const Word* image, int channel, int level) {
    return image[BEGINS_TABLE] ? level : memory[image[LEVELS] + 256 * channel + level];
}

// For the changes that look at the whole image.
KERNEL(count_levels) {
    Word* image = OWN_ROW;
    if (image[CHANGE] < CONTRAST || image[CHANGE] > EQUALIZE) return;
    unsigned* counts = (unsigned*)(memory + image[COUNTS]);
    unsigned long long sum = 0;
    FOR_EACH(pixel, image[SIZE] * image[SIZE + 1]) {
        const Byte* stored = memory + image[PIXELS] + 3 * (Word)pixel;
        Byte levels[3];
        for (int c = 0; c < 3; ++c) {
            levels[c] = looked_up(memory, image, c, stored[c]);
            if (image[CHANGE] != CONTRAST) atomicAdd(counts + 256 * c + levels[c], 1u);
        }
        sum += (int)grey_of(levels);
    }
    atomicAdd((unsigned long long*)(image + SUM_OF_GREYS), sum);
}

// Autocontrast, or else equalization, by one channel's counts.
__device__ inline Byte spread_out(bool stretches, const unsigned* counts, int area, int level) {
    int low = 0, high = 255, below = 0;
    while (low < 255 && !counts[low]) ++low;
    while (high > 0 && !counts[high]) --high;
    if (stretches) {
        return high > low ? level_of((level - low) / ((high - low) * (float)(1.0 / 255))) : level;
    }
    const int step = (area - (int)counts[high]) / 255;
    for (int each = 0; each < level; ++each) below += counts[each];
    return step ? smaller((below + step / 2) / step, 255) : level;
}

// A thread changes an entry of the table. The pixels wait for the end of the run.
KERNEL(fill_levels) {
    const Word* image = OWN_ROW;
    const int change = image[CHANGE], area = image[SIZE] * image[SIZE + 1];
    if (change > EQUALIZE) return;
    const float amount = (float)((const double*)image)[AMOUNT];
    FOR_EACH(entry, 3 * 256) {
        const int level = looked_up(memory, image, entry >> 8, entry & 255);
        Byte& made = memory[image[LEVELS] + entry];
        if (change == SOLARIZE) {
            made = level >= amount ? 255 - level : level;
        } else if (change == POSTERIZE) {
            made = level & 0xFF00 >> (int)amount;
        } else if (change > CONTRAST) {
            const unsigned* counts = (const unsigned*)(memory + image[COUNTS]) + (entry & ~255);
            made = spread_out(change == AUTOCONTRAST, counts, area, level);
        } else {
            const float mean = change == CONTRAST ? (float)((double)image[SUM_OF_GREYS] / area) : 0;
            made = level_of(level * amount + mean * (1 - amount));
        }
    }
}

// A blur's first half, into floats.
KERNEL(blur_down) {
    const Word* image = OWN_ROW;
    if (image[CHANGE] != BLUR) return;
    const int width = image[SIZE], height = image[SIZE + 1], taps = image[BLUR_SIZE + 1];
    const float* weights = (const float*)(memory + image[WEIGHTS + 1]);
    FOR_EACH(pixel, width * height) {
        float sums[3] = {0, 0, 0};
        for (int tap = 0; tap < taps; ++tap) {
            const Word near = (Word)width * reflected(pixel / width + tap - taps / 2, height);
            const Byte* in = memory + image[PIXELS] + 3 * (near + pixel % width);
            for (int c = 0; c < 3; ++c) sums[c] += weights[tap] * in[c];
        }
        for (int c = 0; c < 3; ++c) ((float*)(memory + image[BLURRED]))[3 * (Word)pixel + c] = sums[c];
    }
}

__device__ inline void blur_across(const Byte* memory, const Word* image, int pixel, float* out) {
    const int width = image[SIZE], taps = image[BLUR_SIZE], x = pixel % width;
    const float* weights = (const float*)(memory + image[WEIGHTS]);
    const float* row = (const float*)(memory + image[BLURRED]) + 3 * (Word)(pixel - x);
    out[0] = out[1] = out[2] = 0.5f;
    for (int tap = 0; tap < taps; ++tap) {
        const float* in = row + 3 * (Word)reflected(x + tap - taps / 2, width);
        for (int c = 0; c < 3; ++c) out[c] += weights[tap] * in[c];
    }
}

__device__ inline void turn_hue(float turn, float* rgb) {
    const float red = rgb[0], green = rgb[1], blue = rgb[2];
    const float high = fmaxf(red, fmaxf(green, blue)), spread = high - fminf(red, fminf(green, blue));
    if (spread == 0) return;
    // In sixths of the circle.
    const float hue = high == red     ? (green - blue) / spread
                      : high == green ? 2 + (blue - red) / spread
                                      : 4 + (red - green) / spread;
    for (int c = 0; c < 3; ++c) {
        float place = hue + 6 * turn + (5 - 2 * c);
        place -= 6 * floorf(place / 6);
        const float share = fmaxf(0, fminf(1, fminf(place, 4 - place)));
        rgb[c] = (high - spread * share) * (float)(255.999 / 255);
    }
}

// The pixels along the edge stay as they are.
__device__ inline void sharpen(const Byte* own, const Word* image, int pixel, float amount, float* out) {
    const int width = image[SIZE], x = pixel % width, y = pixel / width;
    if (x == 0 || y == 0 || x == width - 1 || y == image[SIZE + 1] - 1) return;
    for (int c = 0; c < 3; ++c) {
        int sum = 4 * own[c];
        for (Word row = -1; row <= 1; ++row) {
            for (int column = -1; column <= 1; ++column) sum += own[3 * (row * width + column) + c];
        }
        out[c] += ((sum + 6) / 13 - own[c]) * (1 - amount);
    }
}

__device__ inline void map_pixel(const Byte* pixels, const Word* image, int pixel, float* out) {
    const Word width = image[SIZE], height = image[SIZE + 1], one = (Word)1 << PLACES;
    const Word column = pixel % image[MADE_SIZE], row = pixel / image[MADE_SIZE];
    const Word* lookup = image + LOOKUP;
    const Word half = image[FILTER] == BILINEAR ? one / 2 : 0;
    const Word x = lookup[0] * column + lookup[1] * row + lookup[2] - half;
    const Word y = lookup[3] * column + lookup[4] * row + lookup[5] - half;
    const Word left = x >> PLACES, top = y >> PLACES, least = half ? -1 : 0;
    const bool is_inside = least <= left && left < width && least <= top && top < height;
    if (!is_inside || !half) {
        for (int c = 0; c < 3; ++c) {
            out[c] = is_inside ? pixels[3 * (top * width + left) + c] : image[FILL + c];
        }
        return;
    }
    const float across = (x & (one - 1)) * (1.0f / one), down = (y & (one - 1)) * (1.0f / one);
    const float to_left = left >= 0 ? 1 - across : 0, to_right = left + 1 < width ? across : 0;
    const float to_top = top >= 0 ? 1 - down : 0, to_bottom = top + 1 < height ? down : 0;
    const Word first = 3 * larger<Word>(left, 0), second = 3 * smaller(left + 1, width - 1);
    const Byte* upper = pixels + 3 * width * larger<Word>(top, 0);
    const Byte* lower = pixels + 3 * width * smaller(top + 1, height - 1);
    const bool is_on_edge = left < 0 || top < 0 || left + 1 == width || top + 1 == height;
    const float inside = (to_left + to_right) * (to_top + to_bottom);
    for (int c = 0; c < 3; ++c) {
        float made = (upper[first + c] * to_left + upper[second + c] * to_right) * to_top +
                     (lower[first + c] * to_left + lower[second + c] * to_right) * to_bottom;
        if (is_on_edge && image[FADES]) made = made * inside + image[FILL + c] * (1 - inside);
        out[c] = made + 0.5f;
    }
}

KERNEL(change_pixels) {
    const Word* image = OWN_ROW;
    const int change = image[CHANGE];
    if (change <= EQUALIZE && !image[ENDS_TABLE]) return;
    const float amount = change == GREY ? 0 : (float)((const double*)image)[AMOUNT];
    FOR_EACH(pixel, image[MADE_SIZE] * image[MADE_SIZE + 1]) {
        float out[3];
        if (change == AFFINE) {
            map_pixel(memory + image[PIXELS], image, pixel, out);
        } else {
            const Byte* own = memory + image[PIXELS] + 3 * (Word)pixel;
            for (int c = 0; c < 3; ++c) out[c] = own[c];
            if (change <= EQUALIZE) {
                for (int c = 0; c < 3; ++c) out[c] = memory[image[LEVELS] + 256 * c + own[c]];
            } else if (change == BLUR) {
                blur_across(memory, image, pixel, out);
            } else if (change == SHARPNESS) {
                sharpen(own, image, pixel, amount, out);
            } else if (change == HUE) {
                turn_hue(amount, out);
            } else {
                const float grey = grey_of(own);
                for (int c = 0; c < 3; ++c) out[c] = out[c] * amount + grey * (1 - amount);
            }
        }
        for (int c = 0; c < 3; ++c) memory[image[MADE] + 3 * (Word)pixel + c] = level_of(out[c]);
    }
}
