// Convolution of groups with one input channel or a few, which it takes one after another. A thread makes WIDTH
// channels of a patch of PATCH_X by PATCH_Y outputs. It takes the rows of the image in turn, so each input is loaded
// and widened once for all the windows that hold it.
//
// A block has LANES vectors of channels, whose weights it keeps in shared memory as floats, channels innermost. A
// thread has SLAB rows of the kernel in registers at a time.
#include "prelude.cuh"

constexpr int CHANNELS = LANES * WIDTH, PITCH = CHANNELS + WIDTH, DEPTH = Step::depth;
constexpr int SPAN_X = (PATCH_X - 1) * Step::stride0 + (Step::kernel0 - 1) * Step::dilation0 + 1;
constexpr int SPAN_Y = (PATCH_Y - 1) * Step::stride1 + (SLAB - 1) * Step::dilation1 + 1;

// With several outputs in a group, a thread's channels are of one group and share their inputs.
constexpr int INPUT_WIDTH = MULTIPLIER > 1 ? 1 : WIDTH;

typedef Vector<Element, INPUT_WIDTH> Input;
typedef float Patch[PATCH_Y][PATCH_X][WIDTH];
typedef Vector<float, WIDTH> Slab[SLAB][Step::kernel0];

INLINE void stage_weights(const Step &s, float *weights, int first_channel) {
    constexpr int TRIPS = ceil_div(CHANNELS * DEPTH, THREADS), TOGETHER = TRIPS < 16 ? TRIPS : 16;
#pragma unroll TOGETHER
    for (int trip = 0; trip < TRIPS; trip++) {
        const u32 i = minimum<u32>(trip * THREADS + threadIdx.x, CHANNELS * DEPTH - 1);
        weights[i % DEPTH * PITCH + i / DEPTH] =
            widen(s.b[minimum<int>(first_channel * DEPTH + i, s.columns * DEPTH - 1)]);
    }
}

// Adds row `y` of the inputs that the patch spans to each output row whose window has it.
INLINE void add_row(Patch &sums, const Slab &weights, const Input (&inputs)[SPAN_X], int y) {
#pragma unroll
    for (int down = 0; down < PATCH_Y; down++) {
        const int below = y - down * Step::stride1, row = below / Step::dilation1;
        if (below < 0 || below % Step::dilation1 || row >= SLAB)
            continue;
#pragma unroll
        for (int tap = 0; tap < Step::kernel0; tap++) {
#pragma unroll
            for (int i = 0; i < PATCH_X * WIDTH; i++) {
                const int x = i / WIDTH, c = i % WIDTH;
                const float input = inputs[x * Step::stride0 + tap * Step::dilation0][c % INPUT_WIDTH];
                sums[down][x][c] = fmaf(input, weights[row][tap][c], sums[down][x][c]);
            }
        }
    }
}

// `plane` has the thread's channels of the first pixel. One that is padding does not exist.
INLINE void add_slab(const Step &s, Patch &sums, const float *staged, const Element *plane, bool exists, int left,
                     int top) {
    Slab weights;
#pragma unroll
    for (int i = 0; i < SLAB * Step::kernel0; i++)
        weights[i / Step::kernel0][i % Step::kernel0] = load_vector<WIDTH>(staged + i * Step::channels * PITCH);
    const Element *corner = plane + (i64)(top * s.size0 + left) * s.pixel_stride;
#pragma unroll
    for (int y = 0; y < SPAN_Y; y++) {
        const Element *line = corner + y * s.size0 * s.pixel_stride;
        const bool inside = exists && (u32)(top + y) < (u32)s.size1;
        Input inputs[SPAN_X] = {};
#pragma unroll
        for (int x = 0; x < SPAN_X; x++) {
            if (inside && (u32)(left + x) < (u32)s.size0)
                inputs[x] = load_vector<INPUT_WIDTH>(line + x * s.pixel_stride);
        }
        add_row(sums, weights, inputs, y);
    }
}

// Outside the image a fetch reads the nearest pixel inside: with no branch around them, equal loads merge.
INLINE void store_patch(const Step &s, const Patch &sums, int plane, int x, int y, int channel) {
    const auto row_of = [&](int down, int across) {
        return (plane * s.output1 + (WHOLE_Y ? y + down : minimum<int>(y + down, s.output1 - 1))) * s.output0 +
               (WHOLE_X ? x + across : minimum<int>(x + across, s.output0 - 1));
    };
    Step::store_inputs inputs[PATCH_Y][PATCH_X];
#pragma unroll
    for (int i = 0; i < PATCH_Y * PATCH_X; i++)
        inputs[i / PATCH_X][i % PATCH_X] = s.store_fetch(0, row_of(i / PATCH_X, i % PATCH_X), channel);
#pragma unroll
    for (int i = 0; i < PATCH_Y * PATCH_X; i++) {
        const int down = i / PATCH_X, across = i % PATCH_X;
        if ((WHOLE_Y || y + down < s.output1) && (WHOLE_X || x + across < s.output0))
            s.store_finish(0, row_of(down, across), channel, inputs[down][across], sums[down][across]);
    }
}

INLINE void run(const Step &s) {
    constexpr u32 ACROSS = ceil_div<int>(Step::columns, CHANNELS), PATCHES = THREADS / LANES;
    float *weights = (float *)shared_memory();
    const int first_channel = blockIdx.x % ACROSS * CHANNELS, within = threadIdx.x % LANES * WIDTH;
    if (!B_CONSTANT)
        wait_for_previous();
    stage_weights(s, weights, first_channel);
    __syncthreads();
    if (B_CONSTANT)
        wait_for_previous();
    let_next_start();

    const u32 number = blockIdx.x / ACROSS * PATCHES + threadIdx.x / LANES;
    const int channel = first_channel + within;
    if (threadIdx.x >= PATCHES * LANES || number >= (u32)s.patches || channel >= s.columns)
        return;
    const u32 across = ceil_div<int>(s.output0, PATCH_X), down = ceil_div<int>(s.output1, PATCH_Y);
    const u32 plane = number / across / down;
    const int x = number % across * PATCH_X, y = number / across % down * PATCH_Y;
    const int z = plane % s.output2, image = plane / s.output2;

    Patch sums = {};
    constexpr u32 SLABS = Step::kernel1 * Step::kernel2 / SLAB;
#pragma unroll 1
    for (u32 turn = 0; turn < SLABS * Step::channels; turn++) {
        const int row = turn / Step::channels * SLAB, input = turn % Step::channels;
        const int from_z = z * s.stride2 - s.pad2 + row / s.kernel1 * s.dilation2;
        const bool exists = (u32)from_z < (u32)s.size2;
        const int start = exists ? (image * s.size2 + from_z) * s.size1 * s.size0 * s.pixel_stride : 0;
        add_slab(s, sums, weights + (row * Step::kernel0 * Step::channels + input) * PITCH + within,
                 s.a + start + (u32)channel / MULTIPLIER * Step::channels + input, exists, x * s.stride0 - s.pad0,
                 y * s.stride1 - s.pad1 + row % s.kernel1 * s.dilation1);
    }
    store_patch(s, sums, plane, x, y, channel);
}
