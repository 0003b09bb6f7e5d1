// Depthwise convolution. A thread makes WIDTH channels of a run of PIXELS adjacent outputs, so it loads the inputs
// that their windows share only once. A block has LANES such vectors of channels, whose weights it keeps in shared
// memory as floats, channels innermost.
#include "prelude.cuh"

constexpr int CHANNELS = LANES * WIDTH, TAPS = Step::depth;
constexpr int SPAN = (PIXELS - 1) * Step::stride0 + (Step::kernel0 - 1) * Step::dilation0 + 1;

INLINE void stage_weights(const Step &s, float *weights, int first_channel) {
    for (int i = threadIdx.x; i < CHANNELS * TAPS; i += THREADS) {
        const int channel = first_channel + i / TAPS;
        weights[i % TAPS * CHANNELS + i / TAPS] = channel < s.columns ? widen(s.b[channel * TAPS + i % TAPS]) : 0.0f;
    }
}

// Adds one row of the kernel. `line` is the row of the image, and `left` where the first window starts in it.
INLINE void add_row(const Step &s, float (&sums)[PIXELS][WIDTH], const Element *line, int left, const float *weights) {
    Vector<Element, WIDTH> inputs[SPAN] = {};
#pragma unroll
    for (int i = 0; i < SPAN; i++) {
        if ((u32)(left + i) < (u32)s.size0)
            inputs[i] = load_vector<WIDTH>(line + (left + i) * s.columns);
    }
#pragma unroll
    for (int tap = 0; tap < Step::kernel0; tap++) {
        const Vector<float, WIDTH> weight = load_vector<WIDTH>(weights + tap * CHANNELS);
#pragma unroll
        for (int pixel = 0; pixel < PIXELS; pixel++) {
#pragma unroll
            for (int c = 0; c < WIDTH; c++)
                sums[pixel][c] = fmaf(inputs[pixel * s.stride0 + tap * s.dilation0][c], weight[c], sums[pixel][c]);
        }
    }
}

INLINE void run(const Step &s) {
    constexpr u32 ACROSS = ceil_div<int>(Step::columns, CHANNELS), RUNS = THREADS / LANES;
    float *weights = (float *)shared_memory();
    const int first_channel = blockIdx.x % ACROSS * CHANNELS, within = threadIdx.x % LANES * WIDTH;
    if (!B_CONSTANT)
        wait_for_previous();
    stage_weights(s, weights, first_channel);
    if (B_CONSTANT)
        wait_for_previous();
    let_next_start();
    __syncthreads();

    const u32 number = blockIdx.x / ACROSS * RUNS + threadIdx.x / LANES;
    const int channel = first_channel + within;
    if (threadIdx.x >= RUNS * LANES || number >= (u32)s.runs || channel >= s.columns)
        return;
    const u32 runs_in_line = ceil_div<int>(s.output0, PIXELS), line = number / runs_in_line;
    const int x = number % runs_in_line * PIXELS, y = line % s.output1, z = line / s.output1 % s.output2;
    const int image = line / s.output1 / s.output2;

    float sums[PIXELS][WIDTH] = {};
    constexpr int ROWS = TAPS / Step::kernel0, UNROLLED = ROWS * SPAN <= 32 ? ROWS : 1;
#pragma unroll UNROLLED
    for (int row = 0; row < ROWS; row++) {
        const int from_y = y * s.stride1 - s.pad1 + row % s.kernel1 * s.dilation1;
        const int from_z = z * s.stride2 - s.pad2 + row / s.kernel1 * s.dilation2;
        const bool inside = (u32)from_y < (u32)s.size1 && (u32)from_z < (u32)s.size2;
        const int start = inside ? ((image * s.size2 + from_z) * s.size1 + from_y) * s.size0 * s.columns : 0;
        // A row of padding is read as one that lies wholly to the left, so that no branch parts the rows' loads.
        add_row(s, sums, s.a + start + channel, inside ? x * s.stride0 - s.pad0 : -SPAN,
                weights + row * Step::kernel0 * CHANNELS + within);
    }
#pragma unroll
    for (int pixel = 0; pixel < PIXELS; pixel++) {
        if (x + pixel < s.output0)
            s.store(0, line * s.output0 + x + pixel, channel, sums[pixel]);
    }
}
