/* For VNNI, an operand of the wrong sign has its top bits flipped, which moves each code by 128. With a' = a + 128 for
 * an int8 on the left, and b' = b - 128 for a uint8 on the right, the sum of a * b is that of a' * b' - 128 * b' + 128
 * * a. */
#include "backend/cpu/codes.h"

#include <string.h>

#include "backend/cpu/kernel.h"

enum { PAIR = 2, QUAD = 4, TOP_BIT = 0x80 };

static bool is_byte(precast_dtype dtype) {
    return dtype == PRECAST_INT8 || dtype == PRECAST_UINT8;
}

static int word_codes(const pc_isa *isa) {
    return isa->has_vnni && isa->has_vnni() ? QUAD : PAIR;
}

bool pc_can_multiply_codes(const pc_isa *isa, precast_dtype left, precast_dtype right) {
    return is_byte(left) && is_byte(right) && isa->products->pair_patch[1];
}

static int64_t codes_size(const pc_isa *isa, int64_t depth, int64_t columns) {
    return pc_packed_elements(isa, pc_pieces(depth, word_codes(isa)), columns) * word_codes(isa);
}

size_t pc_packed_codes_size(const pc_isa *isa, int64_t depth, int64_t columns) {
    return (size_t)codes_size(isa, depth, columns) + (size_t)pc_packed_elements(isa, 1, columns) * sizeof(uint32_t);
}

void pc_pack_codes(const pc_isa *isa, pc_matrix from, int present, int64_t depth, int64_t columns, int64_t column,
                   void *packed) {
    int width = isa->products->panel, word = word_codes(isa), shift = word / 2;
    int flip = word == QUAD && from.dtype == PRECAST_UINT8 ? TOP_BIT : 0;
    int64_t words = pc_pieces(depth, word);
    uint32_t *sums = (uint32_t *)((char *)packed + codes_size(isa, depth, columns)) + column;
    memset(sums, 0, (size_t)width * sizeof *sums);
    for (int64_t first = 0; first < words; first += PC_PASS_DEPTH) {
        int64_t count = PC_MIN(PC_PASS_DEPTH, words - first), codes = PC_MIN(count * word, depth - first * word);
        int8_t *to = (int8_t *)packed + (pc_packed_elements(isa, first, columns) + column * count) * word;
        memset(to, 0, (size_t)(count * width * word));
        for (int64_t c = 0; c < present; c++) {
            const char *line = pc_matrix_from(from, first * word, c).data;
            for (int64_t k = 0; k < codes; k++) {
                int8_t code = (int8_t)(line[k * from.strides.row] ^ flip);
                to[((k >> shift) * width + c) * word + (k & (word - 1))] = code;
                sums[c] += (uint32_t)code;
            }
        }
    }
}

static void widen_left(const pc_multiplication *job, precast_dtype left, int count, float *rows) {
    for (ptrdiff_t row = 0; row < job->rows; row++) {
        char codes[PC_PASS_DEPTH * PAIR + 1];
        memcpy(codes, rows + row * PC_LEFT_PITCH, (size_t)count);
        codes[count] = 0;
        job->isa->products->to_int16[left == PRECAST_INT8](count + count % PAIR, rows + row * PC_LEFT_PITCH, codes);
    }
}

static void flip_left(const pc_multiplication *job, precast_dtype left, int count, float *rows, uint32_t *sums) {
    for (ptrdiff_t row = 0; row < job->rows; row++) {
        uint8_t *line = (uint8_t *)(rows + row * PC_LEFT_PITCH);
        memset(line + count, 0, QUAD);
        if (left == PRECAST_INT8 || job->right.dtype == PRECAST_UINT8)
            sums[row] += job->isa->products->flip_codes(count, line, left == PRECAST_INT8 ? TOP_BIT : 0);
    }
}

void pc_multiply_codes_block(const pc_multiplication *job, precast_dtype left, pc_multiply_memory *memory) {
    int word = word_codes(job->isa);
    bool right_is_signed = job->right.dtype == PRECAST_INT8;
    pc_multiplication words = *job;
    words.depth = pc_pieces(job->depth, word);
    words.right.dtype = word == QUAD ? PRECAST_FLOAT32 : right_is_signed ? PRECAST_INT16 : PRECAST_UINT16;
    words.word_codes = word;
    uint32_t row_sums[PC_BLOCK_ROWS] = {0};
    for (int64_t first = 0; first < words.depth; first += PC_PASS_DEPTH) {
        int count = (int)PC_MIN((int64_t)PC_PASS_DEPTH * word, job->depth - first * word);
        job->copy_left(job->isa, job->left, job->rows, first * word, count, memory->left);
        if (word == QUAD)
            flip_left(job, left, count, memory->left, row_sums);
        else
            widen_left(job, left, count, memory->left);
        words.accumulate = first > 0;
        pc_multiply_pass(&words, first, memory->left, memory->right, pc_panel_after(&words, first));
    }
    const uint32_t *column_sums =
        (const uint32_t *)(job->right.data + codes_size(job->isa, job->depth, job->packed_columns)) + job->first_column;
    uint32_t moved = word == QUAD && left == PRECAST_INT8 ? TOP_BIT : 0;
    for (ptrdiff_t row = 0; row < job->rows; row++) {
        uint32_t term = right_is_signed ? 0 : TOP_BIT * (row_sums[row] - moved * (uint32_t)job->depth);
        job->isa->products->total_codes(job->columns, job->totals + row * job->pitch, job->sums + row * job->pitch,
                                        column_sums, -moved, term);
    }
}
