/* Reads a matmul or conv step as a product, and writes what every GEMM kernel needs to know about it. */
#include "backend/cuda/tactics/gemm/gemm.h"

#include <string.h>

#include "backend/cuda/tactics/absorb.h"
#include "backend/cuda/tactics/rates.h"

/* ---- Reading the step ---- */

static bool read_operand(const pc_gemm *product, pc_expr load, int line_var, pc_expr lines, pc_gemm_operand *operand) {
    pc_expr rest;
    if (load->op != PC_LOAD || !pc_is_int(load->args[0], 1))
        return false;
    *operand = (pc_gemm_operand){.tensor = pc_tensor_of(product->offer->plan, load), .lines = lines};
    pc_expr offset = load->args[1];
    if (operand == &product->b && product->step->matmul.code == PRECAST_UINT4)
        offset = pc_add(pc_substitute_var(offset, PC_VAR_DEPTH, pc_int(product->pool, 0)),
                        pc_var(PC_VAR_DEPTH, product->depth));
    return pc_linear(offset, line_var, &operand->line_stride, &rest) &&
           pc_linear(rest, PC_VAR_DEPTH, &operand->depth_stride, &operand->start) && pc_is_host(operand->line_stride) &&
           pc_is_host(operand->depth_stride);
}

static bool read_matmul(pc_gemm *product, const pc_step *step) {
    product->depth = step->matmul.depth;
    return read_operand(product, step->matmul.a, PC_VAR_ROW, product->rows, &product->a) &&
           read_operand(product, step->matmul.b, PC_VAR_COLUMN, product->columns, &product->b);
}

/* Makes the groups the batch, in the stores too. */
static void split_groups(pc_gemm *product, int64_t groups) {
    product->batches = pc_int(product->pool, groups);
    product->columns = pc_divi(product->columns, groups);
    const pc_expr column = pc_add(pc_mul(pc_var(PC_VAR_BATCH, product->batches), product->columns),
                                  pc_var(PC_VAR_COLUMN, product->columns));
    pc_store *stores = PC_ARRAY(product->offer->plan->arena, pc_store, product->store_count);
    for (int i = 0; i < product->store_count; i++) {
        stores[i] = product->stores[i];
        stores[i].offset = pc_substitute_var(stores[i].offset, PC_VAR_COLUMN, column);
        stores[i].value = pc_substitute_var(stores[i].value, PC_VAR_COLUMN, column);
        stores[i].guard = pc_substitute_var(stores[i].guard, PC_VAR_COLUMN, column);
    }
    product->stores = stores;
}

static bool is_depthwise(const pc_step *step) {
    enum { FEW = 4 }; /* channels, which would leave most of a tensor core idle */
    if (step->kind != PC_STEP_CONV || step->conv.groups == 1)
        return false;
    const pc_tensor *weights = step->inputs.items[1];
    const pc_expr channels = weights->shape.dims[step->conv.rank + 1];
    return pc_is_int(channels, 1) ||
           (channels->hi <= FEW && step->conv.groups >= FEW && pc_shape_is_static(&weights->shape) &&
            pc_is_float(weights->dtype) && weights->dtype == step->inputs.items[0]->dtype &&
            precast_dtype_size(weights->dtype) > 1);
}

static bool read_conv(pc_gemm *product, const pc_step *step) {
    const pc_conv *conv = &step->conv;
    pc_tensor *image = step->inputs.items[0], *weights = step->inputs.items[1];
    const pc_expr zero = pc_int(product->pool, 0), one = pc_int(product->pool, 1);
    product->rank = conv->rank;
    for (int i = 0; i < 3; i++) {
        const int axis = conv->rank - 1 - i;
        product->axes[i] = axis < 0 ? (pc_conv_axis){one, one, one, zero, 1, 1}
                                    : (pc_conv_axis){.size = image->shape.dims[1 + axis],
                                                     .output = conv->output[axis],
                                                     .kernel = weights->shape.dims[1 + axis],
                                                     .pad = conv->pads[axis],
                                                     .stride = conv->strides[axis],
                                                     .dilation = conv->dilations[axis]};
    }
    product->channels = weights->shape.dims[conv->rank + 1];
    product->pixel_stride = image->shape.dims[conv->rank + 1];
    product->depth = pc_shape_product(product->pool, &weights->shape, 1, conv->rank + 2);
    if (conv->groups > 1 && !is_depthwise(step))
        split_groups(product, conv->groups);

    const pc_expr group = pc_var(PC_VAR_BATCH, product->batches);
    product->a = (pc_gemm_operand){.tensor = image, .start = pc_mul(group, product->channels), .lines = product->rows};
    product->b = (pc_gemm_operand){.tensor = weights,
                                   .start = pc_mul(group, pc_mul(product->columns, product->depth)),
                                   .lines = product->columns,
                                   .line_stride = product->depth,
                                   .depth_stride = one};
    return true;
}

static void weigh_node(void *user, pc_expr x) {
    pc_gemm *product = user;
    if (x->op == PC_LOAD) {
        const int bytes = (pc_dtype_bits(pc_tensor_of(product->offer->plan, x)->dtype) + 7) / 8;
        if (!pc_uses_var(x, PC_VAR_COLUMN))
            product->fetched_row_bytes += bytes;
        else if (!pc_uses_var(x, PC_VAR_ROW))
            product->fetched_column_bytes += bytes;
        else
            product->fetched_bytes += bytes;
    }
    if (x->type >= PC_F32 && x->count)
        product->epilogue_instructions += x->op >= PC_SQRT && x->op <= PC_ATANH ? 9 : 1;
}

void pc_weigh_epilogue(pc_gemm *product) {
    product->stored_bytes = product->fetched_bytes = product->fetched_row_bytes = product->fetched_column_bytes = 0;
    pc_expr *values = PC_ARRAY(product->offer->plan->arena, pc_expr, product->store_count);
    for (int i = 0; i < product->store_count; i++) {
        values[i] = product->stores[i].value;
        product->stored_bytes += (pc_dtype_bits(product->stores[i].tensor->dtype) + 7) / 8;
    }
    product->epilogue_instructions = product->store_count;
    pc_visit(values, product->store_count, weigh_node, product);
}

static bool is_int8(precast_dtype dtype) {
    return dtype == PRECAST_INT8 || dtype == PRECAST_UINT8;
}

static bool is_fp8(precast_dtype dtype) {
    return dtype == PRECAST_FLOAT8_E4M3FN || dtype == PRECAST_FLOAT8_E5M2;
}

static bool read_types(pc_gemm *product) {
    const precast_dtype a = product->a.tensor->dtype, b = product->b.tensor->dtype;
    const bool packed = pc_has_packed_weights(product->step);
    product->dtype = a;
    product->element_bytes = pc_dtype_bits(a) / 8;
    product->code = packed ? product->step->matmul.code : b;
    product->weight_dtype = product->element_bytes == 1 ? b : a;
    if (a == PRECAST_FLOAT32)
        return packed || b == a || pc_is_half(b);
    return pc_is_half(a) ? packed || b == a : (is_int8(a) && is_int8(b)) || (is_fp8(a) && is_fp8(b));
}

static void cheapen_stores(pc_gemm *product) {
    pc_store *stores =
        pc_copy(product->offer->plan->arena, product->stores, (size_t)product->store_count * sizeof *stores);
    for (int i = 0; i < product->store_count; i++)
        stores[i].value = pc_with_cheap_rounding(stores[i].value);
    product->stores = stores;
}

bool pc_read_product(pc_offer *offer, pc_gemm *product) {
    const pc_step *step = offer->step;
    if ((step->kind != PC_STEP_MATMUL && step->kind != PC_STEP_CONV) || !step->stores.count)
        return false;
    *product = (pc_gemm){.offer = offer,
                         .pool = offer->plan->pool,
                         .step = step,
                         .parts = 1,
                         .batches = step->domain.dims[PC_VAR_BATCH],
                         .rows = step->domain.dims[PC_VAR_ROW],
                         .columns = step->domain.dims[PC_VAR_COLUMN],
                         .stores = step->stores.items,
                         .store_count = step->stores.count,
                         .epilogues = pc_copy(offer->scratch, &(pc_table){.arena = offer->scratch}, sizeof(pc_table)),
                         .depthwise = is_depthwise(step)};
    if (!(step->kind == PC_STEP_MATMUL ? read_matmul(product, step) : read_conv(product, step)))
        return false;
    if (pc_may_approximate(step))
        cheapen_stores(product);
    pc_weigh_epilogue(product);
    const pc_expr work = pc_mul(pc_mul(product->batches, product->rows), pc_mul(product->columns, product->depth));
    return read_types(product) && !pc_is_int(work, 0);
}

bool pc_read_step_before(const pc_offer *offer, pc_gemm *product) {
    if (!offer->position)
        return false;
    pc_offer *before = pc_copy(offer->scratch, offer, sizeof *offer);
    before->step = offer->block->steps.items[--before->position];
    before->tf32 = offer->tf32_before;
    return before->step->segment == offer->step->segment && before->step->place == offer->step->place &&
           pc_read_product(before, product);
}

static bool only_feeds_offer(pc_offer *offer, const pc_gemm *product) {
    const pc_store *store = product->stores;
    const pc_expr row = pc_var(PC_VAR_ROW, product->rows), column = pc_var(PC_VAR_COLUMN, product->columns);
    return product->store_count == 1 && pc_is_int(product->batches, 1) && pc_is_int(store->guard, 1) &&
           store->offset == pc_add(pc_mul(row, product->columns), column) && store->value->type == PC_F32 &&
           pc_dtype_bits(store->tensor->dtype) >= 16 && !pc_is_still_needed(offer, 1, store->tensor);
}

bool pc_read_product_before(pc_offer *offer, pc_gemm *product) {
    if (!pc_read_step_before(offer, product))
        return false;
    product->offer = offer;
    return (product->dtype != PRECAST_FLOAT32 || offer->tf32 == offer->tf32_before) && only_feeds_offer(offer, product);
}

/* ---- Choices ---- */

pc_expr pc_product_fits_32_bits(const pc_gemm *product, int before) {
    return pc_all_fit_32_bits(product->offer, product->absorbs + before);
}

/* A host condition under which x, which may use the batch variable, is a multiple of n. */
static pc_expr multiple_of(pc_expr x, int n) {
    pc_expr stride, rest;
    if (pc_divisor(x) % n == 0)
        return pc_bool(x->pool, true);
    if (pc_is_host(x))
        return pc_eq(pc_modi(x, n), pc_int(x->pool, 0));
    if (pc_linear(x, PC_VAR_BATCH, &stride, &rest) && pc_is_host(stride) && pc_is_host(rest))
        return pc_and(multiple_of(stride, n), multiple_of(rest, n));
    return pc_bool(x->pool, false);
}

pc_tile_loader pc_element_loader(const pc_gemm_operand *operand) {
    return operand->line_stride && pc_is_int(operand->line_stride, 1) ? PC_ELEMENTS_ACROSS_DEPTH
                                                                      : PC_ELEMENTS_ALONG_DEPTH;
}

/* Whether each line starts at a multiple of n elements, and in an image each tap too. */
static pc_expr lines_are_aligned(const pc_gemm *product, const pc_gemm_operand *operand, int n) {
    const pc_expr strides = operand->line_stride
                                ? multiple_of(operand->line_stride, n)
                                : pc_and(multiple_of(product->channels, n), multiple_of(product->pixel_stride, n));
    return pc_and(multiple_of(operand->start, n), strides);
}

int pc_vector_bytes(const pc_gemm *product, const pc_gemm_operand *operand) {
    for (int bytes = 16; bytes >= 4; bytes /= 2)
        if (!pc_is_int(lines_are_aligned(product, operand, bytes / product->element_bytes), 0))
            return bytes;
    return 0;
}

pc_tile_loader pc_gather_loader(const pc_gemm *product, const pc_gemm_operand *operand, pc_expr *guard) {
    const bool widens = operand == &product->b && pc_widens_weights(product);
    if (widens && pc_has_packed_weights(product->step))
        return PC_WIDENING;
    const bool along = !operand->line_stride || pc_is_int(operand->depth_stride, 1);
    pc_tile_loader loader = PC_VECTORS_ALONG_DEPTH;
    pc_expr aligned = pc_bool(product->pool, false);
    if (along && widens) {
        const int group = pc_widening_group(product);
        loader = PC_WIDENING;
        aligned = pc_and(lines_are_aligned(product, operand, group), multiple_of(product->depth, group));
    } else if (along && pc_vector_bytes(product, operand)) {
        aligned = lines_are_aligned(product, operand, pc_vector_bytes(product, operand) / product->element_bytes);
    } else if (!along && pc_is_int(operand->line_stride, 1) && product->element_bytes == 2) {
        loader = PC_VECTORS_ACROSS_DEPTH;
        aligned = pc_and(multiple_of(operand->start, 8),
                         pc_and(multiple_of(operand->lines, 8), multiple_of(operand->depth_stride, 8)));
    }
    if (pc_is_int(aligned, 0))
        return pc_element_loader(operand);
    *guard = pc_and(*guard, aligned);
    return loader;
}

double pc_copying_cost(const pc_gemm *product, const pc_gemm_operand *operand) {
    /* Beside copies of 16 bytes, shorter ones take more instructions for the same sectors. */
    static const double BY_4_BYTES = 2.5, BY_8_BYTES = 1.5;
    const int bytes = pc_vector_bytes(product, operand);
    return bytes == 4 ? BY_4_BYTES : bytes == 8 ? BY_8_BYTES : 1;
}

int pc_store_width(const pc_gemm *product, int warp_columns) {
    int width = pc_dtype_bits(product->stores[0].tensor->dtype) > 16 ? 4 : 8;
    while (pc_divisor(product->columns) % width || warp_columns % (4 * width))
        width /= 2;
    return width;
}

/* The bytes that a warp stores at once in each row, if they are adjacent and leave sectors partly written; or 0. */
static int ragged_run(const pc_store *store, int width) {
    enum { SECTOR = 32 };
    const int size = (int)precast_dtype_size(store->tensor->dtype), run = 4 * width * size;
    pc_expr stride, start;
    if (!pc_linear(store->offset, PC_VAR_COLUMN, &stride, &start) || !pc_is_int(stride, 1))
        return 0;
    return run < SECTOR || pc_divisor(start) % (SECTOR / size) ? run : 0;
}

int pc_traders(const pc_gemm *product, int width, int pieces) {
    enum { MOST = 8, LONG_ENOUGH = 128 }; /* the rows that a warp stores at once, and the bytes of a cache line */
    const int run = ragged_run(product->stores, width);
    int traders = 1;
    while (run && traders * run < LONG_ENOUGH && traders < MOST && pieces % (2 * traders) == 0)
        traders *= 2;
    return traders;
}

int pc_fetch_registers(const pc_gemm *product, int width, int lines) {
    const int of_a_line = (width * product->fetched_bytes + product->fetched_row_bytes + 3) / 4;
    return (width * product->fetched_column_bytes + 3) / 4 + lines * of_a_line;
}

int pc_fetch_ahead(const pc_gemm *product, int width, int lines, int registers) {
    return PC_MAX(registers / PC_MAX(pc_fetch_registers(product, width, lines), 1), 1);
}

/* ---- Writing ---- */

void pc_write_product_sizes(pc_writer *w, const pc_gemm *product) {
    pc_arena *arena = product->offer->scratch;
    pc_write_type(w, "Element", product->dtype);
    pc_write_dim(w, "batches", product->batches);
    pc_write_size(w, "rows", product->rows);
    pc_write_size(w, "columns", product->columns);
    pc_write_size(w, "depth", product->depth);
    if (!product->rank)
        return;
    pc_write_size(w, "channels", product->channels);
    pc_write_size(w, "pixel_stride", product->pixel_stride);
    for (int i = 0; i < 3; i++) {
        const pc_conv_axis *axis = &product->axes[i];
        pc_write_size(w, pc_format(arena, "size%d", i), axis->size);
        pc_write_size(w, pc_format(arena, "output%d", i), axis->output);
        pc_write_dim(w, pc_format(arena, "kernel%d", i), axis->kernel);
        pc_write_dim(w, pc_format(arena, "pad%d", i), axis->pad);
        pc_write_dim(w, pc_format(arena, "stride%d", i), pc_int(product->pool, axis->stride));
        pc_write_dim(w, pc_format(arena, "dilation%d", i), pc_int(product->pool, axis->dilation));
    }
}

static pc_writer *write_epilogue(const pc_gemm *product, int width, const pc_step *statistics, bool wide) {
    pc_writer *w = pc_writer_create(product->offer, wide);
    pc_signature signature = {"store", {PC_VAR_BATCH, PC_VAR_ROW, PC_VAR_COLUMN}, 3, PC_VAR_COLUMN, width};
    pc_write_define(w, "WIDTH", width);
    pc_write_define(w, "PARTS", product->parts);
    pc_write_define(w, "STATISTICS", statistics ? statistics->stores.count : 0);
    if (statistics)
        pc_write_statistics(w, product, statistics, &signature);
    if (product->tally) {
        signature.result_count = product->tally->term_count;
        memcpy(signature.results, product->tally->terms, sizeof signature.results);
    }
    pc_write_stores(w, &signature, product->stores, product->store_count, true);
    return w;
}

pc_writer *pc_start_with_epilogue(const pc_gemm *product, int width, const pc_step *statistics, bool wide) {
    const int key[] = {width, statistics != NULL, wide};
    const pc_writer *epilogue = pc_table_get(product->epilogues, key, sizeof key);
    if (!epilogue) {
        epilogue = write_epilogue(product, width, statistics, wide);
        pc_table_put(product->epilogues, key, sizeof key, epilogue);
    }
    return pc_writer_copy(epilogue);
}

void pc_write_start(pc_writer *w, const char *name, pc_expr start) {
    pc_write_index(w, &(pc_signature){.name = name, .vars = {PC_VAR_BATCH}, .var_count = 1, .width = 1}, start);
}

static void write_operand(pc_writer *w, pc_arena *arena, const char *name, const pc_gemm_operand *operand) {
    pc_write_pointer(w, name, operand->tensor);
    pc_write_start(w, pc_format(arena, "%s_start", name), operand->start);
    if (operand->line_stride) {
        pc_write_size(w, pc_format(arena, "%s_line_stride", name), operand->line_stride);
        pc_write_size(w, pc_format(arena, "%s_depth_stride", name), operand->depth_stride);
    }
}

int64_t pc_panel_tiles(const pc_gemm *product, int tile_columns) {
    const int64_t depth = pc_is_const(product->depth) ? product->depth->value.i : 1024;
    const int64_t fitting = (12 << 20) / (depth * product->element_bytes * tile_columns);
    return fitting > 8 ? fitting : 8;
}

/* A product starts at the end at which the step before it stopped, whose last rows are still in the L2 cache. Other
 * kinds of step run forwards. */
static bool runs_backwards(const pc_gemm *product) {
    const pc_offer *offer = product->offer;
    bool backwards = false;
    for (int i = offer->position - product->absorbs; i >= 0; i--) {
        const pc_step_kind kind = offer->block->steps.items[i]->kind;
        if (kind != PC_STEP_MATMUL && kind != PC_STEP_CONV)
            break;
        backwards = !backwards;
    }
    return backwards;
}

pc_writer *pc_start_product(const pc_gemm *product, const pc_tiling *tiling, bool wide) {
    pc_writer *w = pc_start_with_epilogue(product, tiling->width, tiling->statistics, wide);
    pc_write_define(w, "TILE_M", tiling->rows);
    pc_write_define(w, "TILE_N", tiling->columns);
    pc_write_define(w, "STAGES", tiling->stages);
    pc_write_define(w, "PANEL", wide ? 16 : pc_panel_tiles(product, tiling->columns));
    pc_write_define(w, "WHOLE_TILES", !wide && pc_divisor(product->columns) % (tiling->columns / product->parts) == 0);
    pc_write_define(w, "TRADERS", tiling->traders);
    pc_write_define(w, "FETCH_AHEAD", tiling->fetch_ahead);
    pc_write_define(w, "CONSTANTS_AHEAD", tiling->constants_ahead);
    pc_write_define(w, "PASSES", tiling->two_passes ? 2 : 1);
    pc_write_define(w, "A_LOADER", tiling->a);
    pc_write_define(w, "B_LOADER", tiling->b);
    pc_write_define(w, "A_VECTOR", tiling->a == PC_VECTORS_ALONG_DEPTH ? pc_vector_bytes(product, &product->a) : 16);
    pc_write_define(w, "B_VECTOR", tiling->b == PC_VECTORS_ALONG_DEPTH ? pc_vector_bytes(product, &product->b) : 16);
    pc_write_define(w, "RAGGED_DEPTH", pc_divisor(product->depth) % (16 / product->element_bytes) != 0);
    pc_write_define(w, "CONVOLUTION", product->rank);
    pc_write_define(w, "WIDENED", tiling->b == PC_WIDENING);
    pc_write_type(w, "Weight", product->weight_dtype);
    if (tiling->b == PC_WIDENING)
        pc_write_weights(w, product, pc_widening_group(product), 1);
    else
        pc_write_type(w, "Code", product->code);
    pc_write_product_sizes(w, product);
    pc_write_arg(w, "bool", "backwards",
                 (pc_arg){.kind = PC_ARG_VALUE, .value = pc_int(product->pool, runs_backwards(product))});
    if (tiling->a != PC_TENSOR_MAP)
        write_operand(w, product->offer->scratch, "a", &product->a);
    if (tiling->b != PC_TENSOR_MAP)
        write_operand(w, product->offer->scratch, "b", &product->b);
    return w;
}

/* ---- Sizes and times ---- */

pc_expr pc_count_tiles(const pc_gemm *product, int rows, int columns, bool at_capacity) {
    pc_expr sizes[] = {product->batches, product->rows, product->columns};
    for (int i = 0; at_capacity && i < 3; i++)
        sizes[i] = pc_capacity(sizes[i]);
    return pc_mul(sizes[0], pc_mul(pc_ceil_divi(sizes[1], rows), pc_ceil_divi(sizes[2], columns / product->parts)));
}

pc_expr pc_affine(pc_expr x, double factor, double term) {
    x = pc_cast(PC_F64, x);
    return pc_add(pc_mul(x, pc_like(x, factor)), pc_like(x, term));
}

static pc_expr operand_bytes(const pc_gemm *product) {
    const pc_expr a_depth = product->rank ? product->channels : product->depth;
    const pc_expr inputs = pc_mul(product->batches, pc_mul(product->rows, a_depth));
    const pc_expr weights = pc_mul(product->batches, pc_mul(product->columns, product->depth));
    const pc_expr bytes = pc_add(pc_affine(inputs, product->element_bytes, 0),
                                 pc_affine(weights, product->parts * pc_weight_bytes(product), 0));
    return product->side ? pc_add(bytes, operand_bytes(product->side)) : bytes;
}

pc_expr pc_memory_time(const pc_gemm *product) {
    const pc_expr outputs = pc_mul(product->batches, pc_mul(product->rows, product->columns));
    const pc_expr bytes =
        pc_add(pc_affine(outputs, product->stored_bytes + product->fetched_bytes, 0), operand_bytes(product));
    return pc_affine(bytes, 1 / PC_MEMORY_BYTES_A_MICROSECOND, 0);
}
