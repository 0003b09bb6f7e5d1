/* The part of a preparation that is no plan, for format/codec.c. Both functions raise. */
#ifndef PC_FORMAT_SOURCES_H
#define PC_FORMAT_SOURCES_H

#include "format/wire.h"
#include "ir/preparation.h"

/* For a reader, whose tensors name weights before it comes to their list. */
pc_weight *pc_weight_numbered(pc_preparation *preparation, int index);
/* After the preparation's plan. */
void pc_wire_weights(pc_wire *wire, pc_preparation *preparation);

#endif
