/* Expressions, steps and plans as text, for dumps and messages. */
#include <inttypes.h>

#include "ir/kinds.h"
#include "ir/tactic.h"

const char *pc_op_name(pc_op op) {
    static const char *const first[] = {"const",  "symbol", "var",    "acc",   "read",   "load",   "checked", "reduce",
                                        "select", "cast",   "narrow", "bits",  "unbits", "bucket", "not",     "neg",
                                        "abs",    "floor",  "ceil",   "rint",  "sqrt",   "exp",    "log",     "log1p",
                                        "expm1",  "erf",    "tanh",   "sin",   "cos",    "tan",    "asin",    "acos",
                                        "atan",   "sinh",   "cosh",   "asinh", "acosh",  "atanh"};
    static const char *const binary[] = {"add", "sub", "mul", "div", "mod", "min", "max", "pow", "eq",
                                         "lt",  "le",  "and", "or",  "xor", "shl", "shr", "udiv"};
    if (op >= PC_ADD && op <= PC_UDIV)
        return binary[op - PC_ADD];
    return (unsigned)op <= PC_ATANH ? first[op] : "unknown";
}

typedef struct printer {
    pc_text *text;
    const pc_plan *plan;
    const char *const *symbol_names;
    size_t stop; /* shared subexpressions are printed each time, so the length needs a limit */
} printer;

enum { LONGEST_EXPRESSION = 2000 };

/* An infix operator's sign and how tightly it binds, or NULL. */
static const char *infix(pc_op op, int *strength) {
    static const struct {
        pc_op op;
        int strength;
        const char *sign;
    } operators[] = {{PC_OR, 1, " | "},  {PC_AND, 2, " & "}, {PC_EQ, 3, " == "}, {PC_LT, 3, " < "}, {PC_LE, 3, " <= "},
                     {PC_ADD, 4, " + "}, {PC_SUB, 4, " - "}, {PC_MUL, 5, "*"},   {PC_DIV, 5, "/"},  {PC_MOD, 5, "%"}};
    for (int i = 0; i < PC_COUNT(operators); i++) {
        if (operators[i].op == op) {
            *strength = operators[i].strength;
            return operators[i].sign;
        }
    }
    return NULL;
}

static void print_expr(const printer *p, pc_expr x, int outer);

static void print_list(const printer *p, const pc_expr *items, int count) {
    for (int i = 0; i < count; i++) {
        pc_print(p->text, "%s", i ? ", " : "");
        print_expr(p, items[i], 0);
    }
}

static void print_leaf(const printer *p, pc_expr x) {
    int64_t i = x->value.i;
    const char *name = NULL;
    if (x->op == PC_SYMBOL && p->symbol_names)
        name = p->symbol_names[i];
    else if (x->op == PC_SYMBOL && p->plan && i < p->plan->symbols.count && p->plan->symbols.items[i].input >= 0)
        name = p->plan->symbols.items[i].name;
    if (name || x->op == PC_ACC)
        pc_print(p->text, "%s", name ? name : "acc");
    else if (x->op != PC_CONST)
        pc_print(p->text, "%c%" PRId64, x->op == PC_SYMBOL ? 's' : i < PC_STEP_VARS ? 'i' : 'k', i);
    else if (x->type == PC_BOOL)
        pc_print(p->text, "%s", i ? "true" : "false");
    else if (x->type == PC_INT)
        pc_print(p->text, "%" PRId64, i);
    else
        pc_print(p->text, "%g%s", x->value.f, x->type == PC_F32 ? "f" : "d");
}

static void print_call(const printer *p, pc_expr x) {
    static const char *const classes[] = {"bool", "int", "float", "double"};
    if (x->op == PC_READ || x->op == PC_LOAD) {
        pc_print(p->text, "t%" PRId64 "[", x->value.i);
        print_list(p, x->args + 1, x->count - 1);
        if (!pc_is_int(x->args[0], true)) {
            pc_print(p->text, " if ");
            print_expr(p, x->args[0], 0);
        }
        pc_print(p->text, "]");
        return;
    }
    if (x->op == PC_REDUCE) {
        pc_print(p->text, "reduce_%s(k%" PRId64 " < ", pc_op_name((pc_op)x->value.i), x->args[0]->value.i);
        print_list(p, (pc_expr[]){x->args[0]->args[0], x->args[1]}, 2);
    } else {
        pc_print(p->text, "%s(", x->op == PC_CAST ? classes[x->type] : pc_op_name(x->op));
        if (x->op >= PC_NARROW && x->op <= PC_UNBITS)
            pc_print(p->text, "%s, ", precast_dtype_name((precast_dtype)x->value.i));
        print_list(p, x->args, x->count);
    }
    pc_print(p->text, ")");
}

static void print_infix(const printer *p, pc_expr a, pc_op op, pc_expr b, int outer) {
    int strength = 0;
    const char *sign = infix(op, &strength);
    pc_print(p->text, "%s", strength < outer ? "(" : "");
    print_expr(p, a, strength);
    pc_print(p->text, "%s", sign ? sign : "");
    print_expr(p, b, strength + 1);
    pc_print(p->text, "%s", strength < outer ? ")" : "");
}

static void print_expr(const printer *p, pc_expr x, int outer) {
    int strength = 0;
    if (x->op <= PC_ACC) {
        print_leaf(p, x);
    } else if (p->text->length > p->stop) {
        pc_print(p->text, "...");
    } else if (x->op == PC_NOT && x->args[0]->op == PC_LT && x->args[0]->args[0]->type == PC_INT) {
        print_infix(p, x->args[0]->args[1], PC_LE, x->args[0]->args[0], outer);
    } else if (!infix(x->op, &strength)) {
        print_call(p, x);
    } else {
        print_infix(p, x->args[0], x->op, x->args[1], outer);
    }
}

static printer printer_for(pc_text *text, const pc_plan *plan) {
    return (printer){.text = text, .plan = plan, .stop = text->length + LONGEST_EXPRESSION};
}

void pc_print_expr(pc_text *text, pc_expr x, const char *const *symbol_names) {
    printer p = printer_for(text, NULL);
    p.symbol_names = symbol_names;
    print_expr(&p, x, 0);
}

/* `before`, then the expressions with commas between. */
static void print_exprs(pc_text *text, const pc_plan *plan, const char *before, const pc_expr *items, int count) {
    printer p = printer_for(text, plan);
    pc_print(text, "%s", before);
    print_list(&p, items, count);
}

static void print_shape(pc_text *text, const pc_plan *plan, const pc_shape *shape) {
    print_exprs(text, plan, "[", shape->dims, shape->rank);
    pc_print(text, "]");
}

/* ---- Steps ---- */

static void print_tensors(pc_text *text, const pc_plan *plan, int indent, const char *title, pc_tensors tensors) {
    static const char *const storages[] = {"", " lasting", " input", " constant", " boxed"};
    if (!tensors.count)
        return;
    pc_print(text, "%*s%s", indent, "", title);
    for (int i = 0; i < tensors.count; i++) {
        const pc_tensor *tensor = tensors.items[i];
        pc_print(text, "%s", i ? ", " : " ");
        if (!tensor) {
            pc_print(text, "none");
            continue;
        }
        pc_print(text, "t%d %s", tensor->id, precast_dtype_name(tensor->dtype));
        print_shape(text, plan, &tensor->shape);
        pc_print(text, "%s", storages[tensor->storage]);
    }
    pc_print(text, "\n");
}

static void print_block(pc_text *text, const pc_plan *plan, const pc_block *block, int indent) {
    for (int i = 0; i < block->steps.count; i++)
        pc_print_step(text, plan, block->steps.items[i], indent);
    print_tensors(text, plan, indent, "results", block->results);
}

typedef struct step_printer {
    pc_text *text;
    const pc_plan *plan;
    int indent; /* of what stands under the step's first line */
} step_printer;

/* On the step's first line. Texts and bytes are left out, since a model chose them. */
static void print_short_field(void *user, const pc_field *field, void *value) {
    const step_printer *p = user;
    if (field->type >= PC_FIELD_EXPR && field->type <= PC_FIELD_SYMBOL && *(pc_expr *)value) {
        pc_print(p->text, " %s", field->name);
        print_exprs(p->text, p->plan, "=", value, 1);
    } else if (field->type == PC_FIELD_FLAG && *(bool *)value) {
        pc_print(p->text, " %s", field->name);
    } else if (field->type == PC_FIELD_DTYPE && *(precast_dtype *)value) {
        pc_print(p->text, " %s=%s", field->name, precast_dtype_name(*(precast_dtype *)value));
    } else if (field->type == PC_FIELD_NUMBER && *(int64_t *)value) {
        pc_print(p->text, " %s=%" PRId64, field->name, *(int64_t *)value);
    } else if (field->type == PC_FIELD_OP) {
        pc_print(p->text, " %s=%s", field->name, pc_op_name(*(pc_op *)value));
    }
}

static void print_long_field(void *user, const pc_field *field, void *value) {
    const step_printer *p = user;
    if (field->type == PC_FIELD_BOUND)
        print_tensors(p->text, p->plan, p->indent, field->name, *(pc_tensors *)value);
    else if (field->type == PC_FIELD_BLOCK)
        print_block(p->text, p->plan, value, p->indent);
}

void pc_print_step(pc_text *text, const pc_plan *plan, const pc_step *step, int indent) {
    int inner = indent + 4;
    if (step->split_reason)
        pc_print(text, "%*s-- segment %d: %s\n", indent, "", step->segment, step->split_reason);
    pc_print(text, "%*s%s", indent, "", pc_step_kind_name(step->kind));
    if (step->label)
        pc_print(text, " (%s)", step->label);
    if (step->stores.count) {
        pc_print(text, " ");
        print_shape(text, plan, &step->domain);
    }
    step_printer fields = {text, plan, inner};
    pc_step_fields((pc_step *)step, print_short_field, &fields);
    if (step->symbols.count)
        print_exprs(text, plan, " defines ", step->symbols.items, step->symbols.count);
    int last = step->nodes.count ? step->nodes.items[step->nodes.count - 1] : -1;
    if (last >= 0 && last < plan->nodes.count)
        pc_print(text, "  # %s", plan->nodes.items[last].name);
    pc_print(text, "\n");

    print_tensors(text, plan, inner, "reads", pc_step_reads(text->arena, plan, step));
    print_tensors(text, plan, inner, "writes", pc_step_writes(text->arena, step));
    for (int i = 0; i < step->stores.count; i++) {
        const pc_store *store = &step->stores.items[i];
        pc_print(text, "%*st%d", inner, "", store->tensor->id);
        print_exprs(text, plan, "[", store->offset ? &store->offset : store->index,
                    store->offset ? 1 : store->tensor->shape.rank);
        if (!pc_is_int(store->guard, true))
            print_exprs(text, plan, " if ", &store->guard, 1);
        print_exprs(text, plan, "] = ", &store->value, 1);
        pc_print(text, "\n");
    }
    for (int i = 0; i < step->tactics.count; i++) {
        pc_print(text, "%*stactic %s", inner, "", step->tactics.items[i]->name);
        print_exprs(text, plan, " if ", &step->tactics.items[i]->guard, 1);
        pc_print(text, "\n");
    }
    pc_step_fields((pc_step *)step, print_long_field, &fields);
}

void pc_print_plan(pc_text *text, const pc_plan *plan) {
    print_tensors(text, plan, 0, "inputs", plan->inputs);
    print_exprs(text, plan, "assuming ", &plan->assumption, 1);
    pc_print(text, "\n");
    print_block(text, plan, &plan->main, 0);
}
