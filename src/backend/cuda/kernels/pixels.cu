// A map that gathers each of the LENGTH points of a short row from another place, as packing an image's channels does.
// A thread computes a whole row, so that which point is where is constant. Its warp then stores all 32 rows in order.

constexpr int PITCH = LENGTH + 16 / sizeof(Value);

INLINE void run(const Step &s) {
    let_next_start();
    const int lane = threadIdx.x % WARP;
    const index_t first = (index_t)blockIdx.x * THREADS + threadIdx.x - lane;
    if (first >= s.rows) {
        wait_for_previous();
        return;
    }
    const index_t row = minimum<index_t>(first + lane, s.rows - 1);
    Step::read_inputs in;
    s.read_fetch_early(row, 0, in);
    wait_for_previous();
    s.read_fetch_late(row, 0, in);
    Value values[LENGTH];
    s.read_finish(row, 0, in, values);

    Value *staged = (Value *)shared_memory() + (threadIdx.x - lane) * PITCH;
#pragma unroll
    for (int i = 0; i < LENGTH; i += 4)
        store_vector(staged + lane * PITCH + i, pack<Value, 4>(values + i));
    __syncwarp();
#pragma unroll
    for (int trip = 0; trip < LENGTH / WIDTH; trip++) {
        const u32 point = (trip * WARP + lane) * WIDTH, down = point / LENGTH, across = point % LENGTH;
        const Vector<Value, WIDTH> vector = load_vector<WIDTH>(staged + down * PITCH + across);
        Value part[WIDTH];
#pragma unroll
        for (int i = 0; i < WIDTH; i++)
            part[i] = vector[i];
        if (first + (index_t)down < s.rows)
            s.write(first + down, across, part);
    }
}
