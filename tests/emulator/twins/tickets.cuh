// The twin of kernels/tickets.cuh.
#pragma once

#include "prelude.cuh"

inline u32 draw_ticket(u32 *counter, u32 last) {
    return atomicInc(counter, last);
}
