/* Precast as a plugin execution provider of ONNX Runtime. docs/onnxruntime.md describes its use. */
#ifndef PRECAST_PROVIDER_H
#define PRECAST_PROVIDER_H

#include <stdatomic.h>

#include "abi.h"
#include "precast.h"

#define PROVIDER_NAME "PrecastExecutionProvider"

#define TRY(call)                                                                                                      \
    do {                                                                                                               \
        OrtStatus *tried = (call);                                                                                     \
        if (tried)                                                                                                     \
            return tried;                                                                                              \
    } while (0)

/* ---- support.c ---- */

/* Set once, when the library is registered. */
extern const OrtApi *ort;
extern const OrtEpApi *ort_ep;

/* Consumes a status of Precast's. NULL stays NULL. */
OrtStatus *from_precast(precast_status *status);
OrtStatus *failure(OrtErrorCode code, const char *format, ...) __attribute__((format(printf, 2, 3)));
void log_info(const OrtLogger *logger, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Memory that is freed all at once. Zeroed, it is empty. */
typedef struct pool {
    struct pool_block *blocks;
} pool;

/* Sets the pointer at `result` to zeroed memory. */
OrtStatus *pool_allocate(pool *memory, size_t count, size_t size, void *result);
OrtStatus *pool_format(pool *memory, const char **text, const char *format, ...) __attribute__((format(printf, 3, 4)));
void pool_free(pool *memory);

/* ---- tensors.c ---- */

/* The type, shape and address of a tensor, whose elements are as ONNX Runtime holds them. */
OrtStatus *view_tensor(const OrtValue *value, precast_tensor *tensor);
/* The same with elements as Precast holds them. Those that it has to convert go in `memory`. */
OrtStatus *read_tensor(pool *memory, const OrtValue *value, precast_tensor *tensor);
/* What is known of a value. One that cannot pass between the two runtimes as it is has no type. */
OrtStatus *read_port(const OrtValueInfo *info, precast_port *port);

/* ---- graph.c ---- */

typedef struct value_list {
    const OrtValueInfo **items; /* NULL for one that is omitted */
    size_t count;
} value_list;

typedef struct node_list {
    const OrtNode **items;
    size_t count;
} node_list;

OrtStatus *list_node_inputs(pool *memory, const OrtNode *node, value_list *list);
OrtStatus *list_node_outputs(pool *memory, const OrtNode *node, value_list *list);
OrtStatus *list_graph_inputs(pool *memory, const OrtGraph *graph, value_list *list);
OrtStatus *list_initializers(pool *memory, const OrtGraph *graph, value_list *list);
OrtStatus *list_nodes(pool *memory, const OrtGraph *graph, node_list *list);

/* Adds the source's constants and its nodes in their order. Those of the outermost graph are borrowed. With
 * `defaults`, the initializers that a request may replace are constants too. */
OrtStatus *copy_body(pool *memory, const OrtGraph *source, precast_graph *graph, bool defaults);
/* The same with its inputs and outputs, and what is known of every other value. */
OrtStatus *copy_graph(pool *memory, const OrtGraph *source, precast_graph *graph);

/* ---- initializers.c ---- */

/* What a part was built with. */
typedef struct initializer {
    const char *name;
    size_t position;     /* among the fused node's inputs */
    bool is_default;     /* a request may replace it */
    precast_tensor form; /* its `data` is only to be compared */
    size_t size;
    void *copy;                                           /* of a small one */
    uint64_t digest;                                      /* of a large default */
    _Atomic enum { UNTESTED, TRUSTED, DISTRUSTED } trust; /* in its address */
} initializer;

typedef struct initializer_list {
    initializer *items;
    size_t count;
} initializer_list;

OrtStatus *note_initializer(pool *memory, const OrtValueInfo *info, size_t position, initializer *noted);
/* False where it is in doubt. */
OrtStatus *is_unchanged(initializer *noted, const OrtKernelContext *call, bool *unchanged);
/* The values that a call has for the numeric constants, and perhaps for the defaults. */
OrtStatus *present_values(pool *memory, const initializer_list *list, const OrtKernelContext *call, bool with_defaults,
                          precast_weights *weights);

/* ---- part.c ---- */

/* The names of the whole model's inputs. */
typedef struct model_inputs {
    const char **names;
    size_t count;
} model_inputs;

/* Builds or loads the engine for one fused node. */
OrtStatus *part_create(const OrtGraph *source, const OrtNode *fused, const precast_options *options,
                       const model_inputs *inputs, OrtNodeComputeInfo **result);
void part_free(OrtNodeComputeInfo *base);

/* ---- provider.c ---- */

OrtStatus *provider_create(const OrtSessionOptions *session_options, const OrtLogger *logger, OrtEp **result);
void provider_free(OrtEp *base);

#endif
