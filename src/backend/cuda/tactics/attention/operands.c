/* An attention step's operands, sizes and results, as the tensor-core kernels take them. */
#include "backend/cuda/tactics/attention/attention.h"

enum { MAX_FEATURES = 1024 };

static bool read_rows(pc_rows *rows, pc_tensor *tensor, pc_expr offset, int row_var, int var) {
    pc_expr rest;
    if (!pc_linear(offset, var, &rows->stride, &rest) || !pc_linear(rest, row_var, &rows->row_stride, &rows->start) ||
        !pc_is_host(rows->stride) || !pc_is_host(rows->row_stride))
        return false;
    rows->tensor = tensor;
    int64_t chunk = 16 / (int64_t)precast_dtype_size(rows->tensor->dtype);
    rows->vectors = pc_is_int(rows->stride, 1) && rows->width % chunk == 0 &&
                    pc_divisor(rows->row_stride) % chunk == 0 && pc_divisor(rows->start) % chunk == 0;
    return true;
}

static bool read_operand(const pc_flash *f, pc_rows *rows, pc_expr load, int row_var, int var) {
    return load->op == PC_LOAD && read_rows(rows, pc_tensor_of(f->offer->plan, load), load->args[1], row_var, var);
}

bool pc_read_flash(pc_offer *offer, pc_flash *f) {
    const pc_attention *a = &offer->step->attention;
    pc_expr channels = offer->step->domain.dims[PC_VAR_CHANNEL];
    if (!pc_is_const(a->features) || !pc_is_const(channels) || a->features->value.i < 1 ||
        a->features->value.i > MAX_FEATURES || channels->value.i < 1)
        return false;
    *f = (pc_flash){.offer = offer,
                    .step = offer->step,
                    .q = {.name = "q", .width = a->features->value.i},
                    .k = {.name = "k", .width = a->features->value.i},
                    .v = {.name = "v", .width = channels->value.i}};
    if (!read_operand(f, &f->q, a->q, PC_VAR_QUERY, PC_VAR_FEATURE) ||
        !read_operand(f, &f->k, a->k, PC_VAR_KEY, PC_VAR_FEATURE) ||
        !read_operand(f, &f->v, a->v, PC_VAR_KEY, PC_VAR_CHANNEL))
        return false;
    precast_dtype dtype = f->q.tensor->dtype;
    if ((!pc_is_half(dtype) && dtype != PRECAST_FLOAT32) || f->k.tensor->dtype != dtype || f->v.tensor->dtype != dtype)
        return false;
    f->element_bytes = (int)precast_dtype_size(dtype);
    int step = 32 / f->element_bytes;
    f->features = ((int)f->q.width + step - 1) / step * step;
    f->mask = pc_read_mask(a);
    /* The tiles of a cache start with its range, so its keys come in no aligned pairs. */
    f->score_width = a->first_key || a->page ? 1 : pc_width_dividing(2, a->keys);
    if ((a->first_key || a->page) && f->mask.kind == PC_BIAS_BY_KEY)
        f->mask.kind = PC_BIAS_BY_PAIR;
    return true;
}

void pc_write_sizes(const pc_flash *f, pc_writer *w) {
    const pc_expr *dims = f->step->domain.dims;
    pc_write_type(w, "Element", f->q.tensor->dtype);
    pc_write_dim(w, "batches", dims[PC_VAR_BATCH]);
    pc_write_size(w, "heads", dims[PC_VAR_HEAD]);
    pc_write_size(w, "queries", dims[PC_VAR_QUERY]);
    pc_write_dim(w, "channels", dims[PC_VAR_CHANNEL]);
    pc_write_size(w, "keys", f->step->attention.keys);
    pc_write_dim(w, "features", f->step->attention.features);
}

void pc_write_rows(pc_writer *w, const pc_rows *rows) {
    pc_write_pointer(w, rows->name, rows->tensor);
    pc_write_size(w, pc_format(w->arena, "%s_row_stride", rows->name), rows->row_stride);
    pc_write_dim(w, pc_format(w->arena, "%s_stride", rows->name), rows->stride);
    pc_write_index(w, &(pc_signature){pc_format(w->arena, "%s_start", rows->name), {PC_VAR_BATCH, PC_VAR_HEAD}, 2},
                   rows->start);
}

int pc_tile_channels(int64_t channels) {
    static const int widths[] = {16, 32, 48, 64, 96};
    for (int i = 0; i < PC_COUNT(widths); i++)
        if (channels <= widths[i])
            return widths[i];
    return channels % 96 == 0 && channels % 128 ? 96 : 128;
}

int pc_padded_row(const pc_flash *f, int width) {
    return (width * f->element_bytes + PC_ATTENTION_ROW_BYTES - 1) / PC_ATTENTION_ROW_BYTES * PC_ATTENTION_ROW_BYTES;
}

pc_expr pc_flash_fits_32_bits(const pc_flash *f) {
    if (!f->step->attention.page)
        return pc_fits_32_bits(f->offer, f->step);
    pc_step rest = *f->step;
    rest.attention.k = rest.attention.v = rest.attention.q;
    pc_pool *pool = f->offer->plan->pool;
    pc_expr rows = pc_div(pc_capacity(pc_shape_elements(pool, &f->k.tensor->shape)), pc_int(pool, f->k.width));
    return pc_and(pc_fits_32_bits(f->offer, &rest), pc_lt(rows, pc_int(pool, 1 << 30)));
}

void pc_write_tiles(const pc_flash *f, pc_writer *w, int queries, int keys, int channels) {
    pc_write_define(w, "EXACT", !f->offer->tf32);
    pc_write_define(w, "QUERIES", queries);
    pc_write_define(w, "KEYS", keys);
    pc_write_define(w, "FEATURES", f->features);
    pc_write_define(w, "CHANNELS", channels);
    pc_write_define(w, "Q_VECTORS", f->q.vectors);
    pc_write_define(w, "K_VECTORS", f->k.vectors);
    pc_write_define(w, "V_VECTORS", f->v.vectors);
    pc_write_sizes(f, w);
    pc_write_rows(w, &f->q);
    pc_write_rows(w, &f->k);
    pc_write_rows(w, &f->v);
    int width = f->v.width % 4 ? 1 : 4;
    pc_signature store = {"store", {PC_VAR_BATCH, PC_VAR_HEAD, PC_VAR_QUERY, PC_VAR_CHANNEL}, 4, PC_VAR_CHANNEL, width};
    pc_write_define(w, "STORE_WIDTH", width);
    pc_write_stores(w, &store, f->step->stores.items, f->step->stores.count, true);
}

/* A map's strides are fixed when its graph is made. */
static bool is_mappable(const pc_rows *rows) {
    return rows->vectors && pc_is_const(rows->row_stride) && rows->row_stride->lo > 0 && rows->row_stride->lo < 1 << 22;
}

bool pc_has_mappable_rows(const pc_flash *f) {
    return f->offer->target->hopper && f->element_bytes == 2 && is_mappable(&f->q) && is_mappable(&f->k) &&
           is_mappable(&f->v);
}

/* kernels/rows_map.cuh explains the axes. */
static void write_map(const pc_flash *f, pc_writer *w, const pc_rows *rows, int tile_rows) {
    pc_pool *pool = w->pool;
    pc_expr many = pc_int(pool, (int64_t)1 << 30), least = pc_int(pool, 16);
    pc_tensor_map map = {.dtype = rows->tensor->dtype,
                         .rank = 5,
                         .sizes = {pc_int(pool, rows->width), pc_int(pool, tile_rows), many, many, pc_int(pool, 1)},
                         .strides = {pc_int(pool, 2), pc_max(pc_muli(rows->row_stride, 2), least), least,
                                     pc_int(pool, (int64_t)1 << 34), least},
                         .box = {PC_ATTENTION_ROW_BYTES / 2, tile_rows, 1, 1, 1},
                         .swizzle = PC_ATTENTION_ROW_BYTES};
    pc_write_arg(w, "const TensorMap *", pc_format(w->arena, "%s_map", rows->name),
                 (pc_arg){.kind = PC_ARG_TENSOR_MAP, .map = pc_copy(f->offer->plan->arena, &map, sizeof map)});
}

void pc_write_maps(const pc_flash *f, pc_writer *w, pc_tactic *tactic, int queries, int keys) {
    /* The origin is the start of the workspace, so there must be one. */
    pc_reserve(tactic, pc_int(w->pool, 1));
    pc_write_arg(w, "const void *", "origin", (pc_arg){.kind = PC_ARG_ADDRESS});
    write_map(f, w, &f->q, queries);
    write_map(f, w, &f->k, keys);
    write_map(f, w, &f->v, keys);
}

bool pc_read_mappable_rows(pc_rows *rows, pc_tensor *tensor, pc_expr offset, int row_var, int var) {
    return pc_is_half(tensor->dtype) && read_rows(rows, tensor, offset, row_var, var) && is_mappable(rows);
}

void pc_write_mapped_rows(const pc_flash *f, pc_writer *w, const pc_rows *rows, int box_rows) {
    pc_write_rows(w, rows);
    write_map(f, w, rows, box_rows);
}

/* The results lie between the values, so those of narrowed operands cannot overflow. */
bool pc_write_mapped_results(const pc_flash *f, pc_writer *w, int queries) {
    const pc_store *store = f->step->stores.items;
    pc_rows y = {.name = "y", .width = f->v.width};
    if (f->step->stores.count != 1 || store->value->op != PC_ACC || !pc_is_int(store->guard, true) ||
        store->tensor->dtype != f->v.tensor->dtype || store->offset->flags & PC_HAS_ACC ||
        !pc_read_mappable_rows(&y, store->tensor, store->offset, PC_VAR_QUERY, PC_VAR_CHANNEL))
        return false;
    pc_write_mapped_rows(f, w, &y, queries);
    return true;
}
