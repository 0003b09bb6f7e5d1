/* Operators that sample an image at coordinates that are data. */
#include "ops/common.h"

#include <math.h>

static pc_expr lerp(pc_expr a, pc_expr b, pc_expr fraction) {
    fraction = pc_cast(a->type, fraction);
    return pc_add(pc_mul(a, pc_sub(pc_like(a, 1), fraction)), pc_mul(b, fraction));
}

/* ---- GridSample ---- */

typedef enum grid_mode { LINEAR, NEAREST, CUBIC } grid_mode;
typedef enum grid_padding { ZEROS, BORDER, REFLECTION } grid_padding;

typedef struct grid {
    pc_lower *l;
    const pc_tensor *x;
    grid_mode mode;
    grid_padding padding;
    bool align_corners;
    pc_expr point[PRECAST_MAX_RANK]; /* in pixels, for each spatial axis of x */
} grid;

/* Brings a coordinate into the image as the padding says. */
static pc_expr padded(const grid *g, pc_expr at, pc_expr size) {
    if (g->padding == ZEROS)
        return at;
    pc_expr last = pc_cast(at->type, pc_addi(size, -1)), zero = pc_like(at, 0);
    if (g->padding == REFLECTION) {
        double margin = g->align_corners ? 0 : 0.5;
        pc_expr period = pc_scaled(pc_shifted(last, 2 * margin), 2);
        pc_expr phase = pc_mod(pc_unary(PC_ABS, pc_shifted(at, margin)), period);
        at = pc_select(pc_lt(zero, period), pc_shifted(pc_min(phase, pc_sub(period, phase)), -margin), zero);
    }
    return pc_clamp(at, zero, last);
}

static pc_expr sample_grid(const grid *g, pc_index index, int axis, pc_expr inside);

static pc_expr sample_at(const grid *g, pc_index index, int axis, pc_expr inside, pc_expr position) {
    index.at[axis] = position;
    return sample_grid(g, index, axis + 1, pc_and(inside, pc_within(position, g->x->shape.dims[axis])));
}

static pc_expr sample_grid(const grid *g, pc_index index, int axis, pc_expr inside) {
    if (axis == g->x->shape.rank) {
        pc_expr value = pc_at_if(g->l, g->x, index, inside);
        return g->mode != NEAREST && value->type < PC_F32 ? pc_cast(PC_F32, value) : value;
    }
    pc_expr size = g->x->shape.dims[axis], at = g->mode == CUBIC ? g->point[axis] : padded(g, g->point[axis], size);
    if (g->mode == NEAREST)
        return sample_at(g, index, axis, inside, pc_to_index(pc_unary(PC_RINT, at)));
    pc_expr low = pc_unary(PC_FLOOR, at), fraction = pc_sub(at, low);
    if (g->mode == LINEAR) {
        pc_expr first = sample_at(g, index, axis, inside, pc_to_index(low));
        return lerp(first, sample_at(g, index, axis, inside, pc_addi(pc_to_index(low), 1)), fraction);
    }
    pc_expr sum = NULL;
    for (int tap = -1; tap <= 2; tap++) {
        pc_expr value = sample_at(g, index, axis, inside, pc_to_index(padded(g, pc_shifted(low, tap), size)));
        pc_expr weight = pc_cubic_weight(pc_unary(PC_ABS, pc_shifted(fraction, -tap)), -0.75);
        value = pc_mul(value, pc_cast(value->type, weight));
        sum = sum ? pc_add(sum, value) : value;
    }
    return sum;
}

static void lower_grid_sample(pc_lower *l) {
    static const grid_mode modes[] = {LINEAR, NEAREST, CUBIC, LINEAR, CUBIC};
    pc_tensor *x = pc_with_rank(l, pc_numeric_input(l, 0), 3, 6, "the input");
    int rank = x->shape.rank;
    pc_tensor *points = pc_with_rank(l, pc_float_input(l, 1), rank, rank, "the grid");
    grid g = {l, x, modes[PC_CHOICE(l, "mode", "linear", "nearest", "cubic", "bilinear", "bicubic")],
              (grid_padding)PC_CHOICE(l, "padding_mode", "zeros", "border", "reflection"),
              pc_attr_int(l, "align_corners", 0) != 0};
    pc_require_equal(l, points->shape.dims[rank - 1], pc_int(l->pool, rank - 2), "the numbers of coordinates");
    pc_shape shape =
        PC_SHAPE(pc_require_equal(l, x->shape.dims[0], points->shape.dims[0], "the batch sizes"), x->shape.dims[1]);
    pc_push_dims(l, &shape, &points->shape, 1, rank - 1);
    pc_index index = pc_vars(&shape), entry = index;
    for (int axis = 2; axis < rank; axis++)
        entry.at[axis - 1] = index.at[axis];
    for (int axis = 2; axis < rank; axis++) {
        entry.at[rank - 1] = pc_int(l->pool, rank - 1 - axis);
        pc_expr unit = pc_scaled(pc_shifted(pc_at(l, points, entry), 1), 0.5), size = x->shape.dims[axis];
        g.point[axis] = g.align_corners ? pc_mul(unit, pc_cast(unit->type, pc_addi(size, -1)))
                                        : pc_shifted(pc_mul(unit, pc_cast(unit->type, size)), -0.5);
    }
    pc_expr value = pc_cast(pc_class_of(x->dtype), sample_grid(&g, index, 2, pc_bool(l->pool, true)));
    pc_output(l, 0, pc_emit_map(l, x->dtype, &shape, value));
}

static void lower_affine_grid(pc_lower *l) {
    pc_shape image = pc_shape_from(l, pc_integer_input(l, 1));
    int rank = image.rank - 2;
    if (rank != 2 && rank != 3)
        pc_invalid(l, "the size has %d values, but must have 4 or 5", image.rank);
    pc_tensor *theta = pc_with_shape(
        l, pc_float_input(l, 0), PC_SHAPE(image.dims[0], pc_int(l->pool, rank), pc_int(l->pool, rank + 1)), "theta");
    pc_shape shape = PC_SHAPE(theta->shape.dims[0]);
    pc_push_dims(l, &shape, &image, 2, image.rank);
    pc_push_dim(l, &shape, pc_int(l->pool, rank));
    pc_index i = pc_vars(&shape);
    pc_expr value = pc_at(l, theta, PC_INDEX(i.at[0], i.at[rank + 1], pc_int(l->pool, rank)));
    bool align_corners = pc_attr_int(l, "align_corners", 0) != 0;
    for (int axis = 1; axis <= rank; axis++) {
        pc_expr size = shape.dims[axis], twice = pc_addi(pc_muli(i.at[axis], 2), !align_corners);
        pc_expr span = align_corners ? pc_max(pc_addi(size, -1), pc_int(l->pool, 1)) : size;
        pc_expr unit = pc_shifted(pc_div(pc_cast(value->type, twice), pc_cast(value->type, span)), -1);
        value = pc_add(value,
                       pc_mul(unit, pc_at(l, theta, PC_INDEX(i.at[0], i.at[rank + 1], pc_int(l->pool, rank - axis)))));
    }
    pc_output(l, 0, pc_emit_map(l, theta->dtype, &shape, value));
}

/* ---- Regions of interest ---- */

/* The greatest of a count that each region has, on the host: the extent for a reduction that they all share. */
static pc_expr greatest_count(pc_lower *l, pc_expr region, pc_expr count, pc_expr regions) {
    pc_expr k = pc_reduce_var(regions);
    pc_expr each = pc_is_const(region) ? count : pc_replace(count, region, k);
    pc_expr most = pc_max(pc_reduce(PC_MAXIMUM, k, each), pc_int(l->pool, 0));
    most = pc_host_value(l, pc_emit_map(l, PRECAST_INT64, &(pc_shape){0}, most));
    pc_require_that(l, pc_le(most, pc_int(l->pool, 1 << 14)), "a region needs {} samples across one bin", most);
    return pc_as_dim(l, most, "the number of samples");
}

/* One axis of RoiAlign's samples in a bin. */
typedef struct bin_axis {
    pc_expr var, count;
    pc_expr low, high, fraction;
    pc_expr taken, inside;
} bin_axis;

/* `axis` is 2 or 3. */
static bin_axis bin_axis_of(pc_lower *l, const pc_tensor *x, const pc_tensor *rois, const pc_shape *shape, int axis) {
    pc_index i = pc_vars(shape);
    double scale = pc_attr_float(l, "spatial_scale", 1);
    bool half_pixel =
        l->opset >= 16 && PC_CHOICE(l, "coordinate_transformation_mode", "half_pixel", "output_half_pixel") == 0;
    pc_expr ends[2];
    for (int side = 0; side < 2; side++) {
        pc_expr given = pc_at(l, rois, PC_INDEX(i.at[0], pc_int(l->pool, 3 - axis + 2 * side)));
        ends[side] = pc_shifted(pc_scaled(given, scale), half_pixel ? -0.5 : 0);
    }
    pc_class type = ends[0]->type;
    pc_expr length = pc_sub(ends[1], ends[0]), zero = pc_like(length, 0);
    pc_expr bin = pc_div(half_pixel ? length : pc_max(length, pc_like(length, 1)), pc_cast(type, shape->dims[axis]));

    bin_axis b = {.taken = pc_bool(l->pool, true)};
    if (pc_attr_int(l, "sampling_ratio", 0) > 0) {
        b.count = pc_int(l->pool, pc_attr_count(l, "sampling_ratio", 0));
        b.var = pc_reduce_var(b.count);
    } else {
        b.count = pc_max(pc_to_index(pc_unary(PC_CEIL, bin)), pc_int(l->pool, 0));
        b.var = pc_reduce_var(greatest_count(l, i.at[0], b.count, shape->dims[0]));
        b.taken = pc_lt(b.var, b.count);
    }
    pc_expr within_bin = pc_div(pc_mul(pc_shifted(pc_cast(type, b.var), 0.5), bin), pc_cast(type, b.count));
    pc_expr at = pc_add(pc_add(ends[0], pc_mul(pc_cast(type, i.at[axis]), bin)), within_bin);
    pc_expr size = x->shape.dims[axis], last = pc_addi(size, -1);
    b.inside = pc_and(b.taken, pc_and(pc_le(pc_like(at, -1), at), pc_le(at, pc_cast(type, size))));
    at = pc_clamp(at, zero, pc_cast(type, last));
    b.low = pc_clamp(pc_cast(PC_INT, at), pc_int(l->pool, 0), last);
    b.high = pc_min(pc_addi(b.low, 1), last);
    b.fraction = pc_sub(at, pc_cast(type, b.low));
    return b;
}

static void require_pixels(pc_lower *l, const pc_tensor *x) {
    pc_require_that(l, pc_lt(pc_int(l->pool, 0), pc_mul(x->shape.dims[2], x->shape.dims[3])), "the image is empty");
}

static void lower_roi_align(pc_lower *l) {
    pc_tensor *x = pc_with_rank(l, pc_float_input(l, 0), 4, 4, "the input");
    pc_tensor *rois = pc_with_rank(l, pc_input_like(l, 1, x), 2, 2, "the regions");
    pc_with_shape(l, rois, PC_SHAPE(rois->shape.dims[0], pc_int(l->pool, 4)), "the regions");
    pc_tensor *images = pc_with_shape(l, pc_integer_input(l, 2), PC_SHAPE(rois->shape.dims[0]), "the batch indices");
    require_pixels(l, x);
    pc_shape shape =
        PC_SHAPE(rois->shape.dims[0], x->shape.dims[1], pc_int(l->pool, pc_attr_count(l, "output_height", 1)),
                 pc_int(l->pool, pc_attr_count(l, "output_width", 1)));
    pc_index i = pc_vars(&shape);
    pc_expr image = pc_position(l, pc_at(l, images, i), x->shape.dims[0], &images->shape, false);
    bin_axis rows = bin_axis_of(l, x, rois, &shape, 2), columns = bin_axis_of(l, x, rois, &shape, 3);
    pc_op op = PC_CHOICE(l, "mode", "avg", "max") == 0 ? PC_ADD : PC_MAXIMUM;
    pc_expr one = pc_like(rows.fraction, 1), zero = pc_like(one, 0), value = NULL;
    for (int corner = 0; corner < 4; corner++) {
        bool down = corner / 2, right = corner % 2;
        pc_expr weight = pc_mul(down ? rows.fraction : pc_sub(one, rows.fraction),
                                right ? columns.fraction : pc_sub(one, columns.fraction));
        pc_index from = PC_INDEX(image, i.at[1], down ? rows.high : rows.low, right ? columns.high : columns.low);
        pc_expr term = pc_mul(weight, pc_at(l, x, from));
        value = value ? pc_binary(op, value, term) : term;
    }
    value = pc_select(pc_and(rows.inside, columns.inside), value, zero);
    if (op == PC_MAXIMUM)
        value = pc_select(pc_and(rows.taken, columns.taken), value, pc_like(one, -INFINITY));
    value = pc_reduce(op, rows.var, pc_reduce(op, columns.var, value));
    pc_expr count = pc_cast(one->type, pc_mul(rows.count, columns.count));
    value = pc_select(pc_lt(zero, count), op == PC_ADD ? pc_div(value, count) : value, zero);
    pc_output(l, 0, pc_emit_map(l, x->dtype, &shape, value));
}

/* The pixels [*start, *end) of one axis that a bin of MaxRoiPool covers. Returns the most that any bin does. */
static pc_expr pooled_range(pc_lower *l, const pc_tensor *x, const pc_tensor *rois, const pc_shape *shape, int axis,
                            pc_expr *start, pc_expr *end) {
    pc_index i = pc_vars(shape);
    pc_expr ends[2], zero = pc_int(l->pool, 0), size = x->shape.dims[axis];
    for (int side = 0; side < 2; side++) {
        pc_expr at = pc_at(l, rois, PC_INDEX(i.at[0], pc_int(l->pool, 4 - axis + 2 * side)));
        at = pc_scaled(at, pc_attr_float(l, "spatial_scale", 1));
        ends[side] = pc_to_index(pc_select(pc_lt(at, pc_like(at, 0)), pc_shifted(at, -0.5), pc_shifted(at, 0.5)));
    }
    pc_expr length = pc_max(pc_addi(pc_sub(ends[1], ends[0]), 1), pc_int(l->pool, 1));
    pc_expr bin = pc_div(pc_cast(PC_F32, length), pc_cast(PC_F32, shape->dims[axis]));
    pc_expr here = pc_cast(PC_F32, i.at[axis]);
    *start = pc_clamp(pc_add(ends[0], pc_to_index(pc_unary(PC_FLOOR, pc_mul(here, bin)))), zero, size);
    *end = pc_clamp(pc_add(ends[0], pc_to_index(pc_unary(PC_CEIL, pc_mul(pc_shifted(here, 1), bin)))), zero, size);
    return greatest_count(l, i.at[0], pc_min(pc_addi(pc_to_index(bin), 3), size), shape->dims[0]);
}

static void lower_max_roi_pool(pc_lower *l) {
    pc_tensor *x = pc_with_rank(l, pc_float_input(l, 0), 4, 4, "the input");
    pc_tensor *rois = pc_with_rank(l, pc_input_like(l, 1, x), 2, 2, "the regions");
    pc_with_shape(l, rois, PC_SHAPE(rois->shape.dims[0], pc_int(l->pool, 5)), "the regions");
    int64_t bins[2];
    pc_attr_sizes(l, "pooled_shape", 2, 1, bins);
    pc_shape shape =
        PC_SHAPE(rois->shape.dims[0], x->shape.dims[1], pc_int(l->pool, bins[0]), pc_int(l->pool, bins[1]));
    pc_index from = pc_vars(&shape);
    pc_expr image = pc_cast(PC_INT, pc_at(l, rois, PC_INDEX(from.at[0], pc_int(l->pool, 0))));
    from.at[0] = pc_position(l, image, x->shape.dims[0], &rois->shape, false);
    pc_expr inside = pc_bool(l->pool, true), filled = inside, vars[2];
    for (int axis = 2; axis < 4; axis++) {
        pc_expr start, end;
        vars[axis - 2] = pc_reduce_var(pooled_range(l, x, rois, &shape, axis, &start, &end));
        from.at[axis] = pc_add(start, vars[axis - 2]);
        inside = pc_and(inside, pc_lt(from.at[axis], end));
        filled = pc_and(filled, pc_lt(start, end));
    }
    pc_expr value = pc_select(inside, pc_at_if(l, x, from, inside), pc_bottom(l, x->dtype));
    value = pc_reduce(PC_MAXIMUM, vars[0], pc_reduce(PC_MAXIMUM, vars[1], value));
    pc_output(l, 0, pc_emit_map(l, x->dtype, &shape, pc_select(filled, value, pc_like(value, 0))));
}

const pc_operator pc_sample_operators[] = {
    {"AffineGrid", lower_affine_grid},
    {"GridSample", lower_grid_sample, 0, NULL, "Up to four spatial axes."},
    {"GridSample", lower_grid_sample, 0, PC_MICROSOFT},
    {"MaxRoiPool", lower_max_roi_pool, 0, NULL, "The host waits for the size of the largest bin."},
    {"RoiAlign", lower_roi_align, 0, NULL, "With no `sampling_ratio`, the host waits for the size of the largest bin."},
    {0},
};
