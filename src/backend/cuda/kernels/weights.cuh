// Widens weights that are stored in another type than they are multiplied in. A weight is (code - zero) * scale, and
// GROUP neighbours along the depth share their scale and their zero.
//
// Defines: Element; Code, of CODE_BITS; WHOLE_ZEROS if the zeros are integers; SCALED; EXACT_SCALES if the scales are
// Elements. s.scale and s.zero give the numbers of a column's groups.
#pragma once

#include "mma.cuh"

// A chunk is 16 bytes of Elements.
constexpr int CHUNK = 16 / sizeof(Element), CHUNK_CODE_BYTES = CHUNK * CODE_BITS / 8;
typedef Vector<u32, 4> Chunk;

// Whether code - zero is exact in an Element, and takes a few instructions for each pair.
constexpr bool WIDENS_IN_PAIRS =
    WHOLE_ZEROS && (is_same<Element, f16> ? CODE_BITS <= 8 : is_same<Element, bf16> && CODE_BITS == 4);
// The cheapest pairs of 4-bit codes are (0, 4), (1, 5), (2, 6) and (3, 7).
constexpr bool INTERLEAVED = WIDENS_IN_PAIRS && CODE_BITS == 4;

// The codes of one chunk, from the low bits up.
struct Codes {
    u32 words[ceil_div(CHUNK_CODE_BYTES, 4)];

    template <typename T = Code> INLINE float operator[](int i) const {
        const u32 bits = words[i * CODE_BITS / 32] >> i * CODE_BITS % 32;
        if constexpr (is_fp8<T>)
            return unpack2<f16>(fp8_pair_to_f16<T>((u16)bits)).x;
        else
            return (float)(choose<is_same<ClassOf<T>, i64>, int, float>)widen(
                reinterpret<T>((Unsigned<sizeof(T)>)bits));
    }
};

// The codes of chunk `i` among those that `words` holds.
template <typename Word> INLINE Codes codes_of(const Word *words, int i) {
    Codes codes;
#pragma unroll
    for (int word = 0; word * 4 < CHUNK_CODE_BYTES; word++)
        codes.words[word] = words[i * CHUNK_CODE_BYTES / 4 + word] >> i * CHUNK_CODE_BYTES % 4 * 8;
    return codes;
}

INLINE Chunk interleave(const Chunk &x) {
    return {{pick_bytes(x.words[0], x.words[2], 0x5410), pick_bytes(x.words[0], x.words[2], 0x7632),
             pick_bytes(x.words[1], x.words[3], 0x5410), pick_bytes(x.words[1], x.words[3], 0x7632)}};
}

INLINE Chunk deinterleave(const Chunk &x) {
    return {{pick_bytes(x.words[0], x.words[1], 0x5410), pick_bytes(x.words[2], x.words[3], 0x5410),
             pick_bytes(x.words[0], x.words[1], 0x7632), pick_bytes(x.words[2], x.words[3], 0x7632)}};
}

template <typename T> INLINE u32 twice(float value) {
    return pack2<T>(value, value);
}

// code - zero, where WIDENS_IN_PAIRS. An integer code that is put in the low bits of a float whose last bit is worth 1
// is thereby added to it: to 1024 in f16, and to 128 in bf16.
template <typename T = Element> INLINE Chunk centre(const Codes &codes, float zero) {
    constexpr u32 F16_ONE = 0x3c003c00, F16_SIXTEENTH = 0x2c002c00, F16_1024 = 0x64006400;
    constexpr u32 BF16_ONE = 0x3f803f80, BF16_128 = 0x43004300;
    Chunk pairs;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        u32 &pair = pairs.words[i];
        const u32 word = codes.words[i * CODE_BITS / 16];
        if constexpr (is_same<T, bf16>) {
            pair = pair_fma<T>(mask_and_set(word >> 4 * i, 0x000f000f, BF16_128), BF16_ONE, twice<T>(-128 - zero));
        } else if constexpr (CODE_BITS == 4) {
            // A byte's upper code stays where it is, and so comes out 16 times too large.
            pair = mask_and_set(word >> i / 2 * 8, i % 2 ? 0x00f000f0 : 0x000f000f, F16_1024);
            pair = pair_fma<T>(pair, i % 2 ? F16_SIXTEENTH : F16_ONE, twice<T>((i % 2 ? -64 : -1024) - zero));
        } else if constexpr (is_fp8<Code>) {
            pair = fp8_pair_to_f16<choose<is_fp8<Code>, Code, T>>((u16)(word >> i % 2 * 16));
        } else {
            constexpr bool SIGNED = is_same<Code, i8>;
            pair = pick_bytes(SIGNED ? word ^ 0x80808080 : word, F16_1024, i % 2 ? 0x5352 : 0x5150);
            pair = pair_fma<T>(pair, F16_ONE, twice<T>((SIGNED ? -1152 : -1024) - zero));
        }
    }
    return pairs;
}

// The weights of a chunk, INTERLEAVED if that is set.
template <typename T = Element> INLINE Chunk widen_codes(const Codes &codes, float scale, float zero) {
    if constexpr (is_same<T, Code> && !SCALED) {
        return reinterpret<choose<is_same<T, Code>, Chunk, Codes>>(codes);
    } else if constexpr (WIDENS_IN_PAIRS && is_half<T>) {
        constexpr u32 NEGATIVE_ZEROS = 0x80008000;
        Chunk chunk = centre<T>(codes, zero);
#pragma unroll
        for (int i = 0; SCALED && i < 4; i++) {
            u32 &pair = chunk.words[i];
            pair = EXACT_SCALES ? pair_fma<T>(pair, twice<T>(scale), NEGATIVE_ZEROS)
                                : pack2<T>(unpack2<T>(pair).x * scale, unpack2<T>(pair).y * scale);
        }
        return chunk;
    } else {
        float weights[CHUNK];
#pragma unroll
        for (int i = 0; i < CHUNK; i++)
            weights[i] = (codes[i] - zero) * scale;
        return reinterpret<Chunk>(pack<T, CHUNK>(weights));
    }
}

// The scales and zeros of COUNT neighbouring groups of one column, as they were loaded.
template <int COUNT> struct Factors {
    Step::scale_inputs scales;
    Step::zero_inputs zeros;

    INLINE void fetch(const Step &s, index_t column, index_t group) {
        scales = s.scale_fetch(column, group);
        zeros = s.zero_fetch(column, group);
    }

    // Neither needs its place once it is fetched.
    INLINE void get(const Step &s, float (&scale)[COUNT], float (&zero)[COUNT]) const {
        s.scale_finish(0, 0, scales, scale);
        s.zero_finish(0, 0, zeros, zero);
    }
};
