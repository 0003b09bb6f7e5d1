/* NumPy's .npy format. Both directions raise. */
#ifndef PC_TENSORIO_NPY_H
#define PC_TENSORIO_NPY_H

#include "base/file.h"

bool pc_is_npy(pc_bytes file);
/* A row-major tensor in the host's byte order, whose elements may lie, unaligned, in `file`. */
precast_tensor pc_npy_read(pc_arena *arena, pc_bytes file);
/* A type that NumPy lacks is widened to float32, int8 or uint8. */
pc_bytes pc_npy_write(pc_arena *arena, const precast_tensor *tensor);

#endif
