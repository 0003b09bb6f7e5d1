/* The members of a kernel's `struct Step`, its arguments, and its source as a whole. */
#include "backend/cuda/codegen/code.h"

#include <ctype.h>
#include <inttypes.h>
#include <string.h>

#include "backend/cuda/codegen/sources.h"

/* Leaves room for kernels to step a few blocks past the end. */
#define LIMIT_32_BITS (((int64_t)1 << 31) - ((int64_t)1 << 24))
#define FIRST_SCRATCH_ID (1 << 30)
#define MOST_PREFETCHED_BYTES (8 << 20)

const char *pc_storage_type(precast_dtype dtype) {
    const char *name = pc_kernel_type_name(dtype);
    if (!name)
        pc_fail(PRECAST_INTERNAL, "a GPU kernel cannot hold %s", precast_dtype_name(dtype));
    return name;
}

const char *pc_class_type(pc_class type) {
    static const char *const names[] = {[PC_BOOL] = "bool", [PC_INT] = "i64", [PC_F32] = "float", [PC_F64] = "double"};
    return names[type];
}

/* ---- Tactics ---- */

bool pc_is_wanted(pc_offer *offer, const char *name) {
    if (!offer->wanted)
        return true;
    for (int i = 0; i < offer->wanted->count; i++)
        if (!strcmp(offer->wanted->items[i], name))
            return true;
    pc_hash_add_text(&offer->left_out, name);
    return false;
}

pc_tactic *pc_new_tactic(pc_offer *offer, const char *format, ...) {
    pc_arena *arena = offer->plan->arena;
    pc_text name = {.arena = arena};
    va_list arguments;
    va_start(arguments, format);
    pc_vprint(&name, format, arguments);
    va_end(arguments);
    pc_tactic *tactic = PC_NEW(arena, pc_tactic);
    tactic->name = pc_text_string(&name);
    tactic->guard = pc_bool(offer->plan->pool, true);
    PC_PUSH(arena, offer->tactics, tactic);
    return tactic;
}

pc_arg pc_reserve(pc_tactic *tactic, pc_expr bytes) {
    pc_expr start = tactic->workspace ? tactic->workspace : pc_int(bytes->pool, 0);
    tactic->workspace = pc_add(start, pc_round_up(bytes, 256));
    return (pc_arg){.kind = PC_ARG_ADDRESS, .value = start};
}

pc_arg pc_tensor_arg(pc_tensor *tensor) {
    return (pc_arg){.kind = pc_has_fixed_address(tensor) ? PC_ARG_ADDRESS : PC_ARG_ADDRESS_SLOT, .tensor = tensor};
}

static pc_tensor *constant_weights(const pc_plan *plan, const pc_step *step) {
    pc_tensor *weights = NULL;
    if (step->kind == PC_STEP_CONV)
        weights = step->inputs.items[1];
    else if (step->kind == PC_STEP_MATMUL && step->matmul.b->op == PC_LOAD)
        weights = pc_tensor_of(plan, step->matmul.b);
    return weights && weights->storage == PC_CONSTANT ? weights : NULL;
}

pc_tensor *pc_next_weights(const pc_offer *offer, int reach, int64_t *bytes) {
    pc_tensor *next = NULL;
    for (int i = offer->position + 1; !next && i <= offer->position + reach && i < offer->block->steps.count; i++)
        if (offer->block->steps.items[i]->segment == offer->step->segment)
            next = constant_weights(offer->plan, offer->block->steps.items[i]);
    int64_t elements = next ? pc_shape_elements(offer->plan->pool, &next->shape)->value.i : 0;
    *bytes = next ? PC_MIN(elements * (int64_t)precast_dtype_size(next->dtype), MOST_PREFETCHED_BYTES) : 0;
    return next;
}

void pc_offer_in_both_widths(pc_offer *offer, const pc_step *step,
                             void (*add)(pc_offer *offer, const pc_step *step, pc_expr guard, bool wide)) {
    pc_expr fits = pc_fits_32_bits(offer, step);
    if (!pc_is_int(fits, 0)) {
        add(offer, step, fits, false);
        if (pc_is_int(offer->tactics.items[offer->tactics.count - 1]->guard, 1))
            return;
    }
    int first = offer->tactics.count;
    add(offer, step, pc_bool(fits->pool, true), true);
    for (int i = first; i < offer->tactics.count; i++) {
        pc_tactic *tactic = offer->tactics.items[i];
        tactic->estimate = pc_mul(tactic->estimate, pc_like(tactic->estimate, 3));
    }
}

static pc_expr shape_fits(pc_pool *pool, const pc_shape *shape) {
    return pc_lt(pc_capacity(pc_shape_elements(pool, shape)), pc_int(pool, LIMIT_32_BITS));
}

pc_expr pc_fits_32_bits(pc_offer *offer, const pc_step *step) {
    pc_plan *plan = offer->plan;
    pc_expr fits = shape_fits(plan->pool, &step->domain);
    pc_tensors lists[] = {pc_step_reads(plan->arena, plan, step), pc_step_writes(plan->arena, step)};
    for (int list = 0; list < PC_COUNT(lists); list++)
        for (int i = 0; i < lists[list].count; i++)
            fits = pc_and(fits, shape_fits(plan->pool, &lists[list].items[i]->shape));
    return fits;
}

pc_writer *pc_writer_create(pc_offer *offer, bool wide) {
    pc_arena *arena = offer->scratch;
    pc_writer *w = PC_NEW(arena, pc_writer);
    *w = (pc_writer){.offer = offer, .arena = arena, .pool = offer->plan->pool, .wide = wide};
    w->definitions = w->members = w->functions = w->parameters = w->setup = (pc_text){.arena = arena};
    w->names = w->origins = w->magnitudes = (pc_table){.arena = arena};
    w->assumed = pc_bool(w->pool, true);
    w->approximate = pc_may_approximate(offer->step);
    w->has_scales = pc_handles_codes(offer);
    return w;
}

static pc_text copy_of(const pc_text *text) {
    pc_text copy = {.arena = text->arena};
    pc_append(&copy, text->data, text->length);
    return copy;
}

pc_writer *pc_writer_copy(const pc_writer *original) {
    pc_writer *w = pc_copy(original->arena, original, sizeof *original);
    w->original = original;
    pc_text *texts[] = {&w->definitions, &w->members, &w->functions, &w->parameters, &w->setup};
    for (int i = 0; i < PC_COUNT(texts); i++)
        *texts[i] = copy_of(texts[i]);
    w->names = w->origins = w->magnitudes = (pc_table){.arena = w->arena};
    /* An array that is full moves at its next push. */
    w->args.capacity = w->args.count;
    w->scratch.capacity = w->scratch.count;
    return w;
}

/* ---- Members ---- */

void pc_write_define(pc_writer *w, const char *name, int64_t value) {
    pc_print(&w->definitions, "#define %s %s\n", name, pc_literal(w->arena, PC_INT, (pc_scalar){.i = value}));
}

void pc_write_type(pc_writer *w, const char *name, precast_dtype dtype) {
    pc_print(&w->definitions, "typedef %s %s;\n", pc_storage_type(dtype), name);
}

static const char *parameter_type(pc_arg arg) {
    bool real = arg.value && arg.value->type >= PC_F32;
    switch (arg.kind) {
    case PC_ARG_ADDRESS_SLOT:
        return "void *const *";
    case PC_ARG_VALUE:
        return real ? "double " : "i64 ";
    case PC_ARG_VALUE_SLOT:
        return real ? "const double *" : "const i64 *";
    case PC_ARG_TENSOR_MAP:
        return "const __grid_constant__ TensorMap ";
    default:
        return "void *";
    }
}

void pc_write_arg(pc_writer *w, const char *type, const char *name, pc_arg arg) {
    int number = w->args.count;
    PC_PUSH(w->arena, w->args, arg);
    pc_print(&w->parameters, "%s%sp%d", number ? ", " : "", parameter_type(arg), number);
    pc_print(&w->members, "    %s %s;\n", type, name);
    const char *access = arg.kind == PC_ARG_ADDRESS_SLOT ? "as_global(*"
                         : arg.kind == PC_ARG_VALUE_SLOT ? "(*"
                         : arg.kind == PC_ARG_TENSOR_MAP ? "(&"
                                                         : "(";
    pc_print(&w->setup, "    s.%s = (%s)%sp%d);\n", name, type, access, number);
}

void pc_write_dim(pc_writer *w, const char *name, pc_expr dim) {
    if (pc_is_const(dim))
        pc_print(&w->members, "    static constexpr index_t %s = (index_t)%" PRId64 ";\n", name, dim->value.i);
    else
        pc_write_arg(w, "index_t", name, (pc_arg){.kind = PC_ARG_VALUE_SLOT, .value = dim});
}

void pc_write_size(pc_writer *w, const char *name, pc_expr size) {
    if (w->wide && pc_is_const(size) && size->value.i > 1)
        pc_write_arg(w, "index_t", name, (pc_arg){.kind = PC_ARG_VALUE, .value = size});
    else
        pc_write_dim(w, name, size);
}

void pc_write_pointer(pc_writer *w, const char *name, pc_tensor *tensor) {
    pc_write_arg(w, pc_format(w->arena, "%s *", pc_storage_type(tensor->dtype)), name, pc_tensor_arg(tensor));
}

typedef struct member_key {
    int64_t kind, id;
} member_key;

enum { TENSOR_MEMBER, HOST_MEMBER, FAULT_MEMBER, BLAME_MEMBER };

/* Numbers members in order of first use, so that their names do not depend on ids. */
static const char *find_member(pc_writer *w, member_key key, const char *stem, bool *added) {
    const char *name = NULL;
    for (const pc_writer *owner = w; owner && !name; owner = owner->original)
        name = pc_table_get(&owner->names, &key, sizeof key);
    *added = !name;
    if (!name) {
        name = pc_format(w->arena, "%s_%d", stem, w->args.count);
        pc_table_put(&w->names, &key, sizeof key, name);
    }
    return name;
}

const char *pc_tensor_member(pc_writer *w, const pc_tensor *tensor) {
    bool added;
    const char *name = find_member(w, (member_key){TENSOR_MEMBER, tensor->id}, "tensor", &added);
    if (added)
        pc_write_pointer(w, name, w->offer->plan->tensors.items[tensor->id]);
    return name;
}

const char *pc_host_member(pc_writer *w, pc_expr host) {
    bool added;
    const char *name = find_member(w, (member_key){HOST_MEMBER, host->id}, "host", &added);
    if (added)
        pc_write_arg(w, pc_class_type(host->type), name, (pc_arg){.kind = PC_ARG_VALUE_SLOT, .value = host});
    return name;
}

const char *pc_fault_member(pc_writer *w) {
    bool added;
    const char *name = find_member(w, (member_key){FAULT_MEMBER, 0}, "fault", &added);
    if (added)
        pc_write_arg(w, "int *", name, (pc_arg){.kind = PC_ARG_FAULT});
    return name;
}

const char *pc_blame_member(pc_writer *w, int64_t node) {
    bool added;
    const char *name = find_member(w, (member_key){BLAME_MEMBER, node}, "blame", &added);
    if (added)
        pc_write_arg(w, "int", name, (pc_arg){.kind = PC_ARG_VALUE, .value = pc_int(w->pool, node + 1)});
    return name;
}

/* The id holds the type, since loads that differ in nothing else would be interned as one. */
pc_tensor *pc_scratch_tensor(pc_arena *arena, int number, precast_dtype dtype) {
    pc_tensor *tensor = PC_NEW(arena, pc_tensor);
    *tensor = (pc_tensor){.id = FIRST_SCRATCH_ID + 64 * number + (int)dtype, .dtype = dtype, .storage = PC_LOCAL};
    return tensor;
}

void pc_writer_lend(pc_writer *w, pc_tensor *scratch, const char *pointer) {
    member_key key = {TENSOR_MEMBER, scratch->id};
    pc_table_put(&w->names, &key, sizeof key, pointer);
    PC_PUSH(w->arena, w->scratch, scratch);
}

const pc_tensor *pc_writer_tensor(const pc_writer *w, pc_expr load) {
    if (load->value.i < FIRST_SCRATCH_ID)
        return pc_tensor_of(w->offer->plan, load);
    for (int i = 0; i < w->scratch.count; i++)
        if (w->scratch.items[i]->id == load->value.i)
            return w->scratch.items[i];
    pc_fail(PRECAST_INTERNAL, "a kernel reads a scratch tensor that it was not lent");
}

/* ---- The whole kernel ---- */

static pc_kernel *intern_kernel(pc_writer *w, const char *name, const char *source, const char *body) {
    const pc_target *target = w->offer->target;
    pc_hash key = pc_hash_bytes(source, strlen(source));
    pc_hash_source_file(&key, "formulas.cuh");
    pc_hash_source_file(&key, body);
    pc_hash_add_text(&key, target->name);
    pc_hash_add_int(&key, target->ptx);
    pc_kernel *kernel = pc_table_get(w->offer->kernels, &key, sizeof key);
    if (!kernel) {
        pc_arena *arena = w->offer->plan->arena;
        kernel = PC_NEW(arena, pc_kernel);
        *kernel = (pc_kernel){.name = pc_copy_text(arena, name, strlen(name)),
                              .source = pc_copy_text(arena, source, strlen(source)),
                              .key = key};
        pc_table_put(w->offer->kernels, &key, sizeof key, kernel);
    }
    return kernel;
}

/* The tactic's name as an identifier, which is what a profiler shows. */
static const char *entry_name(pc_arena *arena, const pc_tactic *tactic) {
    char *name = pc_format(arena, "precast_%s", tactic->name);
    for (char *c = name; *c; c++)
        *c = isalnum((unsigned char)*c) ? *c : '_';
    return name;
}

pc_launch *pc_writer_finish(pc_writer *w, pc_tactic *tactic, const char *body, int threads,
                            int blocks_per_multiprocessor) {
    const char *name = entry_name(w->arena, tactic);
    pc_text source = {.arena = w->arena};
    pc_print(&source, "#include \"formulas.cuh\"\n%stypedef %s index_t;\n\n", pc_text_string(&w->definitions),
             w->wide ? "long long" : "int");
    pc_print(&source, "struct Step {\n");
    pc_append(&source, w->members.data, w->members.length);
    pc_append(&source, w->functions.data, w->functions.length);
    pc_print(&source, "};\n\n#include \"%s\"\n\n", body);
    pc_print(&source, "extern \"C\" __global__ void __launch_bounds__(%d", threads);
    if (blocks_per_multiprocessor)
        pc_print(&source, ", %d", blocks_per_multiprocessor);
    pc_print(&source, ") %s(%s) {\n    Step s;\n%s    run(s);\n}\n", name, pc_text_string(&w->parameters),
             pc_text_string(&w->setup));

    tactic->guard = pc_and(tactic->guard, pc_assumptions(w));

    pc_expr one = pc_int(w->pool, 1);
    pc_launch launch = {.kernel = intern_kernel(w, name, source.data, body),
                        .grid = {one, one, one},
                        .threads = threads,
                        .dependent = w->offer->target->dependent_launch};
    pc_arena *arena = w->offer->plan->arena;
    launch.args.items = pc_copy(arena, w->args.items, (size_t)w->args.count * sizeof(pc_arg));
    launch.args.count = launch.args.capacity = w->args.count;
    PC_PUSH(arena, tactic->launches, launch);
    return &tactic->launches.items[tactic->launches.count - 1];
}

pc_expr pc_cluster_size(const pc_target *target, pc_expr count, pc_expr most) {
    pc_expr size = pc_like(count, 1);
    for (int i = 1; i < PC_CLUSTER_SIZES; i++) {
        const pc_expr blocks = pc_int(count->pool, 1 << i),
                      room = pc_int(count->pool, pc_cluster_room(target, 1 << i) >> i);
        size = pc_select(pc_and(pc_le(count, room), pc_le(blocks, most)), blocks, size);
    }
    return size;
}

void pc_launch_in_clusters(pc_offer *offer, pc_tactic *tactic, pc_expr size, const pc_expr grids[PC_CLUSTER_SIZES]) {
    const pc_launch model = tactic->launches.items[--tactic->launches.count];
    for (int i = 0; i < PC_CLUSTER_SIZES; i++) {
        const pc_expr is_chosen = pc_eq(size, pc_int(size->pool, 1 << i));
        if (pc_is_int(is_chosen, false))
            continue;
        pc_launch launch = model;
        launch.args.items = pc_copy(offer->plan->arena, model.args.items, (size_t)model.args.count * sizeof(pc_arg));
        launch.cluster[0] = 1 << i;
        launch.grid[0] = pc_select(is_chosen, grids[i], pc_like(size, 0));
        PC_PUSH(offer->plan->arena, tactic->launches, launch);
    }
}
