#include "backend/cuda/codegen/code.h"

#include <inttypes.h>
#include <string.h>

/* A constant term within this goes into the instruction, and the rest of the offset still fits index_t. */
#define MAX_DISPLACEMENT ((int64_t)1 << 22)

/* A smaller integer is more likely part of a formula than a size. A launch has room for 512 arguments. */
enum { LEAST_SIZE = 16, MOST_ARGS_FOR_SIZES = 64 };
/* A kernel that first touches a tensor so far in probably has a slice, and other layers have other slices. */
enum { LEAST_ORIGIN = 256 };

/* Where one element is, as a key. */
typedef struct place {
    int64_t tensor, guard, base, constant;
} place;

/* `width` neighbouring elements that one instruction moves. */
typedef struct run {
    const pc_tensor *tensor;
    pc_expr guard, base;
    int64_t start;
    int width;
    const char *name; /* of a load's registers, once it is issued */
} run;

/* The function's body, or a loop's. A loop's text joins its parent's when it closes, so until then
 * statements can still be put before it. */
typedef struct scope {
    struct scope *parent;
    pc_expr var;
    const char *var_name;
    int indent, statements;
    pc_text text;
    pc_table names, seen;
    pc_table runs; /* by the place of each of their elements */
    PC_VEC(run *) loads;
    pc_exprs reductions;
} scope;

/* What a numbered PC_ACC stands for: text, or else one of `count` values joined over the team. */
typedef struct given {
    const char *text;
    pc_op op;
    const pc_expr *partials, *results;
    int count;
} given;

struct pc_function {
    pc_writer *w;
    pc_arena *arena;
    scope *current;
    const char *vars[PC_STEP_VARS];
    PC_VEC(given) givens;
    pc_table exact, late;
    pc_text *members;
    int next_name;
};

typedef enum form { WHOLE, LOW_32_BITS } form;

typedef struct name_key {
    int id, form;
} name_key;

/* ---- Scopes ---- */

static scope *new_scope(pc_function *code, pc_expr var) {
    scope *s = PC_NEW(code->arena, scope);
    *s = (scope){.parent = code->current, .var = var, .indent = code->current ? code->current->indent + 4 : 8};
    s->text.arena = s->names.arena = s->seen.arena = s->runs.arena = code->arena;
    return s;
}

pc_function *pc_function_create(pc_writer *w) {
    pc_function *code = PC_NEW(w->arena, pc_function);
    *code = (pc_function){.w = w, .arena = w->arena, .exact.arena = w->arena, .late.arena = w->arena};
    code->current = new_scope(code, NULL);
    return code;
}

static scope *home(const pc_function *code, pc_expr x) {
    scope *s = code->current;
    while (s->parent && !pc_uses_var(x, (int)s->var->value.i))
        s = s->parent;
    return s;
}

/* Whether `x` was not in the set yet. */
static bool insert(pc_table *set, pc_expr x) {
    if (pc_table_get(set, &x->id, sizeof x->id))
        return false;
    pc_table_put(set, &x->id, sizeof x->id, x);
    return true;
}

static const char *new_name(pc_function *code) {
    return pc_format(code->arena, "v%d", code->next_name++);
}

static const char *name_in(const scope *s, pc_expr x, form how) {
    name_key key = {x->id, (int)how};
    return pc_table_get(&s->names, &key, sizeof key);
}

static void set_name(scope *s, pc_expr x, form how, const char *name) {
    name_key key = {x->id, (int)how};
    pc_table_put(&s->names, &key, sizeof key, name);
}

void pc_function_line(pc_function *code, const char *format, ...) {
    scope *s = code->current;
    va_list arguments;
    va_start(arguments, format);
    pc_print(&s->text, "%*s", s->indent, "");
    pc_vprint(&s->text, format, arguments);
    pc_print(&s->text, "\n");
    va_end(arguments);
    s->statements++;
}

void pc_function_open_loop(pc_function *code, pc_expr var) {
    code->current = new_scope(code, var);
    code->current->var_name = new_name(code);
}

void pc_function_close_loop(pc_function *code) {
    scope *loop = code->current;
    code->current = loop->parent;
    pc_expr extent = loop->var->args[0];
    const char *type = pc_held_in_32_bits(code->w, extent) ? "int" : "i64", *end = pc_function_value(code, extent);
    /* Unrolling puts the loads of several trips in flight together. */
    int64_t trips = loop->statements > 120 ? 1 : loop->statements > 50 ? 2 : 4;
    if (pc_is_const(extent) && extent->value.i <= 16 && extent->value.i * loop->statements <= 600)
        trips = PC_MAX(extent->value.i, 1);
    pc_function_line(code, "#pragma unroll %" PRId64, trips);
    pc_function_line(code, "for (%s %s = 0; %s < %s; %s++) {", type, loop->var_name, loop->var_name, end,
                     loop->var_name);
    pc_print(&code->current->text, "%s", pc_text_string(&loop->text));
    pc_function_line(code, "}");
    code->current->statements += (int)PC_MIN(loop->statements * trips, 1000);
}

void pc_function_end_function(pc_function *code, const char *format, ...) {
    pc_text *functions = &code->w->functions;
    va_list arguments;
    va_start(arguments, format);
    pc_print(functions, "\n    INLINE ");
    pc_vprint(functions, format, arguments);
    pc_print(functions, " const {\n%s    }\n", pc_text_string(&code->current->text));
    va_end(arguments);
    code->current->text = (pc_text){.arena = code->arena};
    code->current->names = (pc_table){.arena = code->arena};
}

/* ---- Leaves that the caller defines ---- */

void pc_function_bind(pc_function *code, int id, const char *text) {
    code->vars[id] = text;
}

static pc_expr add_given(pc_function *code, pc_class type, given definition) {
    PC_PUSH(code->arena, code->givens, definition);
    return pc_make(code->w->pool, PC_ACC, type, (pc_scalar){.i = code->givens.count}, NULL, 0);
}

static const given *given_of(const pc_function *code, pc_expr x) {
    if (x->value.i < 1 || x->value.i > code->givens.count)
        pc_fail(PRECAST_INTERNAL, "a kernel uses an accumulator that it was not given");
    return &code->givens.items[x->value.i - 1];
}

pc_expr pc_function_given(pc_function *code, pc_class type, const char *text) {
    return add_given(code, type, (given){.text = text});
}

void pc_function_join(pc_function *code, pc_op op, pc_expr *values, int count) {
    const pc_expr *partials = pc_copy(code->arena, values, (size_t)count * sizeof *values);
    pc_expr *results = PC_ARRAY(code->arena, pc_expr, count);
    for (int i = 0; i < count; i++)
        values[i] = results[i] = add_given(code, partials[i]->type, (given){NULL, op, partials, results, count});
}

/* ---- Constants as arguments ---- */

static bool is_in_plan(const pc_writer *w, const pc_tensor *tensor) {
    return tensor->id < w->offer->plan->tensors.count;
}

static const char *as_argument(pc_writer *w, pc_expr x) {
    const char *name = pc_table_get(&w->names, &x->id, sizeof x->id);
    if (!name) {
        name = pc_format(w->arena, "size_%d", w->args.count);
        pc_table_put(&w->names, &x->id, sizeof x->id, name);
        pc_write_arg(w, "i64", name, (pc_arg){.kind = PC_ARG_VALUE, .value = x});
    }
    return name;
}

const char *pc_stand_in(pc_writer *w, int64_t size, int64_t value) {
    const bool varies = w->wide && w->args.count < MOST_ARGS_FOR_SIZES && (size >= LEAST_SIZE || size <= -LEAST_SIZE);
    return varies ? as_argument(w, pc_int(w->pool, value)) : pc_literal(w->arena, PC_INT, (pc_scalar){.i = value});
}

/* Steps that differ only in their arguments share a kernel, and are tuned as one. So the scales of codes are arguments:
 * any float that is not a round number. So are sizes in a wide kernel, which every step with a dynamic size needs, and
 * hardly any runs. */
static const char *constant(pc_function *code, pc_expr x) {
    pc_writer *w = code->w;
    if (x->type == PC_INT)
        return pc_stand_in(w, x->value.i, x->value.i);
    const uint64_t bits = x->type == PC_F32 ? pc_scalar_to_bits(PRECAST_FLOAT32, x->value) : 0;
    if (w->has_scales && bits & UINT8_MAX && w->args.count < MOST_ARGS_FOR_SIZES)
        return pc_format(code->arena, "__uint_as_float((u32)%s)", as_argument(w, pc_int(x->pool, (int64_t)bits)));
    return pc_literal(code->arena, x->type, x->value);
}

static bool is_origin(const pc_writer *w, int64_t offset) {
    return offset >= LEAST_ORIGIN && offset < MAX_DISPLACEMENT && w->args.count < MOST_ARGS_FOR_SIZES;
}

/* Where a kernel's accesses to a tensor are measured from. */
typedef struct origin {
    int64_t offset;
    const char *pointer;
} origin;

static origin origin_of(pc_writer *w, const pc_tensor *tensor, int64_t first_access) {
    const origin *known = pc_table_get(&w->origins, &tensor->id, sizeof tensor->id);
    if (known)
        return *known;
    origin found = {0, pc_tensor_member(w, tensor)};
    if (is_in_plan(w, tensor) && is_origin(w, first_access))
        found = (origin){first_access,
                         pc_format(w->arena, "%s + %s", found.pointer, as_argument(w, pc_int(w->pool, first_access)))};
    pc_table_put(&w->origins, &tensor->id, sizeof tensor->id, pc_copy(w->arena, &found, sizeof found));
    return found;
}

/* ---- Neighbouring accesses ---- */

static uint64_t constant_term(pc_expr x) {
    if (x->op == PC_ADD)
        return constant_term(x->args[0]) + constant_term(x->args[1]);
    return pc_is_const(x) ? (uint64_t)x->value.i : 0;
}

static run single(const pc_tensor *tensor, pc_expr guard, pc_expr offset) {
    run element = {.tensor = tensor, .guard = guard, .start = (int64_t)constant_term(offset), .width = 1};
    element.base = pc_sub(offset, pc_int(offset->pool, element.start));
    return element;
}

static void *find_element(const pc_table *table, const run *r, int64_t constant) {
    place key = {r->tensor->id, r->guard->id, r->base->id, constant};
    return pc_table_get(table, &key, sizeof key);
}

static void put_element(pc_table *table, const run *r, int64_t constant, const void *value) {
    place key = {r->tensor->id, r->guard->id, r->base->id, constant};
    pc_table_put(table, &key, sizeof key, value);
}

/* The widest aligned run around an element, all of whose elements are `wanted`. */
static run widest_run(const pc_table *wanted, run element) {
    int64_t alignment = pc_divisor(element.base);
    for (int width = 16 / (int)precast_dtype_size(element.tensor->dtype); width > 1; width /= 2) {
        int64_t start = element.start & -(int64_t)width;
        bool whole = alignment % width == 0;
        for (int i = 0; i < width && whole; i++)
            whole = find_element(wanted, &element, start + i) != NULL;
        if (whole) {
            element.start = start;
            element.width = width;
            break;
        }
    }
    return element;
}

static const char *address(pc_function *code, const run *r) {
    const origin from = origin_of(code->w, r->tensor, r->start);
    const int64_t start = r->start - from.offset;
    if (start == 0 || start <= -MAX_DISPLACEMENT || start >= MAX_DISPLACEMENT)
        return pc_format(code->arena, "%s + %s", from.pointer, pc_function_index(code, pc_addi(r->base, start)));
    return pc_format(code->arena, "%s + %s + %" PRId64, from.pointer, pc_function_index(code, r->base), start);
}

static run element_of(const pc_function *code, pc_expr load) {
    return single(pc_writer_tensor(code->w, load), load->args[0], load->args[1]);
}

static run *add_load(pc_function *code, scope *s, run found) {
    run *r = pc_copy(code->arena, &found, sizeof found);
    for (int i = 0; i < r->width; i++)
        put_element(&s->runs, r, r->start + i, r);
    PC_PUSH(code->arena, s->loads, r);
    return r;
}

/* ---- Looking ahead ---- */

static void mark_exact(pc_function *code, pc_expr x) {
    if (pc_is_host(x) || !insert(&code->exact, x))
        return;
    for (int i = 0; x->op == PC_ACC && i < given_of(code, x)->count; i++)
        mark_exact(code, given_of(code, x)->partials[i]);
    for (int i = 0; i < x->count; i++)
        mark_exact(code, x->args[i]);
}

/* Whether the last bit of a float argument can make the result jump. */
static bool is_discontinuous(pc_expr x) {
    if (!x->count || x->args[0]->type < PC_F32)
        return false;
    return x->type < PC_F32 || x->op == PC_FLOOR || x->op == PC_CEIL || x->op == PC_RINT || x->op == PC_MOD;
}

/* Notes the loads and reductions that belong to the current scope. `unbound` has the variables of
 * loops that are still to be opened. */
static void survey(pc_function *code, pc_expr x, uint64_t unbound, pc_exprs *loads) {
    scope *s = code->current;
    if (pc_is_host(x) || !insert(&s->seen, x))
        return;
    if (is_discontinuous(x))
        mark_exact(code, x);
    for (int i = 0; x->op == PC_ACC && i < given_of(code, x)->count; i++)
        survey(code, given_of(code, x)->partials[i], 0, loads);
    uint64_t inner = x->op == PC_REDUCE ? unbound | PC_VAR_BIT(x->args[0]->value.i) : unbound;
    for (int i = 0; i < x->count; i++)
        survey(code, x->args[i], inner, loads);
    if ((x->vars & unbound) || home(code, x) != s)
        return;
    if (x->op == PC_LOAD)
        PC_PUSH(code->arena, *loads, x);
    else if (x->op == PC_REDUCE)
        PC_PUSH(code->arena, s->reductions, x);
}

void pc_function_expect(pc_function *code, const pc_expr *values, int value_count, const pc_store *stores,
                        int store_count) {
    pc_exprs loads = {0};
    uint64_t unbound = 0;
    for (int id = 0; id < PC_STEP_VARS; id++)
        unbound |= code->vars[id] ? 0 : PC_VAR_BIT(id);
    for (const scope *s = code->current; s->var; s = s->parent)
        unbound &= ~s->var->vars;
    for (int i = 0; i < value_count; i++)
        survey(code, values[i], unbound, &loads);
    for (int i = 0; i < store_count; i++) {
        survey(code, stores[i].guard, unbound, &loads);
        survey(code, stores[i].offset, unbound, &loads);
        const pc_expr unsaturated = pc_before_saturation(&stores[i]);
        survey(code, unsaturated ? unsaturated : stores[i].value, unbound, &loads);
    }
    pc_table wanted = {.arena = code->arena};
    run *elements = PC_ARRAY(code->arena, run, loads.count);
    for (int i = 0; i < loads.count; i++) {
        elements[i] = element_of(code, loads.items[i]);
        put_element(&wanted, &elements[i], elements[i].start, loads.items[i]);
    }
    for (int i = 0; i < loads.count; i++)
        if (!find_element(&code->current->runs, &elements[i], elements[i].start))
            add_load(code, code->current, widest_run(&wanted, elements[i]));
}

/* ---- Loads ---- */

static void issue(pc_function *code, run *r) {
    if (r->name)
        return;
    const char *type = pc_format(code->arena, "Vector<%s, %d>", pc_storage_type(r->tensor->dtype), r->width);
    const char *text = pc_format(code->arena, "load_vector<%d>(%s)", r->width, address(code, r));
    if (!pc_is_int(r->guard, 1))
        text = pc_format(code->arena, "%s ? %s : %s{}", pc_function_value(code, r->guard), text, type);
    r->name = new_name(code);
    if (code->members) {
        pc_print(code->members, "        %s %s;\n", type, r->name);
        r->name = pc_format(code->arena, "in.%s", r->name);
        pc_function_line(code, "%s = %s;", r->name, text);
    } else {
        pc_function_line(code, "const %s %s = %s;", type, r->name, text);
    }
}

static bool reads_only_settled(pc_function *code, pc_expr x) {
    if (!(x->flags & PC_HAS_TENSOR))
        return true;
    const bool *known = pc_table_get(&code->late, &x->id, sizeof x->id);
    if (known)
        return !*known;
    bool settled = x->op != PC_LOAD || pc_is_settled(pc_writer_tensor(code->w, x));
    for (int i = 0; i < x->count && settled; i++)
        settled = reads_only_settled(code, x->args[i]);
    pc_table_put(&code->late, &x->id, sizeof x->id, pc_copy(code->arena, &(bool){!settled}, sizeof(bool)));
    return settled;
}

/* A check may write the fault flag, so it is never early. */
static bool can_fetch(pc_function *code, const run *r, bool early) {
    unsigned flags = r->guard->flags | r->base->flags;
    if (flags & (PC_HAS_ACC | PC_HAS_REDUCE))
        return false;
    return !early || (pc_is_settled(r->tensor) && !(flags & PC_HAS_CHECK) && reads_only_settled(code, r->guard) &&
                      reads_only_settled(code, r->base));
}

void pc_function_fetch(pc_function *code, bool early, pc_text *members) {
    scope *s = code->current;
    code->members = members;
    for (int i = 0; i < s->loads.count; i++)
        if (can_fetch(code, s->loads.items[i], early))
            issue(code, s->loads.items[i]);
    code->members = NULL;
}

static const char *load_formula(pc_function *code, pc_expr x) {
    run element = element_of(code, x);
    run *r = find_element(&code->current->runs, &element, element.start);
    if (!r)
        r = add_load(code, code->current, element);
    issue(code, r);
    const char *text = pc_format(code->arena, "%s[%" PRId64 "]", r->name, element.start - r->start);
    if (r->tensor->dtype == PRECAST_FLOAT8_E8M0) /* whose zero bits are not zero */
        return pc_format(code->arena, "%s ? %s : 0.0f", pc_function_value(code, r->guard), text);
    return text;
}

/* ---- Values ---- */

/* It is assigned, not initialised: at each use of a variable NVRTC's front end walks every initialiser that leads to
 * it, which takes a second for a layer norm, and it does so under a lock that all threads share. */
static const char *new_variable(pc_function *code, const char *type, const char *text) {
    const char *name = new_name(code);
    pc_function_line(code, "%s %s; %s = %s;", type, name, name, text);
    return name;
}

static const char *declare(pc_function *code, pc_expr x, const char *text) {
    const char *name = x->type == PC_INT && pc_held_in_32_bits(code->w, x)
                           ? new_variable(code, "int", pc_format(code->arena, "(int)(%s)", text))
                           : new_variable(code, pc_class_type(x->type), text);
    set_name(code->current, x, WHOLE, name);
    return name;
}

typedef struct join_search {
    const pc_function *code;
    int64_t last;
} join_search;

static void note_join(void *user, pc_expr x) {
    join_search *search = user;
    if (x->op == PC_ACC && given_of(search->code, x)->count)
        search->last = PC_MAX(search->last, given_of(search->code, x)->results[0]->value.i);
}

/* Stands for the latest join that `x` waits for. */
static int64_t last_join(const pc_function *code, pc_expr x) {
    join_search search = {code, 0};
    if (x->flags & PC_HAS_ACC)
        pc_visit(&x, 1, note_join, &search);
    return search.last;
}

/* The least or the greatest of some integers that fit 32 bits, as in the pooling of codes. */
static bool is_small_extreme(pc_expr x) {
    if (x->op != PC_REDUCE || x->type != PC_INT || (x->value.i != PC_MINIMUM && x->value.i != PC_MAXIMUM) ||
        x->args[0]->args[0]->lo < 1)
        return false;
    return is_small_extreme(x->args[1]) || (x->args[1]->lo >= INT32_MIN && x->args[1]->hi <= INT32_MAX);
}

static const char *total_type(pc_expr reduction) {
    return is_small_extreme(reduction) ? "int" : pc_class_type(reduction->type);
}

/* Computes `x`, and in the same loop the scope's other reductions over its variable. Those of equal
 * nesting that wait for the same join cannot depend on one another. */
static void write_reductions(pc_function *code, pc_expr x) {
    scope *s = code->current;
    pc_exprs group = {0}, bodies = {0};
    PC_PUSH(code->arena, group, x);
    for (int i = 0; i < s->reductions.count; i++) {
        pc_expr other = s->reductions.items[i];
        if (other != x && other->args[0] == x->args[0] && other->nesting == x->nesting && !name_in(s, other, WHOLE) &&
            last_join(code, other) == last_join(code, x))
            PC_PUSH(code->arena, group, other);
    }
    const char **totals = PC_ARRAY(code->arena, const char *, group.count);
    for (int i = 0; i < group.count; i++) {
        pc_expr member = group.items[i];
        totals[i] = new_name(code);
        pc_scalar identity = pc_reduce_identity((pc_op)member->value.i, member->type);
        if (is_small_extreme(member))
            identity.i = identity.i < 0 ? INT32_MIN : INT32_MAX;
        pc_function_line(code, "%s %s = %s;", total_type(member), totals[i],
                         pc_literal(code->arena, member->type, identity));
        PC_PUSH(code->arena, bodies, member->args[1]);
    }
    pc_function_open_loop(code, x->args[0]);
    pc_function_expect(code, bodies.items, bodies.count, NULL, 0);
    pc_function_fetch(code, false, NULL);
    for (int i = 0; i < group.count; i++)
        pc_function_line(code, "%s = %s::join(%s, (%s)%s);", totals[i], pc_joiner((pc_op)group.items[i]->value.i),
                         totals[i], total_type(group.items[i]), pc_function_value(code, bodies.items[i]));
    pc_function_close_loop(code);
    for (int i = 0; i < group.count; i++)
        declare(code, group.items[i], totals[i]);
}

/* Declares an array of values of one class. */
static const char *write_array(pc_function *code, const pc_expr *values, int count) {
    const char *type = pc_class_type(values[0]->type);
    pc_text list = {.arena = code->arena};
    for (int i = 0; i < count; i++)
        pc_print(&list, "%s%s", i ? ", " : "", pc_function_value(code, values[i]));
    const char *name = new_name(code);
    pc_function_line(code, "%s %s[] = {%s};", type, name, list.data);
    return name;
}

static void write_given(pc_function *code, pc_expr x) {
    given definition = *given_of(code, x);
    if (definition.text) {
        declare(code, x, definition.text);
        return;
    }
    const char *array = write_array(code, definition.partials, definition.count);
    pc_function_line(code, "team.template reduce<%s>(%s);", pc_joiner(definition.op), array);
    for (int i = 0; i < definition.count; i++)
        declare(code, definition.results[i], pc_format(code->arena, "%s[%d]", array, i));
}

static const char *variable(pc_function *code, pc_expr x) {
    const char *text = code->current->var_name;
    if (!text && x->value.i < PC_STEP_VARS)
        text = code->vars[x->value.i];
    if (!text)
        pc_fail(PRECAST_INTERNAL, "a kernel uses variable %d, which it was not given", (int)x->value.i);
    return text;
}

static bool is_polynomial(pc_expr x) {
    return x->type == PC_INT && (x->op == PC_ADD || x->op == PC_MUL) && !pc_is_host(x);
}

/* Sums and products need only the low bits of their arguments, however large those are. */
static const char *low_32_bits(pc_function *code, pc_expr x) {
    if (pc_is_const(x))
        return pc_format(code->arena, code->w->wide ? "(int)%s" : "%s",
                         constant(code, pc_int(x->pool, (int32_t)x->value.i)));
    if (!is_polynomial(x))
        return pc_format(code->arena, "(int)%s",
                         pc_is_host(x) ? pc_host_member(code->w, x) : pc_function_value(code, x));
    scope *caller = code->current, *s = home(code, x);
    const char *name = name_in(s, x, LOW_32_BITS);
    if (name)
        return name;
    code->current = s;
    const char *first = low_32_bits(code, x->args[0]), *second = low_32_bits(code, x->args[1]);
    name = new_variable(code, "int", pc_format(code->arena, "%s %c %s", first, x->op == PC_ADD ? '+' : '*', second));
    set_name(s, x, LOW_32_BITS, name);
    code->current = caller;
    return name;
}

static void write_value(pc_function *code, pc_expr x) {
    if (pc_is_host(x))
        declare(code, x, pc_host_member(code->w, x));
    else if (x->op == PC_VAR)
        declare(code, x, variable(code, x));
    else if (x->op == PC_ACC)
        write_given(code, x);
    else if (x->op == PC_REDUCE)
        write_reductions(code, x);
    else if (x->op == PC_LOAD)
        declare(code, x, load_formula(code, x));
    else if (is_polynomial(x) && pc_held_in_32_bits(code->w, x))
        set_name(code->current, x, WHOLE, low_32_bits(code, x));
    else
        declare(code, x, pc_formula(code, code->w, x, pc_table_get(&code->exact, &x->id, sizeof x->id) != NULL));
}

const char *pc_function_value(pc_function *code, pc_expr x) {
    if (pc_is_const(x))
        return constant(code, x);
    scope *caller = code->current, *s = home(code, x);
    if (!name_in(s, x, WHOLE)) {
        code->current = s;
        write_value(code, x);
        code->current = caller;
    }
    return name_in(s, x, WHOLE);
}

const char *pc_function_index(pc_function *code, pc_expr x) {
    return code->w->wide ? pc_function_value(code, x) : low_32_bits(code, x);
}

const char *pc_function_offset(pc_function *code, pc_expr x) {
    const int64_t start = (int64_t)constant_term(x);
    if (!is_origin(code->w, start))
        return pc_function_index(code, x);
    const char *rest = pc_function_index(code, pc_addi(x, -start));
    return pc_format(code->arena, "%s + (index_t)%s", rest, as_argument(code->w, pc_int(x->pool, start)));
}

/* ---- Stores ---- */

/* The check for overflow lies under the store's guard, so lanes past the true sizes never raise the flag. */
static const char *store_statement(pc_function *code, const run *r, const pc_table *wanted) {
    const int blame = r->tensor->overflow_blame;
    pc_expr values[16], unsaturated[16];
    bool saturates = true;
    for (int i = 0; i < r->width; i++) {
        const pc_store *store = find_element(wanted, r, r->start + i);
        bool rounded_anyway = store->value->op == PC_NARROW && store->value->value.i == r->tensor->dtype && !blame;
        values[i] = rounded_anyway ? store->value->args[0] : store->value;
        unsaturated[i] = pc_before_saturation(store);
        saturates &= unsaturated[i] != NULL;
    }
    const char *array = write_array(code, saturates ? unsaturated : values, r->width), *target = address(code, r);
    const char *guard =
        pc_is_int(r->guard, 1) ? "" : pc_format(code->arena, "if (%s) ", pc_function_value(code, r->guard));
    const char *store = is_in_plan(code->w, r->tensor) ? "store_global" : "store_vector";
    const char *check = "";
    if (blame) {
        const char *fault = pc_fault_member(code->w);
        check = pc_format(code->arena, ", check_overflow<%d>(%s, %s, %s)", r->width, array, fault,
                          pc_blame_member(code->w, blame - 1));
    }
    return pc_format(code->arena, "%s%s(%s, %s<%s, %d>(%s))%s;", guard, store, target,
                     saturates ? "pack_saturated" : "pack", pc_storage_type(r->tensor->dtype), r->width, array, check);
}

/* Every load comes before the first store, since an output may share an input's memory. */
void pc_function_store(pc_function *code, const pc_store *stores, int count) {
    pc_table wanted = {.arena = code->arena}, written = {.arena = code->arena};
    run *elements = PC_ARRAY(code->arena, run, count);
    for (int i = 0; i < count; i++) {
        elements[i] = single(stores[i].tensor, stores[i].guard, stores[i].offset);
        put_element(&wanted, &elements[i], elements[i].start, &stores[i]);
    }
    pc_strings statements = {0};
    for (int i = 0; i < count; i++) {
        if (pc_is_int(stores[i].guard, 0) || find_element(&written, &elements[i], elements[i].start))
            continue;
        run r = widest_run(&wanted, elements[i]);
        for (int lane = 0; lane < r.width; lane++)
            put_element(&written, &r, r.start + lane, &stores[i]);
        PC_PUSH(code->arena, statements, store_statement(code, &r, &wanted));
    }
    for (int i = 0; i < statements.count; i++)
        pc_function_line(code, "%s", statements.items[i]);
}
