// Boxes are (low y, low x, high y, high x).
#pragma once

INLINE float area_of(float4 box) {
    return unfused_product(box.z - box.x, box.w - box.y);
}

INLINE bool overlaps(float4 a, float4 b, float threshold) {
    const float height = fminf(a.z, b.z) - fmaxf(a.x, b.x), width = fminf(a.w, b.w) - fmaxf(a.y, b.y);
    if (!(height > 0 && width > 0))
        return false;
    const float common = unfused_product(height, width);
    return common / (area_of(a) + area_of(b) - common) > threshold;
}

// A bit for each of the first `count` of 32 boxes that `box` overlaps.
INLINE u32 overlap_word(float4 box, const float4 *others, int count, float threshold) {
    u32 word = 0;
#pragma unroll 4
    for (int i = 0; i < WARP; i++)
        word |= (u32)(i < count && overlaps(others[i], box, threshold)) << i;
    return word;
}

INLINE index_t boxes_in(const Step &s, index_t group) {
    return (index_t)maximum<i64>(minimum<i64>(s.counts[group], s.length), 0);
}
