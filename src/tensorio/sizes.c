/* Each open axis starts at a default. Then each of the plan's requirements that fails, in order, moves the guesses that
 * it reads to the nearest sizes at which it holds, and all before it still do. */
#include "tensorio/sizes.h"

#include <string.h>

enum { DEFAULT_SIZE = 32, LARGEST_GUESS = 4096 };

/* The size of all open axes of one name. */
typedef struct guess {
    int64_t size;
    bool is_batch;
} guess;

typedef struct solver {
    pc_arena *arena;
    const pc_plan *plan;
    precast_tensor *shapes;
    guess *(*guesses)[PRECAST_MAX_RANK]; /* by input and axis; NULL where the size is not open */
    pc_scalar *symbols;
    pc_exprs met;          /* the conditions so far that hold */
    PC_VEC(guess *) reads; /* of the condition in hand */
    bool reads_data;
} solver;

/* ---- Defaults ---- */

/* That of an axis of this name in a shape that was given; -1 if there is none. */
static int64_t given_size(const pc_ports *ports, const precast_tensor *given, const char *name) {
    for (int i = 0; name && i < ports->count; i++)
        for (int axis = 0; axis < PC_MIN(ports->items[i].rank, given[i].rank); axis++)
            if (ports->items[i].axis_names[axis] && !strcmp(ports->items[i].axis_names[axis], name))
                return given[i].shape[axis];
    return -1;
}

static void start_shape(solver *s, const pc_ports *ports, const precast_tensor *given, pc_table *by_name, int index) {
    const precast_port *port = &ports->items[index];
    if (port->rank < 0)
        pc_fail(PRECAST_INVALID_ARGUMENT, "the model does not give the rank of input '%s', so its shape must be given",
                port->name);
    precast_tensor *own = &s->shapes[index];
    own->rank = port->rank;
    for (int axis = 0; axis < port->rank; axis++) {
        const char *name = port->axis_names[axis];
        guess *g = name ? pc_table_get_text(by_name, name) : NULL;
        own->shape[axis] = port->shape[axis] >= 0 || g ? port->shape[axis] : given_size(ports, given, name);
        if (own->shape[axis] >= 0)
            continue;
        if (!g)
            g = pc_copy(s->arena, &(guess){axis ? DEFAULT_SIZE : 1, axis == 0}, sizeof *g);
        if (name)
            pc_table_put_text(by_name, name, g);
        s->guesses[index][axis] = g;
    }
}

/* ---- Requirements ---- */

static void set_symbols(const solver *s) {
    for (int i = 0; i < s->plan->symbols.count; i++) {
        const pc_symbol_info *symbol = &s->plan->symbols.items[i];
        const guess *g = symbol->input < 0 ? NULL : s->guesses[symbol->input][symbol->axis];
        if (symbol->input >= 0)
            s->symbols[i].i = g ? g->size : s->shapes[symbol->input].shape[symbol->axis];
    }
}

static void note_symbol(void *user, pc_expr x) {
    solver *s = user;
    if (x->op != PC_SYMBOL)
        return;
    const pc_symbol_info *symbol = &s->plan->symbols.items[x->value.i];
    s->reads_data |= symbol->input < 0;
    if (symbol->input >= 0 && s->guesses[symbol->input][symbol->axis])
        PC_PUSH(s->arena, s->reads, s->guesses[symbol->input][symbol->axis]);
}

static bool all_hold(const solver *s, pc_expr condition) {
    set_symbols(s);
    bool holds = pc_evaluate(condition, s->symbols).i;
    for (int i = 0; i < s->met.count && holds; i++)
        holds = pc_evaluate(s->met.items[i], s->symbols).i;
    return holds;
}

/* Gives these guesses one size that meets the condition, or leaves them. Larger sizes come first: models have minima.
 */
static bool move(const solver *s, pc_expr condition, guess *const *moved, int count) {
    int64_t *before = PC_ARRAY(s->arena, int64_t, count);
    for (int i = 0; i < count; i++)
        before[i] = moved[i]->size;
    int64_t start = count ? before[0] : 0;
    for (int64_t step = 0; count && step < LARGEST_GUESS; step++) {
        for (int i = 0; i < count; i++)
            moved[i]->size = start + step <= LARGEST_GUESS ? start + step : LARGEST_GUESS - step;
        if (all_hold(s, condition))
            return true;
    }
    for (int i = 0; i < count; i++)
        moved[i]->size = before[i];
    return false;
}

/* Tries the guesses together, as an image's height and width, and then one at a time, with batches last. */
static bool meet(solver *s, pc_expr condition) {
    PC_VEC(guess *) inner = {0};
    for (int i = 0; i < s->reads.count; i++)
        if (!s->reads.items[i]->is_batch)
            PC_PUSH(s->arena, inner, s->reads.items[i]);
    if (move(s, condition, inner.items, inner.count))
        return true;
    for (int batches = 0; batches < 2; batches++)
        for (int i = s->reads.count - 1; i >= 0; i--)
            if (s->reads.items[i]->is_batch == batches && move(s, condition, &s->reads.items[i], 1))
                return true;
    return false;
}

/* Stops at the first that it cannot meet, which the run will report. */
static void meet_requirements(solver *s) {
    s->symbols = PC_ARRAY(s->arena, pc_scalar, s->plan->symbols.count);
    set_symbols(s);
    for (int i = 0; i < s->plan->main.steps.count; i++) {
        const pc_step *step = s->plan->main.steps.items[i];
        if (step->kind != PC_STEP_REQUIRE)
            continue;
        pc_expr condition = step->require.condition;
        s->reads.count = 0;
        s->reads_data = false;
        pc_visit(&condition, 1, note_symbol, s);
        if (s->reads_data || !s->reads.count)
            continue;
        if (!pc_evaluate(condition, s->symbols).i && !meet(s, condition))
            return;
        PC_PUSH(s->arena, s->met, condition);
    }
}

void pc_guess_shapes(pc_arena *arena, const pc_ports *ports, const pc_plan *plan, const bool *wanted,
                     precast_tensor *shapes) {
    solver s = {arena, plan, shapes, pc_alloc(arena, (size_t)ports->count + 1, sizeof *s.guesses)};
    const precast_tensor *given = pc_copy(arena, shapes, (size_t)ports->count * sizeof *shapes);
    pc_table by_name = {.arena = arena};
    for (int i = 0; i < ports->count; i++)
        if (wanted[i] && shapes[i].rank < 0)
            start_shape(&s, ports, given, &by_name, i);
    if (plan && plan->inputs.count <= ports->count)
        meet_requirements(&s);
    for (int i = 0; i < ports->count; i++)
        for (int axis = 0; axis < PRECAST_MAX_RANK; axis++)
            if (s.guesses[i][axis])
                shapes[i].shape[axis] = s.guesses[i][axis]->size;
}
