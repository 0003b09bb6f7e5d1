/* Scatters, with the result that a serial loop would give.
 *
 * The domain is split into *writers* and the *slice*, the stretch of neighbouring elements that each writer
 * writes; so two writers have the same slice of the output or nothing in common. Where the last write wins,
 * writers claim their slices and the output is then gathered. Otherwise they are sorted by slice, and one thread
 * applies those of an element in order. */
#include "backend/cuda/tactics/map/map.h"
#include "backend/cuda/tactics/sort.h"

#define THREADS 256

typedef struct scatter {
    pc_map_tactic t;
    pc_plan *plan;
    const pc_step *step;
    pc_map_axes writers, slice;
    pc_expr writer_count, slice_size, slice_count;
    pc_expr target; /* the slice that a writer writes, or slice_count for none */
    pc_expr value;
} scatter;

/* Moves innermost axes to the slice for as long as the offset shows that they are dense in it. */
static void split_domain(scatter *s) {
    pc_pool *pool = s->plan->pool;
    const pc_store *store = &s->step->stores.items[0];
    pc_expr elements = pc_shape_elements(pool, &store->tensor->shape), target = store->offset;
    pc_map_axes all = pc_map_of(pool, s->step).axes;
    int first = all.count;
    for (; first > 0; first--) {
        pc_expr var = all.vars[first - 1], stride, rest;
        if (pc_uses_var(store->guard, pc_var_id(var)) || !pc_linear(target, pc_var_id(var), &stride, &rest) ||
            !pc_is_int(stride, 1))
            break;
        pc_expr coarser = pc_divide_exactly(rest, pc_extent(var)), fewer = pc_divide_exactly(elements, pc_extent(var));
        if (!coarser || !fewer)
            break;
        target = coarser;
        elements = fewer;
    }
    for (int i = 0; i < all.count; i++) {
        pc_map_axes *part = i < first ? &s->writers : &s->slice;
        part->vars[part->count++] = all.vars[i];
    }
    s->writer_count = pc_map_axes_size(pool, &s->writers);
    s->slice_size = pc_map_axes_size(pool, &s->slice);
    s->slice_count = elements;
    s->target = pc_select(store->guard, target, elements);
    s->value = store->value;
}

static pc_expr for_writer(const scatter *s, pc_expr x, pc_expr writer) {
    return pc_at_point(&(pc_point){&s->writers, writer, 1, 0}, x);
}

static void launch_map(scatter *s, const pc_map_axes *axes, pc_tensor *tensor, pc_expr offset, pc_expr value) {
    pc_map map = {.pool = s->plan->pool, .axes = *axes};
    PC_PUSH(s->plan->arena, map.stores,
            (pc_store){.tensor = tensor, .offset = offset, .value = value, .guard = pc_bool(map.pool, true)});
    pc_launch_points(&s->t, &map);
}

static pc_map_axes one_axis(pc_expr var) {
    return (pc_map_axes){var->op == PC_VAR, {var}};
}

static precast_dtype index_type(const scatter *s) {
    return s->t.wide ? PRECAST_INT64 : PRECAST_INT32;
}

static void launch_last_wins(scatter *s) {
    pc_pool *pool = s->plan->pool;
    pc_expr always = pc_bool(pool, true), zero = pc_int(pool, 0), slice = pc_var(PC_VAR_FOURTH, s->slice_count);
    pc_staged_tensor owners =
        pc_add_staged_tensor(&s->t, index_type(s), pc_capacity(s->slice_count)); /* 1 + the writer, or 0 */
    pc_map_axes axes = one_axis(slice);
    launch_map(s, &axes, owners.tensor, slice, zero);

    pc_writer *w = pc_writer_create(s->t.offer, s->t.wide);
    pc_write_define(w, "THREADS", THREADS);
    pc_write_dim(w, "writers", s->writer_count);
    pc_write_dim(w, "slices", s->slice_count);
    pc_write_arg(w, "Unsigned<sizeof(index_t)> *", "owners", owners.address);
    pc_write_index(w, &(pc_signature){"target", {PC_VAR_OUTER}, 1},
                   for_writer(s, s->target, pc_var(PC_VAR_OUTER, s->writer_count)));
    pc_writer_finish(w, s->t.tactic, "scatter_claim.cu", THREADS, 0)->grid[0] =
        pc_ceil_divi(pc_capacity(s->writer_count), THREADS);

    pc_expr owner = pc_load(s->plan, owners.tensor, slice, always), claimed = pc_lt(zero, owner), offset = slice;
    for (int i = 0; i < s->slice.count; i++) {
        axes.vars[axes.count++] = s->slice.vars[i];
        offset = pc_add(pc_mul(offset, pc_extent(s->slice.vars[i])), s->slice.vars[i]);
    }
    pc_expr written = for_writer(s, pc_under_guard(s->value, claimed), pc_max(pc_addi(owner, -1), zero));
    pc_expr old = pc_load(s->plan, s->step->inputs.items[0], offset, pc_not(claimed));
    launch_map(s, &axes, s->step->outputs.items[0], offset, pc_select(claimed, written, old));
}

static void launch_combining(scatter *s) {
    pc_pool *pool = s->plan->pool;
    pc_tensor *output = s->step->outputs.items[0];
    pc_expr element = pc_var(0, pc_shape_elements(pool, &output->shape));
    pc_map_axes axes = one_axis(element);
    launch_map(s, &axes, output, element, pc_load(s->plan, s->step->inputs.items[0], element, pc_bool(pool, true)));

    pc_expr room = pc_capacity(s->writer_count), writer = pc_var(PC_VAR_FOURTH, s->writer_count);
    pc_staged_tensor targets = pc_add_staged_tensor(&s->t, index_type(s), room);
    pc_arg order = pc_reserve(s->t.tactic, pc_muli(room, 8));
    axes = one_axis(writer);
    launch_map(s, &axes, targets.tensor, writer, for_writer(s, s->target, writer));
    pc_launch_sort(s->t.offer, s->t.tactic, s->t.wide,
                   &(pc_sort_job){index_type(s), false, pc_int(pool, 1), s->writer_count, s->writer_count,
                                  targets.address, order});

    pc_writer *w = pc_writer_create(s->t.offer, s->t.wide);
    pc_write_define(w, "THREADS", THREADS);
    pc_write_type(w, "Element", output->dtype);
    pc_print(&w->definitions, "typedef %s Operation;\n", pc_joiner(s->step->scatter.combine));
    pc_write_dim(w, "writers", s->writer_count);
    pc_write_dim(w, "slices", s->slice_count);
    pc_write_dim(w, "slice_size", pc_max(s->slice_size, pc_int(pool, 1)));
    pc_write_arg(w, "const index_t *", "targets", targets.address);
    pc_write_arg(w, "const i64 *", "order", order);
    pc_write_pointer(w, "output", output);
    pc_expr value = pc_at_point(&(pc_point){&s->slice, pc_var(PC_VAR_INNER, s->slice_size), 1, 0}, s->value);
    pc_write_values(w, &(pc_signature){"value", {PC_VAR_FOURTH, PC_VAR_INNER}, 2}, for_writer(s, value, writer), false);
    pc_writer_finish(w, s->t.tactic, "scatter_combine.cu", THREADS, 0)->grid[0] =
        pc_ceil_divi(pc_capacity(pc_mul(s->writer_count, s->slice_size)), THREADS);
}

static void add_scatter(pc_offer *offer, const pc_step *step, pc_expr guard, bool wide) {
    bool combining = step->scatter.combine != PC_CONST;
    pc_tactic *tactic = pc_new_tactic(offer, "scatter.%s%s", combining ? "sorted" : "claimed", wide ? ".wide" : "");
    tactic->guard = guard;
    scatter s = {.t = {.offer = offer, .tactic = tactic, .wide = wide}, .plan = offer->plan, .step = step};
    split_domain(&s);
    if (combining)
        launch_combining(&s);
    else
        launch_last_wins(&s);
}

void pc_offer_scatter(pc_offer *offer) {
    pc_offer_in_both_widths(offer, offer->step, add_scatter);
}
