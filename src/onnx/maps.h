/* Maps at a model's edge. Their keys are constants of the model, so a sequence of maps is a matrix with a row for each
 * map and a column for each key. That matrix is what runs, and the port holds the keys. A dense CastMap alone
 * takes any keys: its port has none, and a row has the values in the order of their keys. */
#ifndef PC_ONNX_MAPS_H
#define PC_ONNX_MAPS_H

#include "ir/graph.h"

/* Makes such ports of the outputs that ZipMap writes, and of the inputs that only a DictVectorizer or a CastMap
 * reads. Any other input that is a map is left with no element type, so a build refuses it. */
void pc_resolve_maps(pc_arena *arena, pc_graph *graph);

bool pc_is_matrix_of_maps(const precast_port *port);
/* Of such a port: PRECAST_STRING or PRECAST_INT64. */
precast_dtype pc_key_dtype(const precast_port *port);

#endif
