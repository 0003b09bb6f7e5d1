/* Whether requests can be joined along axis 0 and their outputs cut apart again. */
#ifndef PC_BUILD_INDEPENDENT_ROWS_H
#define PC_BUILD_INDEPENDENT_ROWS_H

#include "ir/program.h"

/* True if the flattened plan proves it: axis 0 of every input and output is one symbol, the batch, and each
 * output row is the same function of its own input rows, whatever its position and the batch. Raises only
 * for lack of memory. */
bool pc_rows_are_independent(pc_plan *plan);

/* Whether that proof, which is of a program's first plan, covers inputs of these shapes. */
PC_MUST_USE pc_status pc_can_batch(const pc_program *program, const precast_tensor *inputs, bool *can);

#endif
