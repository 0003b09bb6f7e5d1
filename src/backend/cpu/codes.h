/* Products of 8-bit integers. Neighbouring codes along the depth make a *word*, which is laid out as a float is.
 *
 * VNNI multiplies words of four unsigned bytes by four signed ones, and adds them to 32 bits. The older instruction for
 * bytes saturates at 16 bits, so without VNNI a word is two codes, widened to int16 on their way into the cache. */
#ifndef PC_BACKEND_CPU_CODES_H
#define PC_BACKEND_CPU_CODES_H

#include "backend/cpu/multiply.h"

bool pc_can_multiply_codes(const pc_isa *isa, precast_dtype left, precast_dtype right);

/* Packed codes are words of bytes, as pc_pack_panel would lay them out, and then each column's sum as int32. */
size_t pc_packed_codes_size(const pc_isa *isa, int64_t depth, int64_t columns);
void pc_pack_codes(const pc_isa *isa, pc_matrix from, int present, int64_t depth, int64_t columns, int64_t column,
                   void *packed);

/* Fills the job's `totals`. Its right operand is packed, and its left one is read by `copy_left`. */
void pc_multiply_codes_block(const pc_multiplication *job, precast_dtype left, pc_multiply_memory *memory);

#endif
