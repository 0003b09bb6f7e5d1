/* The names in a model. They are no part of the cache key, so a cached engine may have been built from a
 * copy of the model with other names, and takes on those of the copy at hand. These raise. */
#ifndef PC_FORMAT_NAMES_H
#define PC_FORMAT_NAMES_H

#include "ir/program.h"

/* Borrows the strings. */
pc_names pc_names_of(pc_arena *arena, const pc_graph *graph);
pc_hash pc_names_hash(const pc_names *names);

/* Gives a program, which lives in `arena`, the names and metadata of a model with the same key. */
void pc_adopt_names(pc_arena *arena, pc_arena *scratch, pc_program *program, const pc_model *model);

#endif
