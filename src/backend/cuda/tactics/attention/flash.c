/* The tactics of kernels/attention.cu. */
#include "backend/cuda/tactics/map/map.h"

/* As in the kernel. */
typedef enum mask_kind { NO_BIAS, BIAS_BY_KEY, BIAS_BY_PAIR, ANY_SCORE } mask_kind;
enum { ROW_BYTES = 128, BARRIER_BYTES = 64, BIAS_BYTES = 4096 + 32 };

/* Element (row, i) is at start + row * row_stride + i * stride. */
typedef struct operand {
    const char *name;
    pc_tensor *tensor;
    pc_expr start, row_stride, stride;
    bool vectors; /* each row is whole aligned vectors of 16 bytes */
    pc_expr rows; /* of the whole tensor, if a tensor map can cover it as a matrix; otherwise NULL */
} operand;

typedef struct problem {
    pc_offer *offer;
    const pc_step *step;
    operand q, k, v;
    int element_bytes;
    int features, channels; /* of a tile */
    mask_kind mask;
    double scale;
    pc_expr bias;
    bool bias_replaces;
} problem;

typedef struct tiling {
    bool warpgroups;
    int queries, keys, stages;
    bool mapped, overlap;
} tiling;

/* ---- The score ---- */

/* scale * ACC + bias. */
typedef struct affine {
    double scale;
    pc_expr bias;
    bool replaces; /* where the bias hides a key, ACC must not count even if it is NaN */
} affine;

/* A constant so low swallows any sound product that is added to it. */
static bool hides(pc_expr x, double scale) {
    return pc_is_const(x) && scale > 0 && x->value.f <= -1e30 * PC_MAX(scale, 1);
}

static bool find_affine(pc_expr x, affine *form, int depth) {
    *form = (affine){x->op == PC_ACC, x->op == PC_ACC ? pc_like(x, 0) : x};
    if (x->op == PC_ACC || !(x->flags & PC_HAS_ACC))
        return true;
    affine a, b;
    if (!depth || x->type != PC_F32 || !find_affine(x->args[x->count - 1], &b, depth - 1))
        return false;
    if (x->op == PC_NARROW && pc_is_half((precast_dtype)x->value.i)) {
        *form = b;
        return true;
    }
    if (x->count < 2 || !find_affine(x->args[x->count - 2], &a, depth - 1))
        return false;
    form->replaces = a.replaces || b.replaces;
    if (x->op == PC_ADD || x->op == PC_SUB) {
        form->scale = x->op == PC_ADD ? a.scale + b.scale : a.scale - b.scale;
        form->bias = pc_binary(x->op, a.bias, b.bias);
        return true;
    }
    if ((x->op == PC_MUL || x->op == PC_DIV) && pc_is_const(x->args[1])) {
        double factor = x->args[1]->value.f;
        form->scale = x->op == PC_MUL ? a.scale * factor : a.scale / factor;
        form->bias = pc_binary(x->op, a.bias, b.bias);
        return true;
    }
    if (x->op != PC_SELECT || (x->args[0]->flags & PC_HAS_ACC) ||
        !(hides(x->args[1], b.scale) || hides(x->args[2], a.scale)))
        return false;
    *form = (affine){a.scale + b.scale, pc_select(x->args[0], a.bias, b.bias), true};
    return true;
}

static void read_score(problem *p) {
    affine form;
    if (!find_affine(p->step->attention.score, &form, 10) || !(form.scale > 1e-6 && form.scale < 1e6)) {
        p->mask = ANY_SCORE;
        p->scale = 1;
        return;
    }
    p->scale = form.scale;
    p->bias = form.bias;
    p->bias_replaces = form.replaces;
    bool zero = pc_is_const(form.bias) && form.bias->value.f == 0;
    p->mask = zero ? NO_BIAS : pc_uses_var(form.bias, PC_VAR_QUERY) ? BIAS_BY_PAIR : BIAS_BY_KEY;
}

/* Whether a kernel may compute it before the previous one has ended. */
static bool is_early(const pc_plan *plan, pc_expr x) {
    pc_exprs loads = pc_collect((pc_exprs){.items = &x, .count = 1}, PC_LOAD);
    for (int i = 0; i < loads.count; i++)
        if (!pc_is_settled(pc_tensor_of(plan, loads.items[i])))
            return false;
    return !(x->flags & PC_HAS_CHECK);
}

/* ---- Operands ---- */

static bool read_operand(const problem *p, operand *o, pc_expr load, int row_var, int var, int64_t width) {
    pc_expr rest;
    if (load->op != PC_LOAD || !pc_linear(load->args[1], var, &o->stride, &rest) ||
        !pc_linear(rest, row_var, &o->row_stride, &o->start) || !pc_is_host(o->stride) || !pc_is_host(o->row_stride))
        return false;
    o->tensor = pc_tensor_of(p->offer->plan, load);
    int64_t chunk = 16 / (int64_t)precast_dtype_size(o->tensor->dtype);
    o->vectors = pc_is_int(o->stride, 1) && width % chunk == 0 && pc_divisor(o->row_stride) % chunk == 0 &&
                 pc_divisor(o->start) % chunk == 0;
    if (o->vectors && o->tensor->storage == PC_LOCAL && pc_is_const(o->row_stride) && o->row_stride->lo >= width &&
        pc_mod(o->start, o->row_stride)->hi <= o->row_stride->lo - width)
        o->rows = pc_divide_exactly(pc_shape_elements(load->pool, &o->tensor->shape), o->row_stride);
    return true;
}

static void write_operand(const problem *p, pc_writer *w, const operand *o, const char *capital) {
    pc_arena *arena = p->offer->plan->arena;
    pc_write_define(w, pc_format(arena, "%s_VECTORS", capital), o->vectors);
    pc_write_pointer(w, o->name, o->tensor);
    pc_write_dim(w, pc_format(arena, "%s_row_stride", o->name), o->row_stride);
    pc_write_dim(w, pc_format(arena, "%s_stride", o->name), o->stride);
    pc_write_index(w, &(pc_signature){pc_format(arena, "%s_start", o->name), {PC_VAR_BATCH, PC_VAR_HEAD}, 2}, o->start);
}

static void write_mapped_operand(const problem *p, pc_writer *w, const operand *o, int tile_rows) {
    pc_arena *arena = p->offer->plan->arena;
    pc_tensor_map map = {.dtype = o->tensor->dtype,
                         .rank = 2,
                         .sizes = {o->row_stride, pc_max(pc_capacity(o->rows), pc_int(o->rows->pool, 1))},
                         .strides = {pc_muli(o->stride, p->element_bytes), pc_muli(o->row_stride, p->element_bytes)},
                         .box = {ROW_BYTES / p->element_bytes, tile_rows},
                         .swizzle = ROW_BYTES};
    pc_write_arg(w, "const TensorMap *", pc_format(arena, "%s_map", o->name),
                 (pc_arg){PC_ARG_TENSOR_MAP, o->tensor, NULL, pc_copy(arena, &map, sizeof map)});
    pc_signature corner = {pc_format(arena, "%s_row", o->name), {PC_VAR_BATCH, PC_VAR_HEAD}, 2};
    pc_write_index(w, &corner, pc_div(o->start, o->row_stride));
    corner.name = pc_format(arena, "%s_column", o->name);
    pc_write_index(w, &corner, pc_mod(o->start, o->row_stride));
}

static void write_operands(const problem *p, pc_writer *w, tiling t) {
    pc_write_define(w, "MAPPED", t.mapped);
    if (t.mapped) {
        write_mapped_operand(p, w, &p->q, t.queries);
        write_mapped_operand(p, w, &p->k, t.keys);
        write_mapped_operand(p, w, &p->v, t.keys);
    } else {
        write_operand(p, w, &p->q, "Q");
        write_operand(p, w, &p->k, "K");
        write_operand(p, w, &p->v, "V");
    }
}

/* The width of a tile of values: one that wgmma has. Wider heads are cut into slices. */
static int tile_channels(int64_t channels) {
    static const int widths[] = {16, 32, 48, 64, 96};
    for (int i = 0; i < PC_COUNT(widths); i++)
        if (channels <= widths[i])
            return widths[i];
    return channels % 96 == 0 && channels % 128 ? 96 : 128;
}

static bool read_problem(problem *p) {
    const pc_attention *a = &p->step->attention;
    pc_expr channels = p->step->domain.dims[PC_VAR_CHANNEL];
    if (!pc_is_const(a->features) || !pc_is_const(channels) || a->features->value.i < 1 ||
        a->features->value.i > 1024 || channels->value.i < 1 ||
        !read_operand(p, &p->q, a->q, PC_VAR_QUERY, PC_VAR_FEATURE, a->features->value.i) ||
        !read_operand(p, &p->k, a->k, PC_VAR_KEY, PC_VAR_FEATURE, a->features->value.i) ||
        !read_operand(p, &p->v, a->v, PC_VAR_KEY, PC_VAR_CHANNEL, channels->value.i))
        return false;
    precast_dtype dtype = p->q.tensor->dtype;
    if (!pc_is_half(dtype) && dtype != PRECAST_FLOAT32)
        return false;
    p->element_bytes = (int)precast_dtype_size(dtype);
    int step = 32 / p->element_bytes;
    p->features = ((int)a->features->value.i + step - 1) / step * step;
    p->channels = tile_channels(channels->value.i);
    read_score(p);
    return true;
}

/* ---- Tactics ---- */

static int padded_row(const problem *p, int width) {
    return (width * p->element_bytes + ROW_BYTES - 1) / ROW_BYTES * ROW_BYTES;
}

static int shared_bytes(const problem *p, tiling t) {
    int k = padded_row(p, p->features), v = padded_row(p, p->channels);
    return t.queries * k + t.stages * t.keys * (k + v) + BARRIER_BYTES + (p->mask == BIAS_BY_KEY ? BIAS_BYTES : 0);
}

static int blocks_per_multiprocessor(const problem *p, tiling t) {
    int registers = 48 + p->channels / 2 + 3 * t.keys / 4 + (p->mask >= BIAS_BY_PAIR || p->element_bytes == 4 ? 40 : 0);
    int by_memory = (p->offer->target->shared_bytes + 1024) / (shared_bytes(p, t) + 1024);
    int blocks = PC_MIN(65536 / (2 * t.queries * registers), by_memory);
    return PC_MAX(PC_MIN(blocks, 1024 / (2 * t.queries)), 1);
}

static pc_expr real(pc_expr x, double factor) {
    return pc_mul(pc_cast(PC_F64, x), pc_number(x->pool, PC_F64, factor));
}

/* A lone block is bound by the latency of each tile, and many by the multiprocessors' throughput. */
static pc_expr estimate(const problem *p, tiling t, pc_expr blocks) {
    double slowdown = p->element_bytes == 2 ? (t.mapped ? 1.1 : t.warpgroups ? 1.4 : 2) : p->offer->plan->tf32 ? 5 : 12;
    slowdown *= t.queries > 128 || t.queries * t.keys > 8192 ? 1.25 : 1;
    slowdown *= (p->q.vectors && p->k.vectors && p->v.vectors ? 1 : 3) * (p->mask >= BIAS_BY_PAIR ? 1.5 : 1);
    double per_key = slowdown * (0.002 + 2e-5 * (p->features + p->channels)); /* microseconds for 64 queries */
    pc_expr tiles = pc_ceil_divi(p->step->attention.keys, t.keys);
    pc_expr keys = pc_min(pc_muli(tiles, t.keys), pc_addi(p->step->attention.keys, t.keys / 2));
    pc_expr share = pc_ceil_divi(blocks, p->offer->target->multiprocessors);
    pc_expr waves = pc_ceil_divi(share, blocks_per_multiprocessor(p, t));
    pc_expr latency =
        pc_add(real(waves, 0.8), pc_add(real(pc_mul(waves, tiles), 0.2), real(pc_mul(waves, keys), per_key)));
    pc_expr throughput = real(pc_mul(share, keys), per_key * PC_MAX(t.queries, 48) / 64);
    return pc_add(pc_add(pc_max(latency, throughput), real(pc_min(latency, throughput), 0.3)), pc_like(latency, 1.2));
}

static void write_score(const problem *p, pc_writer *w) {
    pc_signature by_pair = {"bias", {PC_VAR_BATCH, PC_VAR_HEAD, PC_VAR_QUERY, PC_VAR_KEY}, 4, PC_VAR_KEY, 1};
    pc_write_define(w, "MASK", p->mask);
    pc_write_define(w, "SCALE_BITS", (int64_t)pc_scalar_to_bits(PRECAST_FLOAT32, (pc_scalar){.f = p->scale}));
    pc_write_define(w, "ZERO_EMPTY_ROWS", p->step->attention.zero_empty_rows);
    pc_write_define(w, "BIAS_EARLY", p->mask == BIAS_BY_KEY && is_early(p->offer->plan, p->bias));
    pc_write_define(w, "BIAS_REPLACES", p->bias_replaces);
    if (p->mask == BIAS_BY_KEY)
        pc_write_values(w, &(pc_signature){"bias", {PC_VAR_BATCH, PC_VAR_HEAD, PC_VAR_KEY}, 3, PC_VAR_KEY, 1}, p->bias,
                        false);
    if (p->mask == BIAS_BY_PAIR)
        pc_write_values(w, &by_pair, p->bias, false);
    by_pair.name = "score";
    if (p->mask == ANY_SCORE)
        pc_write_values(w, &by_pair, p->step->attention.score, true);
}

static bool offer_tiling(const problem *p, tiling t, bool wide) {
    if (shared_bytes(p, t) > p->offer->target->shared_bytes)
        return false;
    const pc_step *step = p->step;
    const pc_expr *dims = step->domain.dims;
    pc_tactic *tactic = pc_new_tactic(p->offer, "attention.%s.%dx%ds%d%s%s", t.warpgroups ? "wgmma" : "mma", t.queries,
                                      t.keys, t.stages,
                                      wide       ? ".wide"
                                      : t.mapped ? ".mapped"
                                                 : "",
                                      t.overlap ? ".overlap" : "");
    if (!wide)
        tactic->guard = pc_fits_32_bits(p->offer, step);
    int width = dims[PC_VAR_CHANNEL]->value.i % 4 ? 1 : 4;
    pc_writer *w = pc_writer_create(p->offer, wide);
    pc_write_type(w, "Element", p->q.tensor->dtype);
    pc_write_define(w, "WARPGROUPS", t.warpgroups);
    pc_write_define(w, "OVERLAP", t.overlap);
    pc_write_define(w, "EXACT", !p->offer->plan->tf32);
    pc_write_define(w, "QUERIES", t.queries);
    pc_write_define(w, "KEYS", t.keys);
    pc_write_define(w, "STAGES", t.stages);
    pc_write_define(w, "FEATURES", p->features);
    pc_write_define(w, "CHANNELS", p->channels);
    pc_write_define(w, "WIDTH", width);
    pc_write_dim(w, "batches", dims[PC_VAR_BATCH]);
    pc_write_dim(w, "heads", dims[PC_VAR_HEAD]);
    pc_write_dim(w, "queries", dims[PC_VAR_QUERY]);
    pc_write_dim(w, "channels", dims[PC_VAR_CHANNEL]);
    pc_write_dim(w, "keys", step->attention.keys);
    pc_write_dim(w, "features", step->attention.features);
    write_operands(p, w, t);
    write_score(p, w);
    pc_signature store = {"store", {PC_VAR_BATCH, PC_VAR_HEAD, PC_VAR_QUERY, PC_VAR_CHANNEL}, 4, PC_VAR_CHANNEL, width};
    pc_write_stores(w, &store, step->stores.items, step->stores.count, true);

    pc_launch *launch = pc_writer_finish(w, tactic, "attention.cu", 2 * t.queries, blocks_per_multiprocessor(p, t));
    pc_expr blocks =
        pc_mul(pc_mul(dims[PC_VAR_BATCH], dims[PC_VAR_HEAD]),
               pc_mul(pc_ceil_divi(dims[PC_VAR_QUERY], t.queries), pc_ceil_divi(dims[PC_VAR_CHANNEL], p->channels)));
    launch->grid[0] = pc_capacity(blocks);
    launch->shared_bytes = shared_bytes(p, t);
    tactic->estimate = pc_add(estimate(p, t, blocks), pc_number(blocks->pool, PC_F64, wide ? 0.5 : 0));
    return true;
}

void pc_offer_attention(pc_offer *offer) {
    static const tiling hopper[] = {{true, 64, 64, 2, true},
                                    {true, 64, 64, 3, true},
                                    {true, 64, 128, 2, true},
                                    {true, 128, 64, 3, true},
                                    {true, 64, 64, 2},
                                    {true, 64, 128, 2},
                                    {true, 128, 64, 3},
                                    {true, 64, 64, 2, true, true},
                                    {true, 64, 128, 2, true, true},
                                    {true, 128, 64, 3, true, true}};
    static const tiling portable[] = {{false, 64, 64, 2}, {false, 128, 64, 3}, {false, 32, 128, 2}, {false, 64, 32, 2}};
    static const tiling general[] = {{false, 64, 32, 2}, {false, 16, 32, 2}};
    problem p = {.offer = offer, .step = offer->step, .q.name = "q", .k.name = "k", .v.name = "v"};
    if (!read_problem(&p))
        return;
    /* Long float32 keys leave some cards room for only a narrow slice of the values. */
    while (p.channels > 16 && shared_bytes(&p, general[PC_COUNT(general) - 1]) > offer->target->shared_bytes)
        p.channels = tile_channels(p.channels / 2);
    bool half = p.element_bytes == 2, light = p.channels <= 64 && p.mask <= BIAS_BY_KEY;
    /* A map brings whole rows of 128 bytes, so padded features would hold the next head's. */
    bool mappable = p.q.rows && p.k.rows && p.v.rows && pc_is_int(p.step->attention.features, p.features);
    for (int i = 0; i < PC_COUNT(hopper) && half && offer->target->hopper; i++)
        if ((light || hopper[i].keys == 64) && (mappable || !hopper[i].mapped))
            offer_tiling(&p, hopper[i], false);
    for (int i = 0; i < PC_COUNT(portable); i++)
        if (portable[i].keys <= (half && light ? 128 : 64))
            offer_tiling(&p, portable[i], false);
    for (int i = 0; i < PC_COUNT(general); i++)
        if (offer_tiling(&p, general[i], true))
            return;
}
