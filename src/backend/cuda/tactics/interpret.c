/* A step of the weights' preparation as instructions for kernels/interpret.cu. */
#include "backend/cuda/codegen/writer.h"

enum {
    WARP = 32,
    TENSORS = 16,
    SHARED_BYTES = 48 << 10,
    MOST_REGISTERS = SHARED_BYTES / WARP / 8,
    MOST_INSTRUCTIONS = 4096,
    FEW_POINTS = 1 << 16, /* below this, a warp shares each point's reductions */
    BLOCKS_FOR_EACH_MULTIPROCESSOR = 16
};

/* clang-format off */
#define OPERATIONS(X)                                                                                                  \
    X(COPY) X(LOAD) X(STORE) X(REPEAT) X(EXCHANGE) X(SELECT) X(TO_REAL) X(TO_SINGLE) X(TRUNCATE)                       \
    X(ADD) X(MULTIPLY) X(DIVIDE) X(REMAINDER) X(LEAST) X(GREATEST) X(ABSOLUTE) X(EQUAL) X(LESS)                        \
    X(NOT) X(AND) X(OR) X(XOR) X(SHIFT_LEFT) X(SHIFT_RIGHT)                                                            \
    X(REAL_ADD) X(REAL_SUBTRACT) X(REAL_MULTIPLY) X(REAL_DIVIDE) X(REAL_LEAST) X(REAL_GREATEST) X(REAL_ABSOLUTE)       \
    X(REAL_EQUAL) X(REAL_LESS) X(REAL_AT_MOST) X(REAL_NEGATE) X(REAL_FLOOR) X(REAL_CEIL) X(REAL_ROUND) X(REAL_ROOT)
#define ENUMERATE(name) name,
#define QUOTE(name) #name,
typedef enum operation { OPERATIONS(ENUMERATE) } operation;
static const char *const operation_names[] = {OPERATIONS(QUOTE)};

/* For integers and for floats. COPY stands for none. */
static const operation operations[PC_OP_COUNT][2] = {
    [PC_SELECT] = {SELECT, SELECT}, [PC_NOT] = {NOT}, [PC_NEG] = {COPY, REAL_NEGATE},
    [PC_ABS] = {ABSOLUTE, REAL_ABSOLUTE}, [PC_FLOOR] = {COPY, REAL_FLOOR}, [PC_CEIL] = {COPY, REAL_CEIL},
    [PC_RINT] = {COPY, REAL_ROUND}, [PC_SQRT] = {COPY, REAL_ROOT}, [PC_ADD] = {ADD, REAL_ADD},
    [PC_SUB] = {COPY, REAL_SUBTRACT}, [PC_MUL] = {MULTIPLY, REAL_MULTIPLY}, [PC_DIV] = {DIVIDE, REAL_DIVIDE},
    [PC_MOD] = {REMAINDER}, [PC_MINIMUM] = {LEAST, REAL_LEAST}, [PC_MAXIMUM] = {GREATEST, REAL_GREATEST},
    [PC_EQ] = {EQUAL, REAL_EQUAL}, [PC_LT] = {LESS, REAL_LESS}, [PC_LE] = {COPY, REAL_AT_MOST}, [PC_AND] = {AND},
    [PC_OR] = {OR}, [PC_XOR] = {XOR}, [PC_SHL] = {SHIFT_LEFT}, [PC_SHR] = {SHIFT_RIGHT}};
/* clang-format on */

typedef struct instruction {
    uint8_t operation, encode, decode, single, to, a, b, c;
    int64_t value;
} instruction;

/* The nodes that registers hold, in a loop or outside any. */
typedef struct scope {
    struct scope *outer;
    pc_table registers; /* by a node's id */
    uint64_t vars;
} scope;

typedef struct assembler {
    pc_plan *plan;
    pc_arena *arena;
    PC_VEC(instruction) constants, code;
    pc_tensors tensors;
    pc_table constant_registers; /* by value */
    scope *scope;
    int registers; /* 0 holds the thread's number */
    int lanes;     /* of one point */
    bool possible;
} assembler;

static uint8_t new_register(assembler *a) {
    a->possible &= a->registers < MOST_REGISTERS;
    return a->possible ? (uint8_t)a->registers++ : 0;
}

static uint8_t emit_to(assembler *a, uint8_t to, instruction made) {
    made.to = to;
    a->possible &= a->code.count < MOST_INSTRUCTIONS;
    PC_PUSH(a->arena, a->code, made);
    return to;
}

static uint8_t emit(assembler *a, instruction made) {
    return emit_to(a, new_register(a), made);
}

static uint8_t constant(assembler *a, int64_t bits) {
    const uint8_t *known = pc_table_get(&a->constant_registers, &bits, sizeof bits);
    if (known)
        return *known;
    uint8_t to = new_register(a);
    PC_PUSH(a->arena, a->constants, (instruction){.to = to, .value = bits});
    pc_table_put(&a->constant_registers, &bits, sizeof bits, pc_copy(a->arena, &to, 1));
    return to;
}

static uint8_t hold(assembler *a, pc_expr x, uint8_t where) {
    pc_table_put(&a->scope->registers, &x->id, sizeof x->id, pc_copy(a->arena, &where, 1));
    return where;
}

/* The kernel knows all but the floats of 8 bits or fewer, and the integers of 2. */
static uint8_t type_code(assembler *a, precast_dtype dtype) {
    a->possible &= pc_dtype_bits(dtype) >= (pc_is_float(dtype) ? 16 : pc_is_integer(dtype) ? 4 : 1);
    return (uint8_t)dtype;
}

static int64_t tensor_code(assembler *a, pc_tensor *tensor) {
    int slot = 0;
    while (slot < a->tensors.count && a->tensors.items[slot] != tensor)
        slot++;
    if (slot == a->tensors.count)
        PC_PUSH(a->arena, a->tensors, tensor);
    a->possible &= slot < TENSORS;
    return (int64_t)precast_dtype_size(tensor->dtype) << 8 | slot;
}

static operation operation_for(assembler *a, pc_op op, pc_class type) {
    operation found = operations[op][type >= PC_F32];
    a->possible &= found != COPY;
    return found;
}

static uint8_t value_of(assembler *a, pc_expr x);

/* ---- Reductions ---- */

static void hoist(assembler *a, pc_expr x, pc_table *seen) {
    if (pc_table_get(seen, &x->id, sizeof x->id) || x->op == PC_VAR)
        return;
    pc_table_put(seen, &x->id, sizeof x->id, x);
    if (!(x->vars & ~a->scope->vars))
        value_of(a, x);
    for (int i = 0; x->vars & ~a->scope->vars && i < x->count; i++)
        hoist(a, x->args[i], seen);
}

/* The lanes of an outermost loop take its terms in turn, and all make the same number of trips. A float's total is
 * kept in double. */
static uint8_t reduce(assembler *a, pc_expr x) {
    pc_expr var = x->args[0];
    int64_t extent = var->args[0]->value.i;
    int lanes = a->scope->outer ? 1 : a->lanes;
    uint8_t join = (uint8_t)operation_for(a, (pc_op)x->value.i, x->type);
    uint8_t identity = constant(a, pc_reduce_identity((pc_op)x->value.i, x->type).i), end = constant(a, extent);
    hoist(a, x->args[1], &(pc_table){.arena = a->arena});
    uint8_t total = emit(a, (instruction){COPY, .a = identity});
    uint8_t first = emit(a, (instruction){COPY, .a = constant(a, 0)}), at = first, inside = 0;
    uint8_t lane = lanes > 1 ? emit(a, (instruction){AND, .b = constant(a, lanes - 1)}) : 0;

    scope inner = {a->scope, {.arena = a->arena}, a->scope->vars | var->vars};
    a->scope = &inner;
    int start = a->code.count;
    if (lanes > 1)
        at = emit(a, (instruction){ADD, .a = first, .b = lane});
    if (extent % lanes) {
        inside = emit(a, (instruction){LESS, .a = at, .b = end});
        emit_to(a, at, (instruction){MULTIPLY, .a = at, .b = inside});
    }
    hold(a, var, at);
    uint8_t term = value_of(a, x->args[1]);
    if (extent % lanes)
        term = emit_to(a, inside, (instruction){SELECT, .a = inside, .b = term, .c = identity});
    emit_to(a, total, (instruction){join, .a = total, .b = term});
    emit_to(a, first, (instruction){ADD, .a = first, .b = constant(a, lanes)});
    emit_to(a, 0, (instruction){REPEAT, .a = first, .b = end, .value = start});
    a->scope = inner.outer;

    for (int distance = lanes / 2; distance; distance /= 2) {
        emit_to(a, first, (instruction){EXCHANGE, .a = total, .value = distance});
        emit_to(a, total, (instruction){join, .a = total, .b = first});
    }
    a->possible &= extent > 0;
    return emit_to(a, total, (instruction){COPY, .a = total, .single = x->type == PC_F32});
}

/* ---- Expressions ---- */

static instruction cast(assembler *a, pc_class to, pc_class from, uint8_t x) {
    if (to == PC_BOOL) {
        uint8_t is_zero = emit(a, (instruction){from >= PC_F32 ? REAL_EQUAL : EQUAL, .a = x, .b = constant(a, 0)});
        return (instruction){NOT, .a = is_zero};
    }
    if (to == PC_INT)
        return (instruction){from >= PC_F32 ? TRUNCATE : COPY, .a = x};
    return (instruction){from >= PC_F32 ? COPY : to == PC_F32 ? TO_SINGLE : TO_REAL, .a = x, .single = to == PC_F32};
}

static uint8_t compute(assembler *a, pc_expr x) {
    uint8_t args[3] = {0};
    for (int i = 0; i < x->count; i++)
        args[i] = value_of(a, x->args[i]);
    precast_dtype dtype = (precast_dtype)x->value.i;
    switch (x->op) {
    case PC_LOAD:
        return emit(a, (instruction){LOAD, .decode = type_code(a, pc_tensor_of(a->plan, x)->dtype), .b = args[0],
                                     .c = args[1], .value = tensor_code(a, pc_tensor_of(a->plan, x))});
    case PC_CAST:
        return emit(a, cast(a, x->type, x->args[0]->type, args[0]));
    case PC_NARROW:
    case PC_BITS:
    case PC_UNBITS:
        return emit(a, (instruction){COPY, x->op == PC_UNBITS ? 0 : type_code(a, dtype),
                                     x->op == PC_BITS ? 0 : type_code(a, dtype), .a = args[0]});
    default:
        return emit(a, (instruction){(uint8_t)operation_for(a, x->op, x->count ? x->args[0]->type : x->type),
                                     .single = x->type == PC_F32, .a = args[0], .b = args[1], .c = args[2]});
    }
}

static uint8_t value_of(assembler *a, pc_expr x) {
    if (!a->possible)
        return 0;
    if (pc_is_const(x))
        return constant(a, x->value.i);
    for (const scope *s = a->scope; s; s = s->outer) {
        const uint8_t *known = pc_table_get(&s->registers, &x->id, sizeof x->id);
        if (known)
            return *known;
    }
    return hold(a, x, x->op == PC_REDUCE ? reduce(a, x) : compute(a, x));
}

static void assemble(assembler *a, const pc_step *map, pc_expr points) {
    pc_expr point = pc_var(0, points), index[PRECAST_MAX_RANK];
    pc_unravel(&map->domain, point, index);
    uint8_t is_first_lane = constant(a, 1);
    hold(a, point, a->lanes > 1 ? emit(a, (instruction){DIVIDE, .b = constant(a, a->lanes)}) : 0);
    if (a->lanes > 1)
        is_first_lane = emit(a, (instruction){NOT, .a = emit(a, (instruction){AND, .b = constant(a, a->lanes - 1)})});
    for (int i = 0; i < map->stores.count; i++) {
        const pc_store *store = &map->stores.items[i];
        uint8_t guard = value_of(a, pc_substitute(store->guard, index, map->domain.rank));
        if (a->lanes > 1)
            guard = emit(a, (instruction){AND, .a = guard, .b = is_first_lane});
        uint8_t value = value_of(a, pc_substitute(store->value, index, map->domain.rank));
        uint8_t offset = value_of(a, pc_substitute(store->offset, index, map->domain.rank));
        emit_to(a, 0,
                (instruction){STORE, type_code(a, store->tensor->dtype), .a = value, .b = guard, .c = offset,
                              .value = tensor_code(a, store->tensor)});
    }
}

/* ---- The launch ---- */

/* The constants come first, and each thread sets them once. */
static pc_tensor *code_tensor(assembler *a) {
    int count = a->constants.count + a->code.count;
    instruction *all = PC_ARRAY(a->plan->arena, instruction, count);
    for (int i = 0; i < count; i++) {
        all[i] = i < a->constants.count ? a->constants.items[i] : a->code.items[i - a->constants.count];
        all[i].value += all[i].operation == REPEAT ? a->constants.count : 0;
    }
    return pc_plan_constant(a->plan, PRECAST_UINT8, &PC_SHAPE(pc_int(a->plan->pool, count * (int64_t)sizeof *all)),
                            all);
}

static void add_launch(pc_offer *offer, assembler *a, int64_t threads) {
    pc_pool *pool = a->plan->pool;
    pc_tactic *tactic = pc_new_tactic(offer, "interpret");
    pc_writer *w = pc_writer_create(offer, true);
    for (int i = 0; i < PC_COUNT(operation_names); i++)
        pc_write_define(w, operation_names[i], i);
    pc_tensor *code = code_tensor(a);
    pc_write_arg(w, "const void *", "code", (pc_arg){PC_ARG_ADDRESS, code});
    pc_write_arg(w, "i64", "constants", (pc_arg){PC_ARG_VALUE, .value = pc_int(pool, a->constants.count)});
    pc_write_arg(w, "i64", "instructions",
                 (pc_arg){PC_ARG_VALUE, .value = pc_int(pool, a->constants.count + a->code.count)});
    pc_write_arg(w, "i64", "threads", (pc_arg){PC_ARG_VALUE, .value = pc_int(pool, threads)});
    for (int i = 0; i < TENSORS; i++)
        pc_write_arg(w, "void *", pc_format(a->arena, "t%d", i),
                     (pc_arg){PC_ARG_ADDRESS, i < a->tensors.count ? a->tensors.items[i] : code});
    pc_launch *launch = pc_writer_finish(w, tactic, "interpret.cu", 4 * WARP, 0);
    while (launch->threads * a->registers * 8 > SHARED_BYTES)
        launch->threads /= 2;
    launch->shared_bytes = launch->threads * a->registers * 8;
    launch->dependent = false;
    int64_t most = (int64_t)offer->target->multiprocessors * BLOCKS_FOR_EACH_MULTIPROCESSOR;
    launch->grid[0] = pc_int(pool, PC_MIN((threads + launch->threads - 1) / launch->threads, most));
}

static void make_offer(pc_arena *scratch, void *user) {
    pc_offer *offer = user;
    offer->scratch = scratch;
    const pc_step *map = offer->step;
    if (map->kind == PC_STEP_MATMUL || map->kind == PC_STEP_CONV)
        map = pc_step_as_map(offer->plan, map);
    pc_expr points = pc_shape_elements(offer->plan->pool, &map->domain);
    if (map->kind != PC_STEP_MAP || !points->value.i)
        return;
    bool reduces = false;
    for (int i = 0; i < map->stores.count; i++)
        reduces |= (map->stores.items[i].value->flags & PC_HAS_REDUCE) != 0;
    assembler a = {offer->plan,
                   scratch,
                   .constant_registers.arena = scratch,
                   .scope = &(scope){.registers.arena = scratch, .vars = PC_VAR_BIT(0)},
                   .registers = 1,
                   .lanes = reduces && points->value.i < FEW_POINTS ? WARP : 1,
                   .possible = true};
    assemble(&a, map, points);
    if (a.possible)
        add_launch(offer, &a, points->value.i * a.lanes);
}

void pc_offer_interpreted(pc_offer *offer) {
    pc_check(pc_with_arena(make_offer, offer));
}
