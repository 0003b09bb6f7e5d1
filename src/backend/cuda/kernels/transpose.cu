// A map that loads along one axis and stores along another. A block computes `read` over a square tile with its
// threads along the first axis, and passes the values through shared memory to `write`, with them along the second.

INLINE void run(const Step &s) {
    let_next_start();
    const index_t tile = blockIdx.x, strip = s.strip_of(tile), plane = s.plane_of(strip);
    const index_t write_start = (tile - strip * ceil_div<index_t>(s.write_size, TILE)) * TILE;
    const index_t read_start = (strip - plane * ceil_div<index_t>(s.read_size, TILE)) * TILE;
    Value(*values)[TILE + 1] = (Value(*)[TILE + 1]) shared_memory();
    wait_for_previous();
    if (tile >= s.tiles)
        return;

    constexpr int READERS = TILE / READ_WIDTH, UNROLL = READ_UNROLL;
    const int read_at = threadIdx.x % READERS * READ_WIDTH;
#pragma unroll UNROLL
    for (int trip = 0; trip < TILE * READERS / THREADS; trip++) {
        // Past the edge a thread reads the last vector again, which keeps branches from between the loads.
        const int line = trip * (THREADS / READERS) + threadIdx.x / READERS;
        Value read[READ_WIDTH];
        if (UNROLL == 1 && (write_start + line >= s.write_size || read_start + read_at >= s.read_size))
            break;
        s.read(plane, minimum<index_t>(write_start + line, s.write_size - 1),
               minimum<index_t>(read_start + read_at, s.read_size - READ_WIDTH), read);
#pragma unroll
        for (int i = 0; i < READ_WIDTH; i++)
            values[line][read_at + i] = read[i];
    }
    __syncthreads();

    constexpr int WRITERS = TILE / WRITE_WIDTH;
    const int write_at = threadIdx.x % WRITERS * WRITE_WIDTH;
#pragma unroll 2
    for (int line = threadIdx.x / WRITERS; line < TILE; line += THREADS / WRITERS) {
        if (read_start + line >= s.read_size || write_start + write_at >= s.write_size)
            break;
        Value written[WRITE_WIDTH];
#pragma unroll
        for (int i = 0; i < WRITE_WIDTH; i++)
            written[i] = values[write_at + i][line];
        s.write(plane, read_start + line, write_start + write_at, written);
    }
}
