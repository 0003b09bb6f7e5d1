// A counter on which blocks learn which of them came last.
#pragma once

#include "prelude.cuh"

// atomicInc, which publishes this thread's earlier writes and shows it those of all who drew before. That takes one
// fence less than __threadfence() on either side.
INLINE u32 draw_ticket(u32 *counter, u32 last) {
    u32 ticket;
    asm volatile("atom.acq_rel.gpu.inc.u32 %0, [%1], %2;" : "=r"(ticket) : "l"(counter), "r"(last) : "memory");
    return ticket;
}
