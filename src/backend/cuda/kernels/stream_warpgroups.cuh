// How stream.cu multiplies 4-bit weights with many lines on sm_90a. The four warps of a warpgroup share their depth,
// and wgmma reads the lines from shared memory once for all of them. So the weights must come in a fragment's own
// order.
#pragma once

static_assert(CODE_BITS == 4 && GROUP >= UNIT && WARPS_ACROSS == 4, "a unit has one scale, and is one vector");

// Lane 4 * g + t needs byte t of each of the unit's four words.
INLINE Codes fragment_codes(const u8 *unit, int t) {
    const Vector<u32, 4> all = load_vector<4>((const u32 *)unit);
    const u32 digits = 0x40 + 0x11 * t;
    return {{pick_bytes(pick_bytes(all.words[0], all.words[1], digits), pick_bytes(all.words[2], all.words[3], digits),
                        0x5410)}};
}

// Adds the products of the warp's units in one stage. Each unit is widened while the tensor cores have the one before.
INLINE void multiply(const Step &s, const Share &, const Lane &lane, int turn, Sums &sums, Moments &) {
    const WarpFactors factors(s, lane, turn);
    const u32 stage = shared_address(stage_of(turn));
#pragma unroll
    for (int unit = 0; unit < UNITS; unit++) {
        const int chunk = 4 * (lane.deep * UNITS + unit);
        u32 fragments[TILES][2][4];
#pragma unroll
        for (int i = 0; i < COLUMNS_EACH; i++) {
            const u8 *codes = stage_of(turn) + weight_place(lane.column + 8 * i, chunk * CHUNK_CODE_BYTES);
            Chunk weights = widen_codes(fragment_codes(codes, lane.t), lane.of_group(factors.scales[i], unit),
                                        lane.of_group(factors.zeros[i], unit));
            weights = INTERLEAVED ? deinterleave(weights) : weights;
#pragma unroll
            for (int word = 0; word < 4; word++)
                fragments[i / 2][word / 2][word % 2 * 2 + i % 2] = weights.words[word];
        }
        wgmma_fence();
#pragma unroll
        for (int n = 0; n < 2 * TILES; n++)
            wgmma<Element>(sums.values[n % TILES], fragments[n % TILES][n / TILES],
                           tile_descriptor(stage + line_place(0, chunk * 16 + n / TILES * 32)), true);
        wgmma_commit();
    }
    wgmma_wait<0>();
#pragma unroll
    for (int tile = 0; tile < TILES; tile++)
        wgmma_settle(sums.values[tile]);
}
