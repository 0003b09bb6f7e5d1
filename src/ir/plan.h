/* A plan: the tensors, symbols and steps of a model. Lowering makes one step for each primitive,
 * passes rewrite them, a back end adds tactics, and the engine file stores the result.
 *
 * Each tensor is dense and row-major, and one step writes all of it, until the last passes let several share a
 * buffer (`in_parts`), or leave unread gaps after its rows. Steps run in their block's order.
 * A nested block may use the tensors and symbols of the blocks around it.
 *
 * Until a step is *flattened* it reaches tensors through PC_READ and stores with an index for each
 * axis; after that through PC_LOAD and with one offset. Back ends take flattened steps only.
 * Engine files store the numbers of the enums here: append, never renumber. */
#ifndef PC_IR_PLAN_H
#define PC_IR_PLAN_H

#include "base/file.h"
#include "ir/expr.h"

typedef struct pc_shape {
    int rank;
    pc_expr dims[PRECAST_MAX_RANK];
} pc_shape;

/* A position in a tensor or a domain. */
typedef struct pc_index {
    pc_expr at[PRECAST_MAX_RANK];
} pc_index;

#define PC_INDEX(...) ((pc_index){{__VA_ARGS__}})

typedef PC_VEC(int) pc_ints;

/* ---- Tensors ---- */

typedef enum pc_storage {
    PC_LOCAL = 0,    /* lives inside one segment, at a planned offset in the arena */
    PC_LASTING = 1,  /* outlives its segment, or is an output: kernels find it through the block */
    PC_INPUT = 2,    /* the caller's; also found through the block */
    PC_CONSTANT = 3, /* `data` holds it */
    PC_BOXED = 4     /* a host precast_value with no planned shape: strings, sequences, unknown ranks */
} pc_storage;

typedef enum pc_place { PC_ON_HOST = 0, PC_ON_DEVICE = 1 } pc_place;

typedef struct pc_tensor {
    int id; /* its index in the plan */
    precast_dtype dtype;
    pc_shape shape;
    pc_storage storage; /* lowering makes every computed tensor PC_LOCAL; scheduling decides */
    /* Whose memory holds it. A run puts an input there, and an output where the caller wants it. In a
     * plan for the CPU all is on the host. */
    pc_place place;
    const void *data;
    const char *name;          /* set while it is exactly that ONNX value, but for precision; otherwise NULL */
    precast_dtype model_dtype; /* the type before the precision pass */
    bool pinned;               /* passes keep it in memory, with its shape and name */
    /* If not 0 it is float16, and a finite value that a store finds too large sets the run's overflow flag to this:
     * 1 + a node. */
    int overflow_blame;
    bool may_underflow; /* a float32 input that needs the wide plan when all its values are tiny */
    /* Several steps of one segment write it, each some of its elements. A reader sees what those before it wrote. */
    bool in_parts;
    /* An output that starts as a copy of this input, which nothing else reads. Where the caller binds both to one
     * address and their sizes are equal, it lies there and the plan skips the copy; see `is_apart`. */
    struct pc_tensor *updates;
    /* Of a constant that follows from named weights (ir/preparation.h). During a build `data` is then NULL. */
    struct pc_weight *weight;
} pc_tensor;

typedef PC_VEC(pc_tensor *) pc_tensors;

/* ---- Steps ---- */

/* Each has a descriptor in ir/kinds.c. */
typedef enum pc_step_kind {
    /* Kernels. */
    PC_STEP_MAP = 0,
    PC_STEP_MATMUL = 1,
    PC_STEP_CONV = 2,
    PC_STEP_ATTENTION = 3,
    PC_STEP_SCATTER = 4,
    PC_STEP_SCAN = 5,
    PC_STEP_SORT = 6,
    PC_STEP_COMPACT = 7,
    PC_STEP_NMS = 8,
    PC_STEP_RECURRENT = 9,
    PC_STEP_TREES = 10,
    PC_STEP_CUTOFF = 11,
    /* Steps that the host directs. */
    PC_STEP_FETCH = 16,
    PC_STEP_REQUIRE = 17,
    PC_STEP_COPY = 18,
    PC_STEP_IF = 19,
    PC_STEP_LOOP = 20,
    PC_STEP_LATE = 21,
    PC_STEP_CUSTOM = 22
} pc_step_kind;

/* At each point of its step's domain where `guard` holds, writes `value`, of the tensor's class. */
typedef struct pc_store {
    pc_tensor *tensor;
    pc_expr index[PRECAST_MAX_RANK]; /* before flattening */
    pc_expr offset;                  /* after */
    pc_expr value, guard;
} pc_store;

typedef struct pc_step pc_step;

typedef struct pc_block {
    PC_VEC(pc_step *) steps;
    pc_tensors results; /* any tensors in scope, constants and repeats included */
} pc_block;

/* The variables of matmul and conv steps, and of attention steps. */
enum { PC_VAR_BATCH = 0, PC_VAR_ROW = 1, PC_VAR_COLUMN = 2, PC_VAR_DEPTH = 3 };
enum { PC_VAR_HEAD = 1, PC_VAR_QUERY = 2, PC_VAR_CHANNEL = 3, PC_VAR_KEY = 4, PC_VAR_FEATURE = 5 };
enum { PC_VAR_PAGE = 6, PC_VAR_RUN = 7 };

/* An *operand* of a matmul or attention step is one unguarded tensor element. Its offset is linear
 * (pc_linear) in the operand's two matrix variables, with dims for strides; the batch and head
 * variables may enter in any way.
 *
 * The two operands of a matmul or conv are of one class, and may differ in dtype: float32 meets
 * float16, and uint8 meets int8. Where both are 8-bit codes, ACC is the sum of the products of the bare
 * codes, and their scales and zero points are part of the stores. Kernels may let a sum of 8-bit
 * integers wrap at 32 bits, so the stores use no more of it. */

/* Domain [batch, rows, columns]. ACC is the sum over depth of a(batch, row, depth) *
 * b(batch, depth, column), in the class of `a`.
 *
 * With `code`, the weights are *packed*: `a` is floating, and in place of b stands (code - zero) * scale.
 * The codes lie as [columns, depth], and each column's fill a multiple of 16 bytes. `b` is the byte
 * that holds a code; 4-bit codes come two to a byte, the first in its low half. */
typedef struct pc_matmul {
    pc_expr a, b, depth;
    precast_dtype code; /* none, uint4, int8, uint8, float8_e4m3fn or float8_e5m2 */
    int64_t block;      /* so many codes along the depth share a scale and a zero: a multiple of 16 */
    /* Elements of tensors that lie as [columns, blocks]; NULL for 1 and 0. `zero` may be a PC_F32 constant. */
    pc_expr scale, zero;
    bool spelled_out; /* the model has it as a Mul and a sum. Only a build knows */
    bool exact;       /* no precision setting rounds its float32 operands. Only a build knows */
} pc_matmul;

enum { PC_MAX_SPATIAL_AXES = 3 };

/* Domain [1, images * output pixels, output channels], with ACC the convolution there. inputs[0] is
 * [images, spatial..., channels] and inputs[1] is [output channels, kernel..., channels / groups]. */
typedef struct pc_conv {
    int rank; /* spatial axes, at least one */
    int64_t groups, strides[PC_MAX_SPATIAL_AXES], dilations[PC_MAX_SPATIAL_AXES];
    pc_expr pads[PC_MAX_SPATIAL_AXES]; /* before each axis */
    pc_expr output[PC_MAX_SPATIAL_AXES];
    bool hides_infinities; /* no output can tell whether ACC is infinite or NaN. Only a build knows */
} pc_conv;

/* Domain [batch, heads, queries, channels]. ACC in `score` is the sum over features of
 * q(batch, head, query, feature) * k(batch, head, key, feature), and `score` scales and masks it. ACC
 * in the stores is the sum over keys of softmax(score) * v(batch, head, key, channel). The counts of
 * features and channels are constants. */
typedef struct pc_attention {
    pc_expr q, k, v, score, keys, features;
    int64_t group;        /* this many consecutive heads share k and v */
    bool zero_empty_rows; /* a row whose scores are all -inf gives 0, not NaN */
    bool zero_nan_rows;   /* so does any other row whose weights are NaN; only with `zero_empty_rows` */

    /* The rest may be NULL, and may read tensors. */

    /* Over batch and query: a query sees the keys from `first_key` to before `end_key`, both clamped to [0, keys].
     * The others take no part, whatever they and their values hold, and with none the result is 0. So work follows
     * these and not `keys`. */
    pc_expr first_key, end_key;
    pc_expr sink; /* over head: one more score in each softmax, whose weight goes to no value */

    /* With `page`, the batch is 1 and the cache is in pages. The key variable of `k` and `v` then counts its rows,
     * and that of `score` a sequence's keys. Key n is in row page(query, n / page_size) * page_size + n % page_size;
     * `page` is over query and PC_VAR_PAGE, and stays inside the cache for any of their values. */
    pc_expr page;
    int64_t page_size;
    /* The queries come in `runs` runs (a dim), of which any may be empty. Run i goes from run_start(i) to before
     * run_start(i + 1), over PC_VAR_RUN; the first starts at 0 and the last ends with the queries. Those of a run
     * have the same pages, and ends that do not fall. Tables that break this may give wrong values, but a kernel
     * must clamp so that it stays inside its tensors. */
    pc_expr runs, run_start;
    /* Only in a build: what a map just before appends for a query is that query's last key, and no other run sees it.
     */
    bool new_rows_are_private;
} pc_attention;

/* outputs[0] is a copy of inputs[0], to which stores[0] is then applied over the domain as if in
 * row-major order: with `combine` PC_CONST the last write wins, otherwise the old and new values are
 * joined by PC_ADD, PC_MUL, PC_MINIMUM or PC_MAXIMUM. */
typedef struct pc_scatter {
    pc_op combine;
    /* Only in a build. */
    bool distinct; /* no element is written twice */
    bool
        spare_is_unspecified; /* inputs[0] is a cache with zeros in its spare room, which may keep its values instead */
} pc_scatter;

/* inputs[0] and outputs[0] are [outer, length, inner]: the running PC_ADD or PC_MUL along the middle. */
typedef struct pc_scan {
    pc_op combine;
} pc_scan;

/* inputs[0] is [rows, length]; outputs[0] is int64 [rows, k], k <= length: the positions of the first
 * k in order. Ties go to the lower position, and NaN is the greatest value. */
typedef struct pc_sort {
    bool descending;
} pc_sort;

/* PC_STEP_COMPACT: inputs[0] is bool [n]. outputs[0] is int64 [n] and starts with the positions of
 * the true elements, the rest unspecified; outputs[1] is int64 [1], their count.
 *
 * PC_STEP_NMS: inputs are the boxes, float32 [groups, n, 4] as (low y, low x, high y, high x), best
 * first; int64 [groups], how many of each group take part; int64 [1], the most to keep in a group; and
 * float32 [1], the overlap above which a box is suppressed. outputs[0] is bool [groups, n]: kept.
 * With a fifth input, int32 [groups, n], a box suppresses only those that have its label.
 *
 * PC_STEP_TREES: inputs, all int32 or all int64, are keys [rows, columns], nodes [n, 4] and roots [trees]. A node is
 * (column, bound, next if the row's key there is at most the bound, next otherwise). A root or a next is a node, always
 * an earlier one, or else ~leaf. outputs[0] is int32 [rows, trees]: the leaf that each row reaches in each tree.
 *
 * PC_STEP_CUTOFF: inputs are the scores, [at least rows, length], and float32 [rows, 3]: a temperature, top-k and
 * top-p. outputs[0] is float32 [rows]: the least score that is among the k greatest, and among the fewest of those
 * whose softmax comes to p. A k below 1 or a p of 1 limits nothing, and with no limit or temperature it is -inf.
 *
 * PC_STEP_COPY: outputs[0] is inputs[0] in the other place. */

/* The cells of RNN, GRU and LSTM, with their gates in ONNX's order and their usual activations. */
typedef enum pc_cell { PC_CELL_TANH, PC_CELL_RELU, PC_CELL_GRU, PC_CELL_GRU_RESET_FIRST, PC_CELL_LSTM } pc_cell;

/* The inputs of a recurrent step. All are float32 unless this says otherwise, and the hidden size is a constant. */
enum {
    PC_RECURRENT_SUMS,    /* [steps, batch, directions, gates * hidden]: all that does not depend on the state */
    PC_RECURRENT_WEIGHTS, /* [directions, gates * hidden, hidden padded with zeros to a multiple of 32]; may be 16-bit
                           */
    PC_RECURRENT_BIASES,  /* [directions, hidden]: for PC_CELL_GRU, added to the product that is reset */
    PC_RECURRENT_STATES,  /* [2 for an LSTM or else 1, directions, batch, hidden] */
    PC_RECURRENT_LENGTHS  /* int64 [batch], from 0 to the steps; may be left out */
};

/* One layer. outputs[0] is [steps, batch, directions, hidden], with zeros past each row's length, and outputs[1] holds
 * the last states. A second direction runs backwards. */
typedef struct pc_recurrent {
    int64_t cell; /* a pc_cell */
    bool reverse; /* so does the first */
} pc_recurrent;

/* Defines symbols[i] as element offsets[i] of inputs[i], waiting for the device if need be. */
typedef struct pc_fetch {
    pc_ints offsets;
} pc_fetch;

/* Fails the run with `code` unless the host condition holds. Each "{}" in the message stands for the
 * next of `values`. The run adds the node, and the inputs whose sizes the condition uses. */
typedef struct pc_require {
    pc_expr condition;
    precast_code code;
    const char *message;
    pc_exprs values;
} pc_require;

/* The remaining kinds *bind* their outputs and a loop's parameters: wherever such a tensor has, as a
 * dim, one of the step's own `symbols`, the run sets that symbol from the actual shape. */

/* outputs[i] becomes results[i] of the branch that the host condition picks. */
typedef struct pc_if {
    pc_expr condition;
    pc_block then, otherwise;
} pc_if;

/* Runs the body up to `limit` times: the first time if `enter` holds, and again while `again`, which
 * may use symbols of the body, holds at its end. parameters[i] starts as inputs[i] and then takes
 * results[i]; outputs[i] is its last value. Each further result is stacked on a new first axis of the
 * output at its position. With no iteration, such an output's bound dims are 0. */
typedef struct pc_loop {
    pc_expr limit, enter, again;
    pc_expr iteration; /* a symbol, from 0 */
    pc_tensors parameters;
    pc_block body;
} pc_loop;

/* Evaluates `model`, the ONNX bytes of a graph whose inputs and outputs are the step's, on host
 * values. Any of them may be PC_BOXED. */
typedef struct pc_late {
    pc_bytes model;
} pc_late;

/* Calls a precast_custom_op. An omitted input is NULL. */
typedef struct pc_custom {
    const char *domain, *name, *attributes;
    bool capturable;
} pc_custom;

struct pc_step {
    pc_step_kind kind;
    pc_ints nodes; /* the ONNX nodes whose work it does, ascending */

    /* Map, matmul, conv, attention and scatter steps make their stores at every point of a domain,
     * in which variable i is pc_var(i, domain.dims[i]). Only a scatter writes an element twice. A
     * map's values may hold reductions; the stores of the others may not. */
    pc_shape domain;
    PC_VEC(pc_store) stores;

    pc_tensors inputs, outputs; /* those that the kind names by position, not those in expressions */
    pc_exprs symbols;           /* those that it defines */

    union {
        pc_matmul matmul;
        pc_conv conv;
        pc_attention attention;
        pc_scatter scatter;
        pc_scan scan;
        pc_sort sort;
        pc_recurrent recurrent;
        pc_fetch fetch;
        pc_require require;
        pc_if branch;
        pc_loop loop;
        pc_late late;
        pc_custom custom;
    };

    /* Set by the build. */
    const char *label;        /* the fused kind that `explain` prints, such as "layer_norm"; may be NULL */
    const char *float_reason; /* why a product of quantised tensors runs in floats; may be NULL */
    pc_place place;
    const char *place_reason;
    /* Neighbouring kernel steps with one number form a segment. Each host-directed step is a segment
     * of its own. Numbers are unique in the plan. */
    int segment;
    const char *split_reason;           /* on a segment's first step: why it starts here */
    bool direct;                        /* never recorded in a graph */
    PC_VEC(struct pc_tactic *) tactics; /* ir/tactic.h; a run takes the first whose guard holds */
};

/* ---- The plan ---- */

/* These bits of a run's seed count the engine's runs, from 0. */
#define PC_RUN_NUMBER_MASK (((int64_t)1 << 32) - 1)

typedef struct pc_symbol_info {
    pc_expr expr;
    const char *name; /* for people: "input_ids[1]", or the node that makes it */
    int input, axis;  /* where a request gives it; both -1 if a step or the run defines it */
    bool is_seed;     /* each run draws it, for random operators */
    bool is_apart;    /* 0 in a run whose outputs with `updates` are all bound onto those inputs, otherwise 1 */
} pc_symbol_info;

/* An ONNX node, for messages, hooks and `explain`. */
typedef struct pc_node_info {
    const char *name, *op_type;
    pc_strings inputs, outputs; /* "" for an omitted one */
} pc_node_info;

typedef struct pc_plan {
    pc_arena *arena;
    pc_pool *pool;
    pc_tensors tensors;
    PC_VEC(pc_symbol_info) symbols;
    PC_VEC(pc_node_info) nodes;

    /* One for each input of the model. A plan serves a request if, with its symbols taken from the
     * request, these have the request's shapes and `assumption` holds. An engine's last plan assumes
     * nothing and has a symbol for each dynamic axis. */
    pc_tensors inputs;
    pc_expr assumption;
    pc_block main; /* its results are the model's outputs */
    bool tf32;     /* float32 products may round their operands to TF32 */
    bool wide;     /* it narrows nothing but weights, and serves every request once another plan has overflowed */
} pc_plan;

pc_plan *pc_plan_create(pc_arena *arena);
pc_tensor *pc_plan_tensor(pc_plan *plan, precast_dtype dtype, const pc_shape *shape);
/* `data` is borrowed. */
pc_tensor *pc_plan_constant(pc_plan *plan, precast_dtype dtype, const pc_shape *shape, const void *data);
/* A symbol for a step to define. Sizes have the bounds 0 and PC_MAX_DIM. */
pc_expr pc_plan_symbol(pc_plan *plan, const char *name, pc_class type, int64_t lo, int64_t hi);

/* What it means that a PC_CHECKED of this node has failed. */
const char *pc_check_failure(const pc_plan *plan, int node);

/* ---- Shapes and indices ---- */

#define PC_SHAPE(...)                                                                                                  \
    ((pc_shape){.rank = (int)(sizeof((pc_expr[]){__VA_ARGS__}) / sizeof(pc_expr)), .dims = {__VA_ARGS__}})

pc_shape pc_static_shape(pc_pool *pool, int rank, const int64_t *sizes);
bool pc_shape_equal(const pc_shape *a, const pc_shape *b);
bool pc_shape_is_static(const pc_shape *shape);
/* The product of dims [from, to), and of all. */
pc_expr pc_shape_product(pc_pool *pool, const pc_shape *shape, int from, int to);
pc_expr pc_shape_elements(pc_pool *pool, const pc_shape *shape);
/* Row-major offset from indices, and back. */
pc_expr pc_ravel(pc_pool *pool, const pc_shape *shape, const pc_expr *index);
void pc_unravel(const pc_shape *shape, pc_expr offset, pc_expr *index);
/* Fills index[i] with variable i of a domain. */
void pc_domain_vars(const pc_shape *domain, pc_expr *index);

/* An element of a tensor. That of a constant at a constant index is a constant. */
pc_expr pc_read(pc_plan *plan, const pc_tensor *tensor, const pc_expr *index);
pc_expr pc_read_if(pc_plan *plan, const pc_tensor *tensor, const pc_expr *index, pc_expr guard);
pc_expr pc_load(pc_plan *plan, const pc_tensor *tensor, pc_expr offset, pc_expr guard);
/* The tensor of a PC_READ or PC_LOAD. */
static inline pc_tensor *pc_tensor_of(const pc_plan *plan, pc_expr access) {
    return plan->tensors.items[access->value.i];
}

/* ---- Making and reading steps ---- */

/* A step in no block. */
pc_step *pc_step_create(pc_plan *plan, pc_step_kind kind);
/* A copy that shares nothing mutable but nested blocks and tactics. */
pc_step *pc_step_clone(pc_plan *plan, const pc_step *step);
/* Adds an unguarded store. */
void pc_step_store(pc_plan *plan, pc_step *step, pc_tensor *tensor, const pc_expr *index, pc_expr value);

static inline bool pc_is_kernel(const pc_step *step) {
    return step->kind < PC_STEP_FETCH;
}

static inline bool pc_has_packed_weights(const pc_step *step) {
    return step->kind == PC_STEP_MATMUL && step->matmul.code;
}

static inline int pc_gates_of(const pc_step *recurrent) {
    return recurrent->recurrent.cell == PC_CELL_LSTM ? 4 : recurrent->recurrent.cell >= PC_CELL_GRU ? 3 : 1;
}

const char *pc_step_kind_name(pc_step_kind kind);
/* The step's nested blocks; returns how many. */
int pc_step_blocks(const pc_step *step, pc_block *blocks[2]);
/* Calls `visit` with the address of each expression in the step itself, its domain's dims included. */
void pc_step_exprs(pc_step *step, void (*visit)(void *user, pc_expr *slot), void *user);
/* The distinct tensors that a step reads, and that it writes. The reads of an if or a loop include
 * whatever its blocks take from outside. The lists are in `arena`. */
pc_tensors pc_step_reads(pc_arena *arena, const pc_plan *plan, const pc_step *step);
pc_tensors pc_step_writes(pc_arena *arena, const pc_step *step);
/* The most tensors that one map should read: each takes several of a kernel's few hundred arguments. */
#define PC_MAX_SOURCES 64
/* About how many terms a kernel step computes, at the greatest sizes that its dims allow. */
double pc_step_terms(const pc_step *step);
/* The most terms that a build spends to fold a constant. */
#define PC_MAX_FOLDED_OPERATIONS 4e9

/* Turns reads into loads and indices into offsets, in place; not in nested blocks. */
void pc_step_flatten(pc_plan *plan, pc_step *step);
/* A flattened matmul, conv or attention step as a map with reductions: its definition, and the
 * fallback for types that have no kernel of their own. */
pc_step *pc_step_as_map(pc_plan *plan, const pc_step *step);

/* ---- Text ---- */

void pc_print_step(pc_text *text, const pc_plan *plan, const pc_step *step, int indent);
void pc_print_plan(pc_text *text, const pc_plan *plan);

#endif
