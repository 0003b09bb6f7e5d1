/* How the copy engine sees a product's operands. */
#include <stdlib.h>

#include "backend/cuda/tactics/gemm/hopper.h"

/* Of columns that a map shuffles: 8 for each of four lanes. */
enum { LONGEST_RUN = 32 };

static int tile_depth(const pc_gemm *product) {
    return PC_GEMM_ROW_BYTES / product->element_bytes;
}

/* That needs a fence which came with CUDA 12.3. */
static bool can_map_in_block(const pc_gemm *product) {
    pc_code_form form = {0};
    pc_check(pc_code_form_for(product->offer->target, &form));
    return form.compiler_version >= 12030;
}

static bool can_have_map(const pc_gemm *product, const pc_tensor *tensor) {
    return pc_has_fixed_address(tensor) || can_map_in_block(product);
}

/* A map that is part of a graph serves a whole bucket, for which a local tensor has room. One in the block is made for
 * each run, and must not reach past the caller's memory. */
static pc_expr reach(const pc_tensor *tensor, pc_expr dim) {
    return pc_has_fixed_address(tensor) ? pc_capacity(dim) : dim;
}

static pc_expr room(const pc_gemm *product, const pc_tensor *tensor) {
    return reach(tensor, pc_shape_elements(product->pool, &tensor->shape));
}

static pc_matrix_map map_matrix(const pc_gemm *product, const pc_gemm_operand *operand) {
    const int chunk = 16 / product->element_bytes;
    const pc_expr stride = pc_is_int(operand->lines, 1) ? pc_round_up(product->depth, chunk) : operand->line_stride;
    const pc_expr offset = pc_substitute_var(operand->start, PC_VAR_BATCH, pc_int(product->pool, 0));
    if (!can_have_map(product, operand->tensor) || !pc_is_const(product->depth) || !pc_is_const(offset) ||
        !pc_is_const(stride) || stride->value.i <= 0 || pc_vector_bytes(product, operand) < 16)
        return (pc_matrix_map){0};
    pc_matrix_map map = {.offset = offset->value.i, .stride = stride->value.i};
    map.first_line = pc_divide_exactly(pc_sub(operand->start, offset), stride);
    map.possible = map.first_line && map.first_line->lo >= 0 && map.offset >= 0;
    const pc_expr past_first = pc_addi(room(product, operand->tensor), -map.offset - product->depth->value.i);
    map.lines = pc_addi(pc_divi(past_first, map.stride), 1);
    const bool in_runs = operand == &product->b && pc_is_const(operand->lines);
    if (map.possible && pc_is_int(map.first_line, 0))
        map.lines = pc_min(map.lines, pc_round_up(reach(operand->tensor, operand->lines), in_runs ? LONGEST_RUN : 1));
    map.lines = pc_max(map.lines, pc_int(product->pool, 1));
    return map;
}

/* The last run may reach past the columns, if the tensor has lines there. */
bool pc_maps_whole_runs(const pc_hopper_product *h, int run) {
    const pc_expr columns = h->product.columns;
    const bool has_spare_lines = h->product.parts == 1 && pc_is_int(h->b.first_line, 0) && pc_is_const(columns) &&
                                 h->b.lines->lo >= pc_round_up(columns, run)->value.i;
    return pc_divisor(h->b.first_line) % run == 0 && (pc_divisor(columns) % run == 0 || has_spare_lines) &&
           (!h->side || pc_maps_whole_runs(h->side, run));
}

/* An image's map holds its true sizes, so it is part of the graph only if they never change. */
static bool has_fixed_windows(const pc_gemm *product) {
    for (int i = 0; i < product->rank; i++)
        if (!pc_is_const(product->axes[i].size))
            return false;
    return pc_has_fixed_address(product->a.tensor);
}

/* A map has two spatial axes or three, and the more it has, the fewer bits for each corner and tap. */
static int mapped_axes(const pc_gemm *product) {
    return PC_MAX(product->rank, 2);
}

int64_t pc_farthest_corner(const pc_gemm *product) {
    return product->rank < 3 ? 127 : 15;
}

/* How far past the image's last pixel a window's corner may lie; INT32_MAX unless one number serves every size. */
static int64_t upper_corner(const pc_conv_axis *axis) {
    const int64_t pad = axis->pad->value.i, reach = (axis->kernel->value.i - 1) * axis->dilation;
    if (pc_is_const(axis->size) && pc_is_const(axis->output))
        return (axis->output->value.i - 1) * axis->stride - pad - (axis->size->value.i - 1);
    for (int64_t corner = -reach; corner <= axis->stride; corner++) {
        const pc_expr stops = pc_addi(pc_divi(pc_addi(axis->size, pad + corner - 1), axis->stride), 1);
        if (axis->output == stops || axis->output == pc_max(stops, pc_like(stops, 0)))
            return corner;
    }
    return INT32_MAX;
}

static bool axis_is_mappable(const pc_conv_axis *axis, int64_t most) {
    if (!pc_is_const(axis->kernel) || !pc_is_const(axis->pad))
        return false;
    return axis->size->hi > 0 && axis->stride <= 8 && axis->dilation <= most && axis->pad->value.i >= 0 &&
           axis->pad->value.i <= most && (axis->kernel->value.i - 1) * axis->dilation <= most &&
           llabs(upper_corner(axis)) <= most;
}

/* Where no window leaves the image sideways, a row of the kernel is contiguous. Read as the channels of overlapping
 * pixels, it fills a tile's depth even if the channels alone do not. */
static void fold_kernel_rows(pc_gemm *product) {
    pc_conv_axis *x = &product->axes[0];
    if (!pc_is_int(product->batches, 1) || product->channels->value.i % tile_depth(product) == 0 || x->dilation != 1 ||
        !pc_is_int(x->pad, 0) || upper_corner(x) > 1 - x->kernel->value.i)
        return;
    product->channels = pc_mul(product->channels, x->kernel);
    x->size = pc_addi(x->size, 1 - x->kernel->value.i);
    x->kernel = pc_int(product->pool, 1);
}

static bool windows_are_mappable(const pc_gemm *product) {
    for (int i = 0; i < mapped_axes(product); i++)
        if (!axis_is_mappable(&product->axes[i], pc_farthest_corner(product)))
            return false;
    /* Channels past a group's last would be the next group's, not zeros. */
    return (has_fixed_windows(product) || can_map_in_block(product)) && pc_is_const(product->channels) &&
           pc_is_const(product->pixel_stride) && pc_vector_bytes(product, &product->a) == 16 &&
           (pc_is_int(product->batches, 1) || product->channels->value.i % tile_depth(product) == 0);
}

static pc_tensor_map *new_map(const pc_gemm *product, int rank) {
    pc_tensor_map *map = PC_NEW(product->offer->plan->arena, pc_tensor_map);
    *map = (pc_tensor_map){.dtype = product->dtype, .rank = rank, .swizzle = PC_GEMM_ROW_BYTES};
    map->sizes[0] = product->depth;
    map->strides[0] = pc_int(product->pool, product->element_bytes);
    map->box[0] = tile_depth(product);
    return map;
}

static void set_axis(pc_tensor_map *map, int axis, pc_expr size, int64_t stride, int box) {
    map->sizes[axis] = size;
    map->strides[axis] = pc_muli(map->strides[0], stride);
    map->box[axis] = box;
}

static void write_map(pc_writer *w, const char *name, pc_tensor *tensor, const pc_tensor_map *map, int64_t offset,
                      bool fixed) {
    const pc_arg_kind kind = fixed ? PC_ARG_TENSOR_MAP : PC_ARG_TENSOR_MAP_SLOT;
    pc_write_arg(w, "const TensorMap *", name, (pc_arg){kind, tensor, pc_muli(map->strides[0], offset), map});
}

static void write_windows(pc_writer *w, const char *name, const pc_hopper_product *h, int rows) {
    const pc_gemm *product = &h->product;
    pc_tensor *image = product->a.tensor;
    const int axes = mapped_axes(product);
    pc_tensor_map *map = new_map(product, axes + 2);
    map->im2col = true;
    map->sizes[0] = pc_mul(product->batches, product->channels);
    map->box[1] = pc_first_lines(h, rows);
    map->strides[1] = pc_mul(map->strides[0], product->pixel_stride);
    for (int i = 0; i < axes; i++) {
        const pc_conv_axis *axis = &product->axes[i];
        map->sizes[1 + i] = axis->size;
        map->strides[2 + i] = pc_mul(map->strides[1 + i], i ? axis->size : image->shape.dims[product->rank]);
        map->steps[1 + i] = (int)axis->stride;
        map->lower[i] = (int)-axis->pad->value.i;
        map->upper[i] = h->upper[i];
    }
    const bool fixed = has_fixed_windows(product);
    map->sizes[axes + 1] = fixed ? pc_capacity(image->shape.dims[0]) : image->shape.dims[0];
    write_map(w, name, image, map, 0, fixed);
}

static void write_mapped_rows(pc_writer *w, const char *name, const pc_hopper_product *h, int rows) {
    pc_tensor_map *map = new_map(&h->product, 2);
    set_axis(map, 1, h->a.lines, h->a.stride, rows);
    write_map(w, name, h->product.a.tensor, map, h->a.offset, pc_has_fixed_address(h->product.a.tensor));
}

/* The order of the axes does what shuffled_column does in kernels/gemm_tiles.cuh. */
static void write_mapped_columns(pc_writer *w, const char *name, const pc_hopper_product *h, int columns, int width) {
    pc_pool *pool = h->product.pool;
    const bool shuffled = width > 2;
    const int unit = shuffled ? 4 * width : 1;
    const int sizes[] = {2, 4, width / 2}, strides[] = {1, width, 2};
    pc_tensor_map *map = new_map(&h->product, 5);
    for (int i = 0; i < 3; i++) {
        const int size = shuffled ? sizes[i] : 1;
        set_axis(map, 1 + i, pc_int(pool, size), h->b.stride * (shuffled ? strides[i] : 1), size);
    }
    set_axis(map, 4, pc_max(pc_divi(h->b.lines, unit), pc_int(pool, 1)), h->b.stride * unit, columns / unit);
    write_map(w, name, h->product.b.tensor, map, h->b.offset, pc_has_fixed_address(h->product.b.tensor));
}

/* What the kernel calls the maps of a product, and those of its side. */
typedef struct map_names {
    const char *windows, *a_bound, *b_bound, *a, *b;
} map_names;

static void write_maps(pc_writer *w, const map_names *names, const pc_hopper_product *h, const pc_tiling *tiling,
                       int box_columns) {
    const pc_gemm *product = &h->product;
    pc_write_define(w, names->windows, h->windows ? mapped_axes(product) : 0);
    pc_write_define(w, names->a_bound,
                    h->windows ? !has_fixed_windows(product) : !pc_has_fixed_address(product->a.tensor));
    pc_write_define(w, names->b_bound, !pc_has_fixed_address(product->b.tensor));
    if (h->windows)
        write_windows(w, names->a, h, tiling->rows);
    if (h->a.possible)
        write_mapped_rows(w, names->a, h, tiling->rows);
    if (h->b.possible)
        write_mapped_columns(w, names->b, h, box_columns, tiling->width);
}

static void write_side(pc_writer *w, const pc_hopper_product *side, const pc_tiling *tiling, int box_columns) {
    const pc_gemm *product = &side->product;
    write_maps(w, &(map_names){"SIDE_WINDOWS", "SIDE_A_BOUND", "SIDE_B_BOUND", "side_a_map", "side_b_map"}, side,
               tiling, box_columns);
    for (int i = 0; side->windows && i < 3; i++) {
        pc_write_dim(w, pc_format(product->offer->scratch, "side_output%d", i), product->axes[i].output);
        pc_write_dim(w, pc_format(product->offer->scratch, "side_stride%d", i),
                     pc_int(product->pool, product->axes[i].stride));
    }
}

void pc_write_tensor_maps(pc_writer *w, const pc_hopper_product *h, const pc_tiling *tiling, int box_columns) {
    write_maps(w, &(map_names){"A_MAPPED_WINDOWS", "A_BOUND", "B_BOUND", "a_map", "b_map"}, h, tiling, box_columns);
    if (h->windows || h->a.possible)
        pc_write_start(w, "a_start", h->windows ? h->product.a.start : h->a.first_line);
    if (h->b.possible)
        pc_write_start(w, "b_start", h->b.first_line);
    pc_write_define(w, "BOXES", tiling->columns / box_columns);
    pc_write_define(w, "TAPS", h->taps);
    pc_write_define(w, "REACH", h->reach);
    pc_write_define(w, "SLICES", pc_slices(h));
    pc_write_define(w, "SIDE_STEPS", h->side ? h->side->steps->value.i : 0);
    if (h->side)
        write_side(w, h->side, tiling, box_columns);
}

bool pc_map_windows(pc_hopper_product *h) {
    const pc_gemm *product = &h->product;
    if (!product->rank || !windows_are_mappable(product))
        return false;
    const pc_expr taps = pc_mul(product->axes[0].kernel, pc_mul(product->axes[1].kernel, product->axes[2].kernel));
    h->windows = true;
    h->steps = pc_mul(taps, pc_ceil_divi(product->channels, tile_depth(product)));
    for (int i = 0; i < mapped_axes(product); i++)
        h->upper[i] = (int)upper_corner(&product->axes[i]);
    /* The driver takes no map without a window. */
    for (int i = 0; i < product->rank; i++)
        h->guard =
            pc_and(h->guard, pc_lt(pc_int(product->pool, 0), pc_min(product->axes[i].size, product->axes[i].output)));
    return true;
}

/* With few channels the copy engine would bring mostly zeros. */
static void map_windows_if_it_pays(pc_hopper_product *h) {
    pc_hopper_product folded = *h;
    fold_kernel_rows(&folded.product);
    if (pc_map_windows(&folded) && 2 * folded.steps->value.i <= 3 * h->steps->value.i)
        *h = folded;
}

void pc_map_operands(pc_hopper_product *h) {
    const pc_gemm *product = &h->product;
    h->taps = 1;
    h->steps = pc_ceil_divi(product->depth, tile_depth(product));
    if (!pc_widens_weights(product))
        h->b = map_matrix(product, &product->b);
    if (!product->rank)
        h->a = map_matrix(product, &product->a);
    else if (windows_are_mappable(product))
        map_windows_if_it_pays(h);
}
