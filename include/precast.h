/* Precast: runs ONNX models on NVIDIA GPUs and on CPUs. This header is the whole C API.
 *
 *     precast_options_create -> precast_engine_open -> precast_context_create
 *     precast_set_input ... -> precast_run -> precast_get_output ...
 *
 * Errors.    A function that can fail returns a status: NULL for success, otherwise an object that
 *            the caller frees. After a failure every handle stays usable, unless the code is
 *            PRECAST_DEVICE_FAULT. The library never aborts, and prints only through its log.
 * Ownership. What a `create`, `open` or `take` function gives is the caller's to free. Every `free`
 *            and `release` function accepts NULL. Other results are borrowed from their handle.
 * Pointers.  An argument may be NULL only where its function says so. Many functions that return a
 *            status check this, but none promises to.
 * Threads.   An engine may be shared. A context, an options object or a graph
 *            belongs to one thread at a time.
 * Growth.    Numbers in enums never change. A struct that starts with `size` may gain fields at its
 *            end; set `size` to its sizeof. */
#ifndef PRECAST_H
#define PRECAST_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define PRECAST_VERSION "0.2.0"
#define PRECAST_API __attribute__((visibility("default")))
#define PRECAST_CHECKED PRECAST_API __attribute__((warn_unused_result))

/* The version of the library that is loaded. */
PRECAST_API const char *precast_version(void);

/* Frees a string that the library returned through a `char **`. */
PRECAST_API void precast_free(void *text);

/* The candidate that `word` is probably a slip for, or NULL: for "did you mean" in a client's own messages. */
PRECAST_API const char *precast_suggest(const char *word, const char *const *candidates, size_t count);

/* ---- Status ---------------------------------------------------------------------------------- */

typedef struct precast_status precast_status;

typedef enum precast_code {
    PRECAST_OK = 0,
    PRECAST_INVALID_ARGUMENT = 1, /* a wrong option, input, index or shape */
    PRECAST_INVALID_MODEL = 2,    /* not a valid ONNX model */
    PRECAST_UNSUPPORTED = 3,      /* valid, but Precast cannot do it */
    PRECAST_IO = 4,               /* a file could not be read or written */
    PRECAST_OUT_OF_MEMORY = 5,    /* on the host or the device, or past `memory_limit` */
    PRECAST_NO_DEVICE = 6,        /* no GPU, driver or compiler where one is needed */
    PRECAST_DEVICE_FAULT = 7,     /* the GPU failed; every later call on it says so */
    PRECAST_CACHE_MISS = 8,       /* not in a frozen cache */
    PRECAST_DAMAGED = 9,          /* a file of Precast's own is cut short or altered */
    PRECAST_OUT_OF_RANGE = 10,    /* an index, or a shape under out_of_range=refuse */
    PRECAST_BUFFER_TOO_SMALL = 11,
    PRECAST_LIMIT = 12, /* past a limit that docs/limits.md states */
    PRECAST_CANCELLED = 13,
    PRECAST_CALLBACK = 14, /* a hook or a custom operator failed */
    PRECAST_INTERNAL = 15  /* a fault in Precast */
} precast_code;

/* Makes a status for a callback to return. */
PRECAST_CHECKED precast_status *precast_status_create(precast_code code, const char *message);
PRECAST_API precast_code precast_status_code(const precast_status *status);
PRECAST_API const char *precast_status_message(const precast_status *status);
PRECAST_API void precast_status_free(precast_status *status);

/* ---- Log ------------------------------------------------------------------------------------- */

typedef enum precast_log_level {
    PRECAST_LOG_VERBOSE = 0,
    PRECAST_LOG_INFO = 1,
    PRECAST_LOG_WARNING = 2,
    PRECAST_LOG_ERROR = 3,
    PRECAST_LOG_OFF = 4
} precast_log_level;

typedef void precast_log_fn(void *user, precast_log_level level, const char *message);

/* Sends the process's messages to `log`, from any thread. NULL restores standard error. */
PRECAST_API void precast_set_log(precast_log_fn *log, void *user);

/* The level for whatever has no `log_level` option of its own. The default is warnings. */
PRECAST_API void precast_set_log_level(precast_log_level level);

/* ---- Tensors and values ---------------------------------------------------------------------- */

/* ONNX's numbers. Types narrower than a byte take one byte an element, in its low bits. */
typedef enum precast_dtype {
    PRECAST_UNDEFINED = 0,
    PRECAST_FLOAT32 = 1,
    PRECAST_UINT8 = 2,
    PRECAST_INT8 = 3,
    PRECAST_UINT16 = 4,
    PRECAST_INT16 = 5,
    PRECAST_INT32 = 6,
    PRECAST_INT64 = 7,
    PRECAST_STRING = 8,
    PRECAST_BOOL = 9,
    PRECAST_FLOAT16 = 10,
    PRECAST_FLOAT64 = 11,
    PRECAST_UINT32 = 12,
    PRECAST_UINT64 = 13,
    PRECAST_BFLOAT16 = 16,
    PRECAST_FLOAT8_E4M3FN = 17,
    PRECAST_FLOAT8_E4M3FNUZ = 18,
    PRECAST_FLOAT8_E5M2 = 19,
    PRECAST_FLOAT8_E5M2FNUZ = 20,
    PRECAST_UINT4 = 21,
    PRECAST_INT4 = 22,
    PRECAST_FLOAT4_E2M1 = 23,
    PRECAST_FLOAT8_E8M0 = 24,
    PRECAST_UINT2 = 25,
    PRECAST_INT2 = 26
} precast_dtype;

/* NumPy's name for the type, such as "float32"; "undefined" for a number that is no type. */
PRECAST_API const char *precast_dtype_name(precast_dtype dtype);
/* Bytes an element; 0 for a number that is no type. */
PRECAST_API size_t precast_dtype_size(precast_dtype dtype);

/* How other software knows a type. The library owns these, and may add fields at the end. */
typedef struct precast_dtype_info {
    const char *name;      /* as precast_dtype_name gives it */
    const char *onnx_name; /* as in "tensor(float)" */
    int32_t bits;          /* under 8 for a type that ONNX files and ONNX Runtime pack */
    char numpy_kind;       /* 'f', 'i', 'u' or 'b'; 0 for strings, and for a type that NumPy lacks */
    int32_t dlpack_code;   /* a DLDataTypeCode, or -1 */
} precast_dtype_info;

/* Every type's number is below this one. It may grow. */
PRECAST_API int32_t precast_dtype_limit(void);
/* NULL for a number that is no type. */
PRECAST_API const precast_dtype_info *precast_describe_dtype(precast_dtype dtype);

/* An element of a string tensor: UTF-8, not terminated. */
typedef struct precast_string {
    const char *data;
    size_t size;
} precast_string;

#define PRECAST_MAX_RANK 12
#define PRECAST_HOST (-1)

/* A view of dense, row-major elements. It owns nothing. */
typedef struct precast_tensor {
    precast_dtype dtype;
    int32_t device; /* PRECAST_HOST, or the ordinal of the GPU that holds `data` */
    int32_t rank;
    int64_t shape[PRECAST_MAX_RANK];
    void *data; /* may be anything when there are no elements */
} precast_tensor;

/* A counted reference to a tensor with its memory, to a sequence of values, or to an empty
 * optional. An optional that holds something is that thing. Any thread may release a value, also
 * after its context and engine are gone. */
typedef struct precast_value precast_value;

typedef enum precast_kind { PRECAST_TENSOR = 0, PRECAST_SEQUENCE = 1, PRECAST_NONE = 2 } precast_kind;

/* Copies a host tensor, strings included. With `data` NULL the elements are zero. */
PRECAST_CHECKED precast_status *precast_value_create_tensor(const precast_tensor *tensor, precast_value **value);
/* Retains `items`, which are host values. */
PRECAST_CHECKED precast_status *precast_value_create_sequence(precast_value *const *items, size_t count,
                                                              precast_value **value);
PRECAST_CHECKED precast_status *precast_value_create_none(precast_value **value);
PRECAST_API precast_value *precast_value_retain(precast_value *value);
PRECAST_API void precast_value_release(precast_value *value);
PRECAST_API precast_kind precast_value_kind(const precast_value *value);
/* NULL unless the value is a tensor. */
PRECAST_API const precast_tensor *precast_value_tensor(const precast_value *value);
/* The length and the items of a sequence. */
PRECAST_API size_t precast_value_count(const precast_value *value);
PRECAST_API precast_value *precast_value_item(const precast_value *value, size_t index);

/* ---- Tensor files ---------------------------------------------------------------------------- */

/* A list of named host tensors, as a file holds them. */
typedef struct precast_tensors precast_tensors;

/* Starts empty. */
PRECAST_CHECKED precast_status *precast_tensors_create(precast_tensors **tensors);
PRECAST_API void precast_tensors_free(precast_tensors *tensors);
/* Retains `value`, which is a host tensor. */
PRECAST_CHECKED precast_status *precast_tensors_add(precast_tensors *tensors, const char *name, precast_value *value);
/* Adds the tensors of a NumPy .npy or .npz file or an ONNX .pb tensor, told apart by content. One that
 * has no name gets "". A failure adds none. */
PRECAST_CHECKED precast_status *precast_tensors_add_file(precast_tensors *tensors, const char *path);
/* Writes the format that the path ends in, whole or not at all; .npy and .pb hold one tensor. In
 * NumPy's formats, the types that it lacks become float32, int8 or uint8. */
PRECAST_CHECKED precast_status *precast_tensors_save(const precast_tensors *tensors, const char *path);
/* Writes any bytes as the library writes its own files: whole or not at all, and no more readable than the file that it
 * replaces or than `source`, a path that may be NULL. */
PRECAST_CHECKED precast_status *precast_write_file(const char *path, const void *bytes, size_t size,
                                                   const char *source);
PRECAST_API size_t precast_tensors_count(const precast_tensors *tensors);
/* NULL past the end. */
PRECAST_API const char *precast_tensors_name(const precast_tensors *tensors, size_t index);
PRECAST_API precast_value *precast_tensors_value(const precast_tensors *tensors, size_t index);

/* Copies a numeric host tensor into another type. Floats round; a number that an integer type or bool
 * cannot hold exactly is an error. */
PRECAST_CHECKED precast_status *precast_value_convert(const precast_tensor *tensor, precast_dtype dtype,
                                                      precast_value **value);

/* ---- Options --------------------------------------------------------------------------------- */

typedef struct precast_options precast_options;

/* Starts from the defaults and the PRECAST_* variables of the environment. */
PRECAST_CHECKED precast_status *precast_options_create(precast_options **options);
PRECAST_API void precast_options_free(precast_options *options);
PRECAST_CHECKED precast_status *precast_options_copy(const precast_options *options, precast_options **copy);
/* docs/options.md lists the names. A value replaces the one before, and "" restores the default. An
 * unknown name or value is an error with a suggestion. */
PRECAST_CHECKED precast_status *precast_options_set(precast_options *options, const char *name, const char *value);
/* The text that an option was set to, here or in the environment; NULL if it was not. */
PRECAST_API const char *precast_options_get(const precast_options *options, const char *name);
/* Takes Precast's own names and those of ONNX Runtime's TensorRT and CUDA providers. One that has no
 * meaning here gets a notice, once in a process. `user_compute_stream` is accepted and left to the
 * caller, for precast_context_set_stream. */
PRECAST_CHECKED precast_status *precast_options_set_provider(precast_options *options, const char *name,
                                                             const char *value);

typedef enum precast_option_kind {
    PRECAST_OPTION_BUILD = 0, /* decides what is built, and enters the cache key */
    PRECAST_OPTION_HINT = 1,  /* guides tuning */
    PRECAST_OPTION_RUN = 2
} precast_option_kind;

/* The library owns these, and may add fields at the end. */
typedef struct precast_option_info {
    const char *name;
    precast_option_kind kind;
    const char *values;        /* for usage text: choices such as "on|off", or a word such as "FILE" */
    const char *default_value; /* "" if there is none */
    const char *help;          /* one sentence */
    bool is_switch;            /* it takes "on" or "off" */
} precast_option_info;

/* Every option in turn; NULL past the end. */
PRECAST_API const precast_option_info *precast_option(size_t index);

/* Called on the building thread. `done` of `total` units of `stage` are finished. Return false to
 * cancel the build. */
typedef bool precast_progress_fn(void *user, const char *stage, int64_t done, int64_t total);
PRECAST_API void precast_options_set_progress(precast_options *options, precast_progress_fn *progress, void *user);

/* Has a model opened with `tensor` in place of the initializer of that name, whose own data is then never read. It is
 * on the host, and has that type and shape. A name that the model lacks is an error if `required`, and otherwise gets a
 * warning. Both functions borrow the memory, which must outlive the options and every engine that is opened with them.
 */
PRECAST_CHECKED precast_status *precast_options_add_weight(precast_options *options, const char *name,
                                                           const precast_tensor *tensor, bool required);
/* Gives the contents of a file of external data, by the location that the model has for it. */
PRECAST_CHECKED precast_status *precast_options_add_file(precast_options *options, const char *location,
                                                         const void *bytes, size_t size);

/* ---- Custom operators ------------------------------------------------------------------------ */

/* One node's call. `attributes` is a JSON object of the node's attributes. */
typedef struct precast_call {
    size_t size;
    const char *node;
    const char *attributes;
    const precast_tensor *inputs; /* an omitted one has the type PRECAST_UNDEFINED */
    size_t input_count;
    precast_tensor *outputs;
    size_t output_count;
    void *stream; /* the CUstream for `launch`; otherwise NULL */
} precast_call;

typedef precast_status *precast_call_fn(void *user, const precast_call *call);

typedef struct precast_custom_op {
    size_t size;
    const char *domain, *name;
    const char *version; /* enters the cache key */
    /* Sets each output's type, rank and shape from the inputs' types and shapes; no `data` is set.
     * A build calls it with trial sizes to learn types and ranks, and it must accept one of the trials:
     * every dynamic size at 64, at 1, at 3 or at 960. A run calls it with the true sizes. */
    precast_call_fn *shape;
    precast_call_fn *compute; /* on host tensors; may be NULL if `launch` is set */
    precast_call_fn *launch;  /* enqueues GPU work on the call's stream; may be NULL */
    bool capturable;          /* `launch` only enqueues, so that the caller may record a run in a graph */
    void *user;               /* must outlive every engine that uses the operator */
} precast_custom_op;

/* Copies `op` and its strings. */
PRECAST_CHECKED precast_status *precast_options_add_op(precast_options *options, const precast_custom_op *op);

/* A library in the `plugins` option exports this function. The array lives as long as it does. */
typedef const precast_custom_op *precast_plugin_fn(size_t *count);
#define PRECAST_PLUGIN_SYMBOL "precast_plugin_ops"

/* ---- Engines --------------------------------------------------------------------------------- */

typedef struct precast_engine precast_engine;

/* Opens an engine file, or an ONNX file through the cache. `options` may be NULL. All compiling and
 * timing happens here, never in a run. */
PRECAST_CHECKED precast_status *precast_engine_open(const char *path, const precast_options *options,
                                                    precast_engine **engine);
/* The same from the bytes of an ONNX model, which the caller may free on return. */
PRECAST_CHECKED precast_status *precast_engine_open_memory(const void *bytes, size_t size,
                                                           const precast_options *options, precast_engine **engine);
/* The same from the bytes of an engine file. They hold machine code: trust them as you would a shared
 * library. That is why no function that takes a model's bytes accepts them. */
PRECAST_CHECKED precast_status *precast_engine_load_memory(const void *bytes, size_t size,
                                                           const precast_options *options, precast_engine **engine);
/* Writes the engine's file, with the weights that it has now, whole or not at all. */
PRECAST_CHECKED precast_status *precast_engine_save(const precast_engine *engine, const char *path);
/* Its contexts keep an engine alive. */
PRECAST_API void precast_engine_free(precast_engine *engine);

/* Builds without loading, so the `target` option may name a GPU that is not here. Writes the engine
 * file to `output`, or with NULL fills the cache. */
PRECAST_CHECKED precast_status *precast_build(const char *path, const precast_options *options, const char *output);

/* Reads an engine file without loading it. `*json`, for precast_free, is the file's manifest
 * (docs/formats.md) with more members: "loads", whether it would load on this machine with these
 * options; "reason", if not; and for a stripped file "weights_file", from which it would take them. */
PRECAST_CHECKED precast_status *precast_inspect(const char *path, const precast_options *options, char **json);

/* An input or output as the model declares it, but with the sizes that an output has in every run. Those that the
 * library gives may gain fields at the end; of one that it is given, it reads only these. */
typedef struct precast_port {
    const char *name;
    const char *type; /* as ONNX writes it: "tensor(float)", "seq(tensor(int64))" */
    precast_kind kind;
    bool optional; /* of optional type */
    precast_dtype dtype;
    int32_t rank;                             /* -1 if unknown */
    int64_t shape[PRECAST_MAX_RANK];          /* -1 for a dynamic axis */
    const char *axis_names[PRECAST_MAX_RANK]; /* NULL for an axis without a name */
    /* A map, or a sequence of maps, is a tensor with a row for each map and a column for each of these keys. Integer
     * keys are in decimal. A dense CastMap's input has none, and its columns are in the order of the caller's keys.
     * Other ports have none, and the library never reads them from a port that it is given. */
    const char *const *keys;
    int32_t key_count;
} precast_port;

PRECAST_API size_t precast_engine_input_count(const precast_engine *engine);
PRECAST_API size_t precast_engine_output_count(const precast_engine *engine);
/* NULL past the end. */
PRECAST_API const precast_port *precast_engine_input(const precast_engine *engine, size_t index);
PRECAST_API const precast_port *precast_engine_output(const precast_engine *engine, size_t index);
/* PRECAST_HOST, or the ordinal of the engine's GPU. */
PRECAST_API int32_t precast_engine_device(const precast_engine *engine);
/* The manifest of the engine's file, as JSON. */
PRECAST_API const char *precast_engine_manifest(const precast_engine *engine);
/* What the model says about itself, as a JSON object for precast_free: "producer", "domain",
 * "description", "graph_name", "graph_description", "version", and the object "properties". */
PRECAST_CHECKED precast_status *precast_engine_metadata(const precast_engine *engine, char **json);

/* Whether requests with inputs of these shapes, at any size of axis 0, can be joined along that axis and
 * their outputs cut apart again. True only where the build has proved that no row affects another.
 * `inputs` has an entry for each input of the engine; only ranks and shapes are read. */
PRECAST_CHECKED precast_status *precast_can_batch(const precast_engine *engine, const precast_tensor *inputs,
                                                  bool *can);

/* The names of an engine's counters, such as "builds" and "graph_replays"; NULL past the end. */
PRECAST_API const char *precast_counter_name(size_t index);
/* A counter's value over the engine and all its contexts; -1 for an unknown name. */
PRECAST_API int64_t precast_engine_counter(const precast_engine *engine, const char *name);

/* Reads shape text such as "ids:2x16,mask:2x16" into `inputs`, which has an entry for each input of
 * the engine. Sets the type, rank and shape of those that the text names, and leaves the rest alone. */
PRECAST_CHECKED precast_status *precast_parse_shapes(const precast_engine *engine, const char *text,
                                                     precast_tensor *inputs);

/* Makes up inputs from a seed, by the rules of docs/cli.md. `shapes` and `inputs` have an entry for each input of the
 * engine, and a shape with the rank -1 is left to those rules. Each NULL in `inputs` becomes a value for the caller to
 * release, but for an optional input with no shape. A failure changes none. */
PRECAST_CHECKED precast_status *precast_seed_inputs(const precast_engine *engine, const precast_tensor *shapes,
                                                    uint64_t seed, precast_value **inputs);

/* ---- Named weights --------------------------------------------------------------------------- */

/* An initializer that the model reads. The library owns these, and may add fields at the end. */
typedef struct precast_weight_info {
    const char *name;
    precast_tensor form; /* its type and shape */
    bool is_built_in;    /* only a new build can change it, as with a shape, or a scalar inside a kernel */
    bool is_default;     /* the model lists it as an input too; the option `weight_inputs` makes it one */
} precast_weight_info;

PRECAST_API size_t precast_engine_weight_count(const precast_engine *engine);
/* NULL past the end. */
PRECAST_API const precast_weight_info *precast_engine_weight(const precast_engine *engine, size_t index);

typedef struct precast_named_tensor {
    const char *name;
    precast_tensor tensor; /* on the host, or on the engine's GPU and completely written */
} precast_named_tensor;

/* New values for any of the weights: those of a file, if there is one, and then the tensors. */
typedef struct precast_weights {
    size_t size;
    const char *path; /* a safetensors file, or an ONNX file of the same graph; may be NULL */
    const precast_named_tensor *tensors;
    size_t count;
} precast_weights;

/* Swaps weights while other threads run. Each run sees all of the old ones or all of the new. Nothing is compiled,
 * timed or recorded again, and other engines keep theirs. The caller may free `weights` on return. After a failure the
 * engine has the old ones, whole; PRECAST_UNSUPPORTED means that only precast_engine_rebuild can take these values. */
PRECAST_CHECKED precast_status *precast_engine_update_weights(precast_engine *engine, const precast_weights *weights);
/* Opens a new engine from the engine's model, with the weights that it has now and `weights` over them. Either pointer
 * may be NULL; the options are then the engine's. PRECAST_UNSUPPORTED if the model is not to be had. */
PRECAST_CHECKED precast_status *precast_engine_rebuild(precast_engine *engine, const precast_weights *weights,
                                                       const precast_options *options, precast_engine **rebuilt);
/* Both of those read the model again, from its file. For an engine that was opened from memory, this lends the model's
 * bytes, before other threads have the engine. They must outlive it and those that are rebuilt from it. */
PRECAST_API void precast_engine_lend_model(precast_engine *engine, const void *bytes, size_t size);

/* ---- Graphs ---------------------------------------------------------------------------------- */

/* A model built node by node, with ONNX's operators and meanings: how a framework hands over its own. The
 * functions copy what they are given, unless they say otherwise. */
typedef struct precast_graph precast_graph;

PRECAST_CHECKED precast_status *precast_graph_create(precast_graph **graph);
/* A graph for an attribute of one of `parent`'s nodes. It may read the values around it, and `parent` owns it. */
PRECAST_CHECKED precast_status *precast_graph_create_nested(precast_graph *parent, precast_graph **graph);
PRECAST_API void precast_graph_free(precast_graph *graph);

/* These ignore a port's `type`. An output needs only its name. */
PRECAST_CHECKED precast_status *precast_graph_add_input(precast_graph *graph, const precast_port *port);
PRECAST_CHECKED precast_status *precast_graph_add_output(precast_graph *graph, const precast_port *port);
/* Says what the framework knows of a value: of one that a node makes, or of one in another part of its model.
 * Shape ranges may name it. */
PRECAST_CHECKED precast_status *precast_graph_describe(precast_graph *graph, const precast_port *port);
/* A host tensor. With `borrow` its elements are not copied, and must last as long as the graph. */
PRECAST_CHECKED precast_status *precast_graph_add_constant(precast_graph *graph, const char *name,
                                                           const precast_tensor *tensor, bool borrow);

typedef enum precast_attribute_kind {
    PRECAST_ATTRIBUTE_INT = 0,    /* int64_t */
    PRECAST_ATTRIBUTE_FLOAT = 1,  /* float */
    PRECAST_ATTRIBUTE_STRING = 2, /* precast_string */
    PRECAST_ATTRIBUTE_TENSOR = 3, /* precast_tensor; no lists */
    PRECAST_ATTRIBUTE_GRAPH = 4   /* a nested precast_graph, which is complete; no lists */
} precast_attribute_kind;

typedef struct precast_attribute {
    const char *name;
    precast_attribute_kind kind;
    bool is_list;
    size_t count; /* of a list */
    const void *values;
} precast_attribute;

typedef struct precast_node {
    size_t size;
    const char *name, *domain; /* either may be NULL */
    const char *op_type;
    int32_t opset;             /* of its domain */
    const char *const *inputs; /* "" for an omitted one */
    size_t input_count;
    const char *const *outputs;
    size_t output_count;
    const precast_attribute *attributes;
    size_t attribute_count;
} precast_node;

/* Nodes may come in any order. */
PRECAST_CHECKED precast_status *precast_graph_add_node(precast_graph *graph, const precast_node *node);

/* Divides the nodes between Precast and the framework. `parts` has an entry for each node, in the order in which
 * they were added: the number of its part, from 0, or -1 for a node that the framework should run. The parts are as
 * large as they can be if each is to run as one step. Only tensors with a type pass in and out of a part, and only
 * those with a rank pass in. A part with too little arithmetic to repay its copies is left out, unless it is the whole
 * graph. So are nodes that `exclude_ops` names. It builds nothing and touches no GPU. */
PRECAST_CHECKED precast_status *precast_graph_partition(precast_graph *graph, const precast_options *options,
                                                        int32_t *parts);
/* Why the last partition left a node to the framework; NULL if it did not. */
PRECAST_API const char *precast_graph_reason(const precast_graph *graph, size_t node);

/* As precast_engine_open. The caller may free the graph on return. */
PRECAST_CHECKED precast_status *precast_engine_open_graph(precast_graph *graph, const precast_options *options,
                                                          precast_engine **engine);

/* ---- Contexts -------------------------------------------------------------------------------- */

/* One caller's bindings, stream, working memory and graphs. Contexts share their engine's weights. */
typedef struct precast_context precast_context;

PRECAST_CHECKED precast_status *precast_context_create(precast_engine *engine, precast_context **context);
PRECAST_API void precast_context_free(precast_context *context);

/* Runs on the caller's CUstream from now on. NULL restores the context's own; pass CU_STREAM_LEGACY
 * for the default stream. */
PRECAST_CHECKED precast_status *precast_context_set_stream(precast_context *context, void *stream);

/* Bindings last until they are replaced, and the memory must stay valid for each run that uses it.
 * Device memory is used in place. A NULL tensor or value unbinds. */
PRECAST_CHECKED precast_status *precast_set_input(precast_context *context, size_t index, const precast_tensor *tensor);
PRECAST_CHECKED precast_status *precast_set_input_value(precast_context *context, size_t index, precast_value *value);

/* Has an output written to `capacity` bytes at `data` on `device`. With `data` NULL the context
 * provides the memory there. The default is the context's memory on the host. */
PRECAST_CHECKED precast_status *precast_set_output(precast_context *context, size_t index, void *data, size_t capacity,
                                                   int32_t device);

/* Runs one request and waits for it. */
PRECAST_CHECKED precast_status *precast_run(precast_context *context);
/* Returns once the work is in the stream and the outputs' shapes are known. It may be called inside
 * the caller's own stream capture if the model never needs the host. */
PRECAST_CHECKED precast_status *precast_enqueue(precast_context *context);
/* Waits for enqueued runs and reports an index that was out of range in them. If one has overflowed under
 * precision=fp16, this repeats it in float32 where that is safe, and otherwise fails: docs/precision.md. */
PRECAST_CHECKED precast_status *precast_wait(precast_context *context);
/* The same if a run has failed by now. Otherwise it returns at once, and the runs may go on. */
PRECAST_CHECKED precast_status *precast_poll(precast_context *context);
/* Makes the run in progress fail with PRECAST_CANCELLED at its next step. Any thread may call it. */
PRECAST_API void precast_cancel(precast_context *context);
/* A long run calls this on its own thread, between steps and about ten times a second. A status fails the run. It is
 * for languages that handle signals late. */
typedef precast_status *precast_heartbeat_fn(void *user);
PRECAST_CHECKED precast_status *precast_set_heartbeat(precast_context *context, precast_heartbeat_fn *heartbeat,
                                                      void *user);

/* A view of an output of the last run, valid until the next. */
PRECAST_CHECKED precast_status *precast_get_output(precast_context *context, size_t index, precast_tensor *tensor);
/* An output of the last run to keep: later runs leave it alone, unless it is in the caller's memory. */
PRECAST_CHECKED precast_status *precast_take_output(precast_context *context, size_t index, precast_value **value);

/* Records the graphs for inputs of these shapes ahead of traffic, running nothing. `inputs` has one
 * entry for each input of the engine; only ranks and shapes are read. */
PRECAST_CHECKED precast_status *precast_prepare(precast_context *context, const precast_tensor *inputs);
/* Gives back the context's working memory and graphs. */
PRECAST_CHECKED precast_status *precast_trim(precast_context *context);

/* ---- Generators ------------------------------------------------------------------------------ */

/* Generates tokens for many requests at once, on a thread of its own. Any thread may call these functions, until one
 * frees the generator. docs/generation.md has the design. */
typedef struct precast_generator precast_generator;

/* A 0 takes the default for the device. */
typedef struct precast_generator_setup {
    size_t size;
    int32_t max_sequences;   /* that run at one time; further requests wait */
    int32_t max_step_tokens; /* in one step; a longer prompt goes in chunks */
    int64_t cache_tokens;    /* the cache's room; by default from the free memory */
} precast_generator_setup;

/* `engine` is a decoder that was opened with the option `context_length`. The generator keeps it alive. `setup` may be
 * NULL. */
PRECAST_CHECKED precast_status *precast_generator_create(precast_engine *engine, const precast_generator_setup *setup,
                                                         precast_generator **generator);
/* Ends the requests that are left. */
PRECAST_API void precast_generator_free(precast_generator *generator);
/* Swaps the engine's weights once the requests so far have ended. Later ones wait, and get the new weights. After a
 * swap on the engine itself, requests under way keep their tokens and go on with the new weights. */
PRECAST_CHECKED precast_status *precast_generator_update_weights(precast_generator *generator,
                                                                 const precast_weights *weights);

#define PRECAST_MAX_TOP_LOGPROBS 20

/* Zeros, but for `size` and the prompt, ask for the most likely tokens up to the end of the context. */
typedef struct precast_request {
    size_t size;
    const int32_t *prompt;
    size_t prompt_length;
    int32_t max_new_tokens;
    const int32_t *end_tokens;
    size_t end_token_count;

    float temperature;
    int32_t top_k; /* applied before `top_p` */
    float top_p;
    bool has_seed; /* otherwise each request draws one */
    uint64_t seed;

    float repetition_penalty;                  /* a factor, for the prompt's and the generated tokens */
    float presence_penalty, frequency_penalty; /* terms, for the generated tokens */
    const int32_t *biased_tokens;
    const float *biases; /* added to their logits */
    size_t bias_count;

    bool logprobs;        /* of each chosen token, after penalties and biases, and before the temperature */
    int32_t top_logprobs; /* with `logprobs`: also of this many of the most likely */

    uint64_t cache_salt; /* only requests with the same one share the pages of a prefix */
} precast_request;

/* Copies the requests, and gives each an id. If one is invalid, none is added. */
PRECAST_CHECKED precast_status *precast_generator_add(precast_generator *generator, const precast_request *requests,
                                                      size_t count, int64_t *ids);
/* Ends a request after the step under way, and frees its pages. One that has ended is no error. */
PRECAST_CHECKED precast_status *precast_generator_cancel(precast_generator *generator, int64_t request);

typedef enum precast_finish {
    PRECAST_UNFINISHED = 0,
    PRECAST_FINISH_END_TOKEN = 1, /* this token is one of the request's end tokens */
    PRECAST_FINISH_LENGTH = 2,    /* of `max_new_tokens`, or of the context */
    PRECAST_FINISH_CANCELLED = 3,
    PRECAST_FINISH_FAILED = 4 /* precast_generator_failure says why */
} precast_finish;

typedef struct precast_token {
    int64_t request;
    int32_t id;            /* -1 in the notice that a request was cancelled or has failed */
    precast_finish finish; /* set in each request's last, and in no other */
    int32_t reused_tokens; /* of the prompt, that were in the cache already */
    float logprob;
    int32_t top_count;
    int32_t top_ids[PRECAST_MAX_TOP_LOGPROBS];
    float top_logprobs[PRECAST_MAX_TOP_LOGPROBS];
} precast_token;

/* Takes the oldest tokens of all requests, up to `capacity`. If there is none, it first waits for up to `seconds`. */
PRECAST_CHECKED precast_status *precast_generator_read(precast_generator *generator, double seconds,
                                                       precast_token *tokens, size_t capacity, size_t *count);
/* Why a request has failed, from the read that gave its notice until the next read; otherwise NULL. */
PRECAST_CHECKED precast_status *precast_generator_failure(precast_generator *generator, int64_t request);

/* As for an engine: "generated_tokens", "cache_tokens_in_use" and others. */
PRECAST_API const char *precast_generator_counter_name(size_t index);
PRECAST_API int64_t precast_generator_counter(precast_generator *generator, const char *name);

/* ---- Profiles -------------------------------------------------------------------------------- */

/* Runs the bound request as precast_run does, and times its steps by running their kernels again. On a
 * GPU a step's time is what it adds to the replay of its segment's graph. `*json`, for precast_free, is
 * {"device", "microseconds", "steps": [...]}, with the steps in the order in which they first ran; see
 * docs/running.md. */
PRECAST_CHECKED precast_status *precast_profile(precast_context *context, char **json);

/* ---- Explanations ---------------------------------------------------------------------------- */

typedef enum precast_explain_format {
    PRECAST_EXPLAIN_TEXT = 0,
    PRECAST_EXPLAIN_JSON = 1,
    PRECAST_EXPLAIN_HTML = 2
} precast_explain_format;

/* Describes placements, fusions, segments with their causes, tactics and memory; see docs/explain.md.
 * `profile` is NULL, or what precast_profile gave, to add each step's time. `*text` is for precast_free. */
PRECAST_CHECKED precast_status *precast_explain(const precast_engine *engine, const char *profile,
                                                precast_explain_format format, char **text);
/* The same for an engine file, without loading it. It also says whether the file would load here, and
 * why not. */
PRECAST_CHECKED precast_status *precast_explain_file(const char *path, const precast_options *options,
                                                     precast_explain_format format, char **text);

/* ---- Device memory and streams --------------------------------------------------------------- */

/* For clients that have no CUDA of their own. A device lasts as long as the process, and any thread
 * may use it. */
typedef struct precast_device precast_device;

/* `name` is "cuda" or "cuda:N". */
PRECAST_CHECKED precast_status *precast_device_open(const char *name, precast_device **device);
/* NULL for an engine on the CPU. */
PRECAST_API precast_device *precast_device_of(const precast_engine *engine);
PRECAST_API int32_t precast_device_ordinal(const precast_device *device);
PRECAST_API const char *precast_device_name(const precast_device *device);

/* A tensor on the device, with the type, the shape and a copy of the elements of `tensor`, which is on
 * the host or on that device. With `data` NULL the elements are zero. It waits for the copy. */
PRECAST_CHECKED precast_status *precast_device_create_tensor(precast_device *device, const precast_tensor *tensor,
                                                             precast_value **value);
/* Copies `size` bytes. Each side is on PRECAST_HOST or on the device's ordinal. The copy is enqueued on
 * `stream`; with NULL it goes on the default stream and is waited for. */
PRECAST_CHECKED precast_status *precast_device_copy(precast_device *device, void *to, int32_t to_device,
                                                    const void *from, int32_t from_device, size_t size, void *stream);

/* A CUstream that does not wait for the default stream. */
PRECAST_CHECKED precast_status *precast_stream_create(precast_device *device, void **stream);
PRECAST_API void precast_stream_free(precast_device *device, void *stream);
/* NULL is the default stream. */
PRECAST_CHECKED precast_status *precast_stream_wait(precast_device *device, void *stream);
/* Waits for every stream of the device, also those of other frameworks. None of those may be in a stream capture. */
PRECAST_CHECKED precast_status *precast_device_wait(precast_device *device);
/* The CUstream on which the context runs; NULL on the CPU. */
PRECAST_API void *precast_context_stream(const precast_context *context);

/* ---- Hooks ----------------------------------------------------------------------------------- */

typedef enum precast_hook_point { PRECAST_HOOK_INPUT = 0, PRECAST_HOOK_OUTPUT = 1 } precast_hook_point;

/* Gets a host copy of a tensor in the model's type and layout, valid during the call. A status other
 * than NULL fails the run. */
typedef precast_status *precast_hook_fn(void *user, const char *node, const char *op_type, const char *tensor_name,
                                        const precast_tensor *tensor);

/* Replaces the hook at `point`; NULL removes it. With `name_count` 0 it sees every visible tensor:
 * those at step boundaries and those that the `visible` option keeps. */
PRECAST_CHECKED precast_status *precast_set_hook(precast_context *context, precast_hook_point point,
                                                 precast_hook_fn *hook, void *user, const char *const *names,
                                                 size_t name_count);

/* ---- Shape ranges ---------------------------------------------------------------------------- */

typedef struct precast_ranges precast_ranges;

typedef enum precast_ranges_format {
    PRECAST_RANGES_JSON = 0,        /* Precast's range file */
    PRECAST_RANGES_PADDLE = 1,      /* shape_range_info.pbtxt */
    PRECAST_RANGES_TRTEXEC = 2,     /* --minShapes=... --optShapes=... --maxShapes=... */
    PRECAST_RANGES_ONNXRUNTIME = 3, /* a JSON object of the three trt_profile_*_shapes options */
    PRECAST_RANGES_TABLE = 4        /* for people, with histograms; it cannot be read back */
} precast_ranges_format;

/* Starts empty. */
PRECAST_CHECKED precast_status *precast_ranges_create(precast_ranges **ranges);
PRECAST_API void precast_ranges_free(precast_ranges *ranges);
/* Merges in a file in any of the formats, which it tells apart by content. */
PRECAST_CHECKED precast_status *precast_ranges_add_file(precast_ranges *ranges, const char *path);
/* Merges in shape text. Any of the three may be NULL. */
PRECAST_CHECKED precast_status *precast_ranges_add_shapes(precast_ranges *ranges, const char *min, const char *opt,
                                                          const char *max);
/* `*text` is for precast_free. */
PRECAST_CHECKED precast_status *precast_ranges_print(const precast_ranges *ranges, precast_ranges_format format,
                                                     char **text);
/* Writes a file, whole or not at all. */
PRECAST_CHECKED precast_status *precast_ranges_save(const precast_ranges *ranges, precast_ranges_format format,
                                                    const char *path);

/* ---- Capture, replay, check and reduce ------------------------------------------------------- */

/* docs/debugging.md shows these at work, and describes the JSON objects, which are for precast_free. */

/* Captures every engine of the process from now on, as the `capture` options of `options` say. An engine
 * that is already open joins at its next run. It replaces an earlier start. */
PRECAST_CHECKED precast_status *precast_capture_start(const precast_options *options);
PRECAST_API void precast_capture_stop(void);

/* Gets one line for people, before the work that it announces starts. */
typedef void precast_note_fn(void *user, const char *line);

typedef struct precast_replay_setup {
    size_t size;
    int engine;         /* its number in the capture; 0 for all */
    bool list;          /* only describe the engines */
    bool trust;         /* load captured engine files, which hold machine code */
    double tolerance;   /* relative error where bits may differ; 0 for one that suits the precision */
    const char *output; /* where to write the engine file; may be NULL */
    precast_note_fn *note;
    void *user;
} precast_replay_setup;

/* Rebuilds a capture's engines, runs their requests and compares. Whatever is set in `options` replaces
 * the recorded option. Results that differ are no failure: the member "agrees" is then false. */
PRECAST_CHECKED precast_status *precast_replay(const char *folder, const precast_options *options,
                                               const precast_replay_setup *setup, char **json);

/* Runs the bound request as precast_run does, and compares it with the ONNX model at `path`, evaluated node
 * by node in float32. `tolerance` is as in a replay. The member "agrees" holds the verdict. */
PRECAST_CHECKED precast_status *precast_check(precast_context *context, const char *path, double tolerance,
                                              char **json);

/* A model with inputs for it, valid during a callback. */
typedef struct precast_case {
    size_t size;
    const void *model; /* ONNX */
    size_t model_size;
    size_t input_count;
    const char *const *input_names;
    const precast_tensor *inputs;
    const char *option, *value; /* one option to set differently, or NULL */
} precast_case;

typedef struct precast_reduce_setup {
    size_t size;
    int engine, request; /* their numbers in a capture; 0 for the first that failed, or else the first */
    /* For a model. Inputs that are not given are seeded, in the sizes that the shape text `shapes` gives. Unnamed
     * inputs go by position, and other numeric types are converted. */
    size_t input_count;
    const char *const *input_names;
    const precast_tensor *inputs;
    const char *shapes;
    double tolerance; /* as in a replay */
    double seconds;   /* after which a trial counts as hung; 0 for ten minutes */
    /* Decides whether a trial fails, in place of Precast's own verdict; may be NULL. */
    precast_status *(*judge)(void *user, const precast_case *trial, bool *fails);
    /* Gets the smallest case that fails. */
    precast_status *(*keep)(void *user, const precast_case *smallest);
    precast_note_fn *note;
    void *user;
} precast_reduce_setup;

/* Shrinks the model at `path`, or one in the capture there, for as long as it fails in the same way. Each
 * trial runs in a forked child, so the process must have one thread and must not have used a GPU. */
PRECAST_CHECKED precast_status *precast_reduce(const char *path, const precast_options *options,
                                               const precast_reduce_setup *setup, char **json);

/* ---- Quantising ------------------------------------------------------------------------------ */

typedef struct precast_quantize_setup {
    size_t size;
    precast_dtype to; /* PRECAST_FLOAT16, PRECAST_INT8, PRECAST_FLOAT8_E4M3FN or PRECAST_INT4 */
    const char *output;
    /* Each is one request. Unnamed inputs go by position, and other numeric types are converted. */
    size_t sample_count;
    const precast_tensors *const *samples;
    const char *const *sample_names; /* for messages; may be NULL */
    const char *table;               /* the path of TensorRT's or ONNX Runtime's calibration table; may be NULL */
    double max_error;                /* the greatest relative error of an output on a sample; 0 for no budget */
} precast_quantize_setup;

/* Writes the ONNX model at `path` in a narrower type; a failure leaves the output as it was. The 8-bit types need
 * samples or a table. The options' progress function is called, and `device` says where the samples run: on the CPU
 * unless it names a GPU. docs/quantisation.md describes the report, `*json`, which is for precast_free. */
PRECAST_CHECKED precast_status *precast_quantize(const char *path, const precast_options *options,
                                                 const precast_quantize_setup *setup, char **json);

/* ---- The cache and the machine --------------------------------------------------------------- */

/* Each of these works on the cache that `options` names, which may be NULL, and gives a JSON object
 * for precast_free. docs/deployment.md describes the members. */

/* The engines, most recently used first, and the totals of kernels and timings. */
PRECAST_CHECKED precast_status *precast_cache_list(const precast_options *options, char **json);
/* Checks every byte of every entry. With `repair` it removes the damaged ones. */
PRECAST_CHECKED precast_status *precast_cache_verify(const precast_options *options, bool repair, char **json);
/* Whether the model at `path` would hit, and otherwise how the nearest entry differs. Builds nothing. */
PRECAST_CHECKED precast_status *precast_cache_why(const char *path, const precast_options *options, char **json);
/* Removes what killed builds left, then the least recently used entries until `cache_limit` holds. */
PRECAST_CHECKED precast_status *precast_cache_prune(const precast_options *options, char **json);
/* Writes the cache's timings to a file, and adds those of such a file that the cache lacks. */
PRECAST_CHECKED precast_status *precast_timings_export(const precast_options *options, const char *path, char **json);
PRECAST_CHECKED precast_status *precast_timings_merge(const precast_options *options, const char *path, char **json);

/* What was found on this machine and what is missing: {"version", "checks": [{"name", "found",
 * "detail", "advice"}]}. `advice` says how to get a missing thing, and is otherwise absent. */
PRECAST_CHECKED precast_status *precast_doctor(const precast_options *options, char **json);

#ifdef __cplusplus
}
#endif
#endif
