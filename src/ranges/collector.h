/* Collects the shapes of requests into a file. A run only counts in a table; a thread of the collector's
 * own merges the table into the file, about once a second while there is traffic and at the end. */
#ifndef PC_RANGES_COLLECTOR_H
#define PC_RANGES_COLLECTOR_H

#include "ranges/ranges.h"

typedef struct pc_collector pc_collector;

/* Lives as long as the arena, and borrows the program. Raises if the file cannot be read and written. */
pc_collector *pc_collector_create(pc_arena *arena, const pc_program *program, const char *path, int log_level);
/* As pc_monitor_record. */
void pc_collector_add(pc_collector *collector, const precast_tensor *inputs, const pc_plan *plan,
                      const pc_scalar *symbols);

/* The elements of an input that holds a few integers on the host, as a shape does; otherwise none. */
pc_numbers pc_shape_input_values(const precast_port *port, const precast_tensor *input);

#endif
