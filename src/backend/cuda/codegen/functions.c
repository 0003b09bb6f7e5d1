/* The generated functions of writer.h: the expressions of each lane, handed to code.h together. */
#include "backend/cuda/codegen/code.h"

#include <string.h>

typedef struct function {
    pc_writer *w;
    const pc_signature *signature;
    pc_function *code;
    int width;
    const char *parameters, *arguments; /* the variables, each followed by a comma */
    pc_expr acc;                        /* as the caller's expressions hold it; may be NULL */
    bool has_partner;                   /* they also hold a second accumulator, whose number is -1 */
    pc_expr given[2];                   /* what stands for those of the signature */
    int lane;                           /* the one being rewritten */
} function;

pc_store pc_store_rewritten(const pc_store *store, pc_expr (*rule)(void *user, pc_expr x), void *user) {
    pc_store result = {.tensor = store->tensor};
    result.guard = rule(user, store->guard);
    result.offset = rule(user, store->offset);
    result.value = rule(user, store->value);
    return result;
}

pc_store pc_store_substituted(const pc_store *store, const pc_expr *values, int count) {
    return (pc_store){.tensor = store->tensor,
                      .offset = pc_substitute(store->offset, values, count),
                      .value = pc_substitute(store->value, values, count),
                      .guard = pc_substitute(store->guard, values, count)};
}

static function start_function(pc_writer *w, const pc_signature *signature, int width) {
    function f = {.w = w, .signature = signature, .code = pc_function_create(w), .width = PC_MAX(width, 1)};
    pc_text parameters = {.arena = w->arena}, arguments = {.arena = w->arena};
    for (int i = 0; i < signature->var_count; i++) {
        int id = signature->vars[i];
        pc_print(&parameters, "index_t x%d, ", id);
        pc_print(&arguments, "x%d, ", id);
        bool in_vectors = f.width > 1 && id == signature->along;
        pc_function_bind(f.code, id,
                         in_vectors ? pc_format(w->arena, "(index_t)((Unsigned<sizeof(index_t)>)x%d / %d)", id, f.width)
                                    : pc_format(w->arena, "x%d", id));
    }
    for (int i = 0; i < signature->given_count; i++)
        f.given[i] = pc_function_given(f.code, signature->given[i]->type, pc_format(w->arena, "given%d", i));
    f.parameters = pc_text_string(&parameters);
    f.arguments = pc_text_string(&arguments);
    return f;
}

/* The length of a list without its last comma. */
static int trimmed(const char *list) {
    return list[0] ? (int)strlen(list) - 2 : 0;
}

void pc_write_index(pc_writer *w, const pc_signature *signature, pc_expr index) {
    function f = start_function(w, signature, 1);
    pc_function_expect(f.code, &index, 1, NULL, 0);
    pc_function_line(f.code, "return %s;", pc_function_offset(f.code, index));
    pc_function_end_function(f.code, "index_t %s(%.*s)", signature->name, trimmed(f.parameters), f.parameters);
}

/* The variable `along` comes to count vectors, so that the simplifier sees what the lanes share. */
static pc_expr lane_rule(void *user, pc_expr x) {
    function *f = user;
    if (x->op == PC_ACC && x->value.i <= 0) {
        f->acc = x;
        f->has_partner |= x->value.i < 0;
        const int position = f->lane + (x->value.i ? f->width : 0);
        return pc_make(x->pool, PC_ACC, x->type, (pc_scalar){.i = f->signature->given_count + position + 1}, NULL, 0);
    }
    if (x->op != PC_VAR || x->value.i != f->signature->along || f->width == 1)
        return x;
    return pc_addi(pc_muli(pc_var((int)x->value.i, pc_ceil_divi(x->args[0], f->width)), f->width), f->lane);
}

static pc_expr in_lane(void *user, pc_expr x) {
    function *f = user;
    for (int i = 0; i < f->signature->given_count; i++)
        x = pc_replace(x, f->signature->given[i], f->given[i]);
    return pc_rewrite(x, PC_HAS_ACC, f->width > 1 ? PC_VAR_BIT(f->signature->along) : 0, lane_rule, f);
}

static pc_class accumulator_class(const function *f) {
    const pc_step *step = f->w->offer->step;
    if (f->acc)
        return f->acc->type;
    if (step->kind == PC_STEP_CONV)
        return pc_class_of(step->inputs.items[0]->dtype);
    return step->kind == PC_STEP_MATMUL ? step->matmul.a->type : PC_F32;
}

/* What the second half takes after `in`, each with a comma before it. */
typedef struct extras {
    pc_text parameters, arguments;
} extras;

/* Defines the accumulators in the order in which lane_rule numbers them. */
static extras take_extras(function *f, bool with_acc) {
    extras e = {{.arena = f->w->arena}, {.arena = f->w->arena}};
    if (f->acc || with_acc) {
        const int count = f->has_partner ? 2 * f->width : f->width;
        for (int i = 0; i < count; i++)
            pc_function_given(f->code, accumulator_class(f), pc_format(f->w->arena, "acc[%d]", i));
        pc_print(&e.parameters, ", const %s (&acc)[%d]", pc_class_type(accumulator_class(f)), count);
        pc_print(&e.arguments, ", acc");
    }
    for (int i = 0; i < f->signature->given_count; i++) {
        pc_print(&e.parameters, ", %s given%d", pc_class_type(f->given[i]->type), i);
        pc_print(&e.arguments, ", given%d", i);
    }
    return e;
}

static void write_fetch(function *f) {
    pc_writer *w = f->w;
    const char *name = f->signature->name;
    pc_text members = {.arena = w->arena};
    pc_function_fetch(f->code, true, &members);
    pc_function_end_function(f->code, "void %s_fetch_early(%s%s_inputs &in)", name, f->parameters, name);
    pc_function_fetch(f->code, false, &members);
    pc_function_end_function(f->code, "void %s_fetch_late(%s%s_inputs &in)", name, f->parameters, name);
    pc_print(&w->members, "    struct %s_inputs {\n%s    };\n", name, pc_text_string(&members));

    pc_function_line(f->code, "%s_inputs in;", name);
    pc_function_line(f->code, "%s_fetch_early(%sin);", name, f->arguments);
    pc_function_line(f->code, "%s_fetch_late(%sin);", name, f->arguments);
    pc_function_line(f->code, "return in;");
    pc_function_end_function(f->code, "%s_inputs %s_fetch(%.*s)", name, name, trimmed(f->parameters), f->parameters);
}

/* Ends the second half, and adds the function that does both. */
static void write_finish(function *f, const extras *e) {
    const char *rest_parameters = pc_text_string(&e->parameters), *rest_arguments = pc_text_string(&e->arguments);
    const char *name = f->signature->name;
    pc_function_end_function(f->code, "void %s_finish(%sconst %s_inputs &in%s)", name, f->parameters, name,
                             rest_parameters);
    pc_function_line(f->code, "%s_finish(%s%s_fetch(%.*s)%s);", name, f->arguments, name, trimmed(f->arguments),
                     f->arguments, rest_arguments);
    const char *all = pc_format(f->w->arena, "%.*s%s", trimmed(f->parameters), f->parameters, rest_parameters);
    pc_function_end_function(f->code, "void %s(%s)", name, all[0] == ',' ? all + 2 : all);
}

void pc_write_values(pc_writer *w, const pc_signature *signature, pc_expr value, bool with_acc) {
    function f = start_function(w, signature, signature->width);
    pc_expr *values = PC_ARRAY(w->arena, pc_expr, f.width);
    for (f.lane = 0; f.lane < f.width; f.lane++)
        values[f.lane] = in_lane(&f, value);
    extras e = take_extras(&f, with_acc);
    pc_function_expect(f.code, values, f.width, NULL, 0);
    write_fetch(&f);
    for (int lane = 0; lane < f.width; lane++)
        pc_function_line(f.code, "out[%d] = %s;", lane, pc_function_value(f.code, values[lane]));
    pc_print(&e.parameters, ", %s (&out)[%d]", pc_class_type(value->type), f.width);
    pc_print(&e.arguments, ", out");
    write_finish(&f, &e);
}

void pc_write_stores(pc_writer *w, const pc_signature *signature, const pc_store *stores, int count, bool with_acc) {
    function f = start_function(w, signature, signature->width);
    pc_stores all = {0};
    for (int i = 0; i < count; i++)
        for (f.lane = 0; f.lane < f.width; f.lane++)
            PC_PUSH(w->arena, all, pc_store_rewritten(&stores[i], in_lane, &f));
    pc_exprs results = {0};
    for (int i = 0; i < signature->result_count; i++)
        for (f.lane = 0; f.lane < f.width; f.lane++)
            PC_PUSH(w->arena, results, in_lane(&f, signature->results[i]));
    extras e = take_extras(&f, with_acc);
    pc_function_expect(f.code, results.items, results.count, all.items, all.count);
    write_fetch(&f);
    for (int i = 0; i < results.count; i++)
        pc_function_line(f.code, "out[%d][%d] = %s;", i / f.width, i % f.width,
                         pc_function_value(f.code, results.items[i]));
    if (results.count) {
        pc_print(&e.parameters, ", float (&out)[%d][%d]", signature->result_count, f.width);
        pc_print(&e.arguments, ", out");
    }
    pc_function_store(f.code, all.items, all.count);
    write_finish(&f, &e);
}
