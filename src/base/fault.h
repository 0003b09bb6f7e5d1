/* Fault injection: tests make the n-th allocation, write or device call fail. */
#ifndef PC_BASE_FAULT_H
#define PC_BASE_FAULT_H

#include <stdbool.h>
#include <stdint.h>

typedef enum pc_fault_kind { PC_FAULT_ALLOCATION, PC_FAULT_WRITE, PC_FAULT_DEVICE, PC_FAULT_KINDS } pc_fault_kind;

/* Makes the n-th event of this kind from now fail, counting from 1. An n of 0 disarms. */
void pc_fault_arm(pc_fault_kind kind, int64_t n);
/* Whether the armed fault is still to come. */
bool pc_fault_pending(pc_fault_kind kind);
/* Counts one event and says whether it is to fail. */
bool pc_fault_strikes(pc_fault_kind kind);

#endif
