/* A model as ONNX describes it: nodes joined by names. All of it lives in one arena, and tensor data
 * points into the mapped files where it can. Such data may be unaligned. */
#ifndef PC_IR_GRAPH_H
#define PC_IR_GRAPH_H

#include "base/file.h"
#include "base/hash.h"
#include "base/text.h"

/* docs/limits.md states these. */
#define PC_MAX_NODES 500000   /* in a model, with its functions inlined */
#define PC_MAX_NESTING 32     /* of graphs and function calls */
#define PC_MAX_ATTRIBUTES 256 /* of a node */

typedef struct pc_graph pc_graph;

typedef enum pc_attribute_kind {
    PC_ATTRIBUTE_INTS,
    PC_ATTRIBUTE_FLOATS,
    PC_ATTRIBUTE_STRINGS,
    PC_ATTRIBUTE_TENSOR,
    PC_ATTRIBUTE_GRAPH,
    PC_ATTRIBUTE_TYPE
} pc_attribute_kind;

typedef struct pc_attribute {
    const char *name;
    pc_attribute_kind kind;
    bool is_list; /* otherwise `count` is 1 */
    int count;
    const int64_t *ints;
    const float *floats;
    const precast_string *strings; /* also terminated */
    const precast_tensor *tensor;
    const pc_graph *graph;
    const precast_port *type;
} pc_attribute;

typedef struct pc_node {
    const char *name, *op_type;
    const char *domain;         /* "" for ONNX's own */
    int opset;                  /* of its domain */
    pc_strings inputs, outputs; /* "" for an omitted one */
    PC_VEC(pc_attribute) attributes;
} pc_node;

typedef struct pc_initializer {
    const char *name;
    precast_tensor tensor;
    const precast_port *input; /* if it is the default of an input, which the graph's `inputs` leave out */
} pc_initializer;

typedef PC_VEC(precast_port) pc_ports;

struct pc_graph {
    const char *name;
    pc_ports inputs, outputs;
    PC_VEC(pc_initializer) initializers;
    PC_VEC(pc_node *) nodes; /* each after those that it reads */
    pc_strings captures;     /* the values that it takes from the graphs around it */
};

typedef struct pc_property {
    const char *key, *value;
} pc_property;

/* What a model says about itself. No string is NULL. */
typedef struct pc_metadata {
    const char *producer, *domain, *description, *graph_name, *graph_description;
    int64_t version;
    PC_VEC(pc_property) properties;
} pc_metadata;

typedef struct pc_model {
    pc_graph *graph; /* with the model's own functions inlined */
    pc_metadata metadata;
    pc_strings outer_names; /* if it is a part of a larger model: that one's values, which ranges may name */
    pc_privacy privacy;     /* of its files */
} pc_model;

/* NULL if the node has none of that name. */
const pc_attribute *pc_find_attribute(const pc_node *node, const char *name);
/* The values that a node reads: its inputs, then the captures of its graphs. It may repeat a name. */
pc_strings pc_node_reads(pc_arena *arena, const pc_node *node);

/* With those of nested graphs. */
int pc_count_nodes(const pc_graph *graph);

/* Puts the nodes in order and sets `captures`; nested graphs must have been sorted before. Raises on a
 * cycle, on a value with two definitions and, unless the graph is `nested`, on a value with none. */
void pc_graph_sort(pc_arena *arena, pc_graph *graph, bool nested);

/* A port whose `type` follows from the rest. All its axes are dynamic and unnamed. */
precast_port pc_make_port(pc_arena *arena, const char *name, precast_kind kind, precast_dtype dtype, int rank);

/* Hashes of what decides a model's results: one of its structure and one of its weights' bytes. They
 * leave out doc strings, metadata, and the names of nodes and inner values. */
void pc_model_hash(pc_arena *arena, const pc_model *model, pc_hash *structure, pc_hash *weights);

#endif
