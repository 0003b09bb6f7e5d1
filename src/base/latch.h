/* A lock for rare, short waits, which polls. A fork frees it in the child, whose other threads are gone. */
#ifndef PC_BASE_LATCH_H
#define PC_BASE_LATCH_H

#include <stdatomic.h>
#include <stdbool.h>

/* Zeroed, it is free. Taking one and asking about another keep their order, as seen from every thread. */
typedef atomic_uint pc_latch;

void pc_latch_take(pc_latch *latch);
bool pc_latch_try(pc_latch *latch);
void pc_latch_free(pc_latch *latch);
bool pc_latch_is_taken(const pc_latch *latch);
/* The pause between two looks. */
void pc_doze(void);

#endif
