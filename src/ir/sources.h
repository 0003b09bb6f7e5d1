/* A model's initializers as the named sources of a preparation. Everything here may raise. */
#ifndef PC_IR_SOURCES_H
#define PC_IR_SOURCES_H

#include "ir/preparation.h"

typedef PC_VEC(pc_initializer *) pc_initializers;

/* What of a model can be given by name. */
typedef struct pc_named {
    pc_initializers list; /* the numeric initializers of its graph, and those of nested ones whose names are unique */
    pc_table by_name;
} pc_named;

pc_named pc_named_initializers(pc_arena *arena, const pc_graph *graph);
/* A hash of the values of all its other constants. */
pc_hash pc_hash_unnamed(const pc_graph *graph, const pc_named *named);

/* Gives an empty preparation a source for each that the model reads. `values` are the model's, as pc_names has them. */
void pc_add_sources(pc_preparation *preparation, const pc_graph *graph, const pc_strings *values);
/* A source's name in any model of the same graph, which has these values. */
const char *pc_name_in(const pc_source_info *source, const pc_strings *values);
/* Gives the sources the names that such a model has for them. */
void pc_rename_sources(pc_arena *scratch, pc_preparation *preparation, const pc_graph *graph, const pc_strings *values);

/* Makes an initializer's constant stand for its source, unless the plans are to see its values. */
void pc_hold_source(const pc_preparation *preparation, const pc_initializer *initializer, pc_tensor *constant);
/* For a graph that a step keeps whole, with its initializers. */
void pc_pin_sources(const pc_preparation *preparation, const pc_graph *graph);

#endif
