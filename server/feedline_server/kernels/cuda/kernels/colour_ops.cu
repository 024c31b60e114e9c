// The ops that change colours in place, with the arithmetic of kernels/cpu/colour_ops.py.

__device__ inline float grey_of(const Byte* pixel) {
    return (float)(int)(pixel[0] * 0.2989f + pixel[1] * 0.587f + pixel[2] * 0.114f);
}

__device__ inline int reflected(int index, int size) {
    const int period = larger(2 * size - 2, 1);
    index = larger(index, -index) % period;
    return index < size ? index : period - index;
}

// Before a change of contrast.
KERNEL(sum_greys) {
    Word* image = OWN_ROW;
    if (image[KIND] != CONTRAST) return;
    unsigned long long sum = 0;
    FOR_EACH(pixel, image[SIZE] * image[SIZE + 1]) {
        sum += (int)grey_of(memory + image[PIXELS] + 3 * (Word)pixel);
    }
    atomicAdd((unsigned long long*)(image + SUM_OF_GREYS), sum);
}

// A blur's first half, into floats.
KERNEL(blur_down) {
    const Word* image = OWN_ROW;
    if (image[KIND] != BLUR) return;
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

KERNEL(recolour_pixels) {
    const Word* image = OWN_ROW;
    const int kind = image[KIND], area = image[SIZE] * image[SIZE + 1];
    const float amount = kind == GREY ? 0 : (float)((const double*)image)[AMOUNT];
    // Zero, except for a change of contrast.
    const float mean_grey = (float)((double)image[SUM_OF_GREYS] / area);
    FOR_EACH(pixel, area) {
        Byte* own = memory + image[PIXELS] + 3 * (Word)pixel;
        float out[3] = {(float)own[0], (float)own[1], (float)own[2]};
        if (kind == BLUR) {
            blur_across(memory, image, pixel, out);
        } else if (kind == HUE) {
            turn_hue(amount, out);
        } else if (kind == SOLARIZE) {
            for (int c = 0; c < 3; ++c) out[c] = out[c] >= amount ? 255 - out[c] : out[c];
        } else {
            const float other = kind == GREY || kind == SATURATION ? grey_of(own) : mean_grey;
            for (int c = 0; c < 3; ++c) out[c] = out[c] * amount + other * (1 - amount);
        }
        for (int c = 0; c < 3; ++c) own[c] = (Byte)fmaxf(0, fminf(255, out[c]));
    }
}
