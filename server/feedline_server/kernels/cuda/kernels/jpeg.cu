// Decodes the regions of baseline JPEGs, with the arithmetic of codecs/jpeg/.
//
// Only the table is trusted. Whatever the codes, runs and bits hold, every access stays within the
// image's own memory. Anything that the CPU's decoder would decline sets the image's FAULT.

// As gather.py writes them.
struct Huffman {
    // For each length of code, from 1: the first 16 bits that begin with no such or shorter code,
    unsigned ends[16];
    // and what to add to such a code to find its symbol.
    int offsets[16];
    Byte symbols[256];
};

struct Component {
    Huffman dc, ac;
    // For each coefficient in the file's order: its step << 8 | its place in the block.
    unsigned steps[64];
};

struct BlockRun {
    // A mark, whose position counts from the first gathered bit.
    unsigned long long mark;
    unsigned first_mcu, end_position;
};

static_assert(sizeof(Component) == COMPONENT_BYTES && sizeof(BlockRun) == RUN_BYTES, "see gather.py");

__device__ inline unsigned big_endian(unsigned word) {
    return word << 24 | (word & 0xFF00) << 8 | (word >> 8 & 0xFF00) | word >> 24;
}

struct Reader {
    const unsigned* words;
    unsigned last_word, position;

    // Reads a code and the value after it. Gives the symbol, or -1 if there is no such code.
    __device__ int read(const Huffman& codes, int& value) {
        const unsigned long long first = big_endian(words[smaller(position >> 5, last_word)]);
        const unsigned second = big_endian(words[smaller((position >> 5) + 1, last_word)]);
        const unsigned bits = (unsigned)((first << 32 | second) << (position & 31) >> 32);
        // A binary search takes the same steps in every thread, and needs no table to be built.
        int shorter = 0;
        for (int half = 8; half; half >>= 1) {
            if (bits >> 16 >= codes.ends[shorter + half - 1]) shorter += half;
        }
        if (bits >> 16 >= codes.ends[shorter]) return -1;
        const int symbol = codes.symbols[((bits >> (31 - shorter)) + codes.offsets[shorter]) & 255];
        const int size = symbol & 15;
        value = (int)(bits << (shorter + 1) >> 1 >> (31 - size));
        if (2 * value < 1 << size) value -= (1 << size) - 1;
        position += shorter + 1 + size;
        return symbol;
    }
};

// Not zero unless the value is from -2**bits up to 2**bits.
__device__ inline int excess(int value, int bits) { return (value + (1 << bits)) >> (bits + 1); }

__device__ inline bool read_block(Reader& reader, const Component& tables, int& predictor, int* block) {
    int value;
    if (reader.read(tables.dc, value) < 0) return false;
    predictor += value;
    if (predictor < -PREDICTOR_RANGE || predictor >= PREDICTOR_RANGE) return false;
    for (int place = 1; place < 64; ++place) block[place] = 0;
    block[0] = predictor * (int)(tables.steps[0] >> 8 & 0xFFFF);
    int wrong = excess(block[0], 12);
    for (int last = 0; last < 63;) {
        const int symbol = reader.read(tables.ac, value), size = symbol & 15;
        if (symbol < 0 || size > LARGEST_AC) return false;
        if (!size && symbol != 0xF0) break;
        last += (symbol >> 4) + 1;
        if (last > 63) return false;
        const unsigned step = tables.steps[last];
        wrong |= excess(block[step & 63] = value * (int)(step >> 8 & 0xFFFF), 12);
    }
    return !wrong;
}

// Loeffler's inverse DCT of eight values, in place. The constants have 13 binary places.
template <int STEP, int SHIFT> __device__ inline void inverse(int* x) {
    const int x1 = x[STEP], x3 = x[3 * STEP], x5 = x[5 * STEP], x7 = x[7 * STEP];
    const int turned = (x[2 * STEP] + x[6 * STEP]) * 4433;
    const int wide = turned + x[2 * STEP] * 6270, narrow = turned - x[6 * STEP] * 15137;
    const int total = (x[0] + x[4 * STEP]) * 8192 + (1 << (SHIFT - 1));
    const int difference = (x[0] - x[4 * STEP]) * 8192 + (1 << (SHIFT - 1));
    const int even[4] = {total + wide, difference + narrow, difference - narrow, total - wide};
    const int common = (x7 + x3 + x5 + x1) * 9633;
    const int outer = (x7 + x1) * -7373, inner = (x5 + x3) * -20995;
    const int third = common - (x7 + x3) * 16069, first = common - (x5 + x1) * 3196;
    const int odd[4] = {
        x1 * 12299 + outer + first, x3 * 25172 + inner + third,
        x5 * 16819 + inner + first, x7 * 2446 + outer + third,
    };
#pragma unroll
    for (int n = 0; n < 4; ++n) {
        x[n * STEP] = (even[n] + odd[n]) >> SHIFT;
        x[(7 - n) * STEP] = (even[n] - odd[n]) >> SHIFT;
    }
}

// False for values that no picture has.
__device__ inline bool write_block(const int* coefficients, Byte* out, int pitch) {
    // A copy that only constants index can stay in registers.
    int block[64], wrong = 0;
#pragma unroll
    for (int place = 0; place < 64; ++place) block[place] = coefficients[place];
#pragma unroll
    for (int column = 0; column < 8; ++column) inverse<8, 11>(block + column);
#pragma unroll
    for (int place = 0; place < 64; ++place) wrong |= excess(block[place], 14);
    if (wrong) return false;
#pragma unroll
    for (int row = 0; row < 8; ++row) {
        inverse<1, 18>(block + 8 * row);
        unsigned long long levels = 0;
#pragma unroll
        for (int x = 0; x < 8; ++x) {
            wrong |= excess(block[8 * row + x], 9);
            levels |= (unsigned long long)clamped(block[8 * row + x] + 128, 255) << 8 * x;
        }
        *(unsigned long long*)(out + (Word)row * pitch) = levels;
    }
    return !wrong;
}

// A component's samples in the box of MCUs. The three planes follow each other.
struct Plane {
    Byte* samples;
    // The samples of one MCU along x and y, and of one row of the plane.
    int width, height, pitch;

    __device__ Plane(Byte* memory, const Word* image, int component) {
        const int across = image[BOX + 2] - image[BOX], down = image[BOX + 3] - image[BOX + 1];
        const int before = component ? image[LUMA_BLOCKS] + (component - 1) * image[CHROMA_BLOCKS] : 0;
        samples = memory + image[PLANES] + (Word)64 * before * across * down;
        width = (int)image[MCU_WIDTH] / (component ? (int)image[RATIO_X] : 1);
        height = (int)image[MCU_HEIGHT] / (component ? (int)image[RATIO_Y] : 1);
        pitch = width * across;
    }
};

__device__ inline bool decode_run(Byte* memory, const Word* image, BlockRun run) {
    const Component* tables = (const Component*)(memory + image[SENT]);
    Reader reader = {
        (const unsigned*)(memory + image[SENT] + CODES_BYTES + RUN_BYTES * image[RUNS]),
        (unsigned)image[WORDS] - 1,
        (unsigned)(run.mark >> 36),
    };
    int predictors[3], block[64];
    for (int component = 0; component < 3; ++component) {
        predictors[component] = (int)(run.mark >> (24 - 12 * component) & 0xFFF) - PREDICTOR_RANGE;
    }
    const unsigned across = image[ACROSS], interval = image[INTERVAL];
    const unsigned box_end = (image[BOX + 3] - 1) * across + image[BOX + 2];
    const unsigned end = smaller<Word>(run.first_mcu + image[STRIDE], box_end);
    for (unsigned mcu = run.first_mcu; mcu < end; ++mcu) {
        if (interval && mcu % interval == 0) {  // The marker itself was left out.
            reader.position = (reader.position + 7) & ~7u;
            predictors[0] = predictors[1] = predictors[2] = 0;
        }
        const Word column = mcu % across - image[BOX], row = mcu / across - image[BOX + 1];
        const bool is_needed = row >= 0 && column >= 0 && column < image[BOX + 2] - image[BOX];
        for (int component = 0; component < image[COMPONENTS]; ++component) {
            const Plane plane(memory, image, component);
            for (int y = 0; y < plane.height; y += 8) {
                for (int x = 0; x < plane.width; x += 8) {
                    if (!read_block(reader, tables[component], predictors[component], block)) {
                        return false;
                    }
                    const Word at = (row * plane.height + y) * plane.pitch + column * plane.width + x;
                    if (is_needed && !write_block(block, plane.samples + at, plane.pitch)) {
                        return false;
                    }
                }
            }
        }
        if (reader.position > run.end_position) return false;
    }
    return true;
}

// A thread takes the MCUs between two marks from their bits to their samples.
KERNEL(decode_runs) {
    Word* image = OWN_ROW;
    const BlockRun* runs = (const BlockRun*)(memory + image[SENT] + CODES_BYTES);
    FOR_EACH(number, image[RUNS]) {
        if (!decode_run(memory, image, runs[number])) image[FAULT] = 1;
    }
}

// As libjpeg does, it blends chroma that is halved, and repeats any that is sparser.
struct Upsampling {
    int ratio_x, ratio_y, pitch;
    // The last column and row that are truly the image's. Past them, the edge repeats.
    int last[2];

    __device__ Upsampling(const Word* image, const Plane& plane)
        : ratio_x(image[RATIO_X]), ratio_y(image[RATIO_Y]), pitch(plane.pitch) {
        for (int axis = 0; axis < 2; ++axis) {
            const int ratio = axis ? ratio_y : ratio_x, unit = axis ? plane.height : plane.width;
            const int whole = ((int)image[WIDTH + axis] + ratio - 1) / ratio;
            last[axis] = smaller<int>(unit * image[BOX + 2 + axis], whole) - unit * image[BOX + axis] - 1;
        }
    }

    __device__ int at(const Byte* samples, int x, int y) const {
        const int column = x / ratio_x, row = y / ratio_y;
        const Byte* near = samples + (Word)row * pitch;
        if (ratio_x > 2 || ratio_y > 2 || ratio_x * ratio_y == 1) return near[column];
        const int other_row = ratio_y == 2 ? clamped(row + 2 * (y & 1) - 1, last[1]) : row;
        const Byte* far = samples + (Word)other_row * pitch;
        const int own = 3 * near[column] + far[column];
        if (ratio_x == 1) return (own + 1 + (y & 1)) >> 2;
        const int side = clamped(column + 2 * (x & 1) - 1, last[0]);
        const int rounding = ratio_y == 2 ? 8 - (x & 1) : 4 + 4 * (x & 1);
        return (3 * own + 3 * near[side] + far[side] + rounding) >> 4;
    }
};

// From the planes to the region's RGB, with no gap between its rows.
KERNEL(convert_colours) {
    const Word* image = OWN_ROW;
    const Plane luma(memory, image, 0), blue(memory, image, 1), red(memory, image, 2);
    const Upsampling chroma(image, blue);
    const int left = image[REGION] - image[BOX] * luma.width, width = image[REGION + 2];
    const int top = image[REGION + 1] - image[BOX + 1] * luma.height;
    const int area = width * image[REGION + 3];
    const bool is_grey = image[COMPONENTS] == 1, is_rgb = image[IS_RGB];
    Byte* out = memory + image[RGB];
    if (image[FAULT]) {  // Its planes are partly unwritten, and the later kernels read this.
        FOR_EACH(byte, 3 * area) out[byte] = 0;
        return;
    }
    FOR_EACH(pixel, area) {
        const int x = left + pixel % width, y = top + pixel / width;
        const int first = luma.samples[(Word)y * luma.pitch + x];
        const int second = is_grey ? 128 : chroma.at(blue.samples, x, y);
        const int third = is_grey ? 128 : chroma.at(red.samples, x, y);
        const int cb = second - 128, cr = third - 128, half = 1 << 15;
        Byte* rgb = out + 3 * (Word)pixel;
        rgb[0] = is_rgb ? first : clamped(first + ((cr * 91881 + half) >> 16), 255);
        rgb[1] = is_rgb ? second : clamped(first + ((cb * -22554 - cr * 46802 + half) >> 16), 255);
        rgb[2] = is_rgb ? third : clamped(first + ((cb * 116130 + half) >> 16), 255);
    }
}
