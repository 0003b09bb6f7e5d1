/* Products of a few rows with constant weights, whose time goes to waiting: for the weights, and for the kernel
 * before. So the weights are fetched ahead of that wait, and the map that makes the rows joins the kernel. */
#include "backend/cuda/tactics/absorb.h"

#define WARP 32
#define TILE_COLUMNS 8
#define STEP_BYTES 64 /* of one column, that a warp takes at a time */
#define MOST_HELD 12  /* 16-byte vectors of weights in a thread */
#define MOST_WARPS 8
#define MOST_NUMBERS 2
#define MOST_STAGED_BYTES (40 << 10)
#define PREFETCH_REACH 6 /* how many steps ahead to look for the next weights */

typedef struct matvec {
    pc_offer *offer;
    pc_pool *pool;
    pc_tensor *a, *weights;
    int64_t depth, columns, element_bytes;
    pc_expr lines;        /* batch * rows */
    pc_expr line;         /* PC_VAR_OUTER, over those */
    pc_expr a_offset;     /* of a line's first element */
    pc_expr first_weight; /* the offset of a column's */
    int warps, steps, rounds, tiles;
} matvec;

/* `x` for a line in place of a batch and a row. */
static pc_expr in_lines(void *user, pc_expr x) {
    const matvec *m = user;
    pc_expr rows = m->offer->step->domain.dims[PC_VAR_ROW];
    bool single = pc_is_int(m->offer->step->domain.dims[PC_VAR_BATCH], 1);
    return pc_substitute(x, (pc_expr[]){pc_div(m->line, rows), single ? m->line : pc_mod(m->line, rows)}, 2);
}

/* Splits an offset into the depth and a start that is aligned for vectors. The kernel finds the start before it
 * waits, so no tensor may say where that is. */
static bool runs_along_depth(const matvec *m, pc_expr operand, pc_expr *start) {
    pc_expr stride;
    return operand->op == PC_LOAD && pc_linear(operand->args[1], PC_VAR_DEPTH, &stride, start) &&
           pc_is_int(stride, 1) && !((*start)->flags & PC_HAS_TENSOR) &&
           pc_divisor(*start) % (16 / m->element_bytes) == 0;
}

static bool describe(pc_offer *offer, matvec *m) {
    const pc_step *step = offer->step;
    const pc_matmul *product = &step->matmul;
    pc_expr columns = step->domain.dims[PC_VAR_COLUMN];
    if (product->a->op != PC_LOAD || product->b->op != PC_LOAD || !pc_is_const(product->depth) || !pc_is_const(columns))
        return false;
    *m = (matvec){.offer = offer,
                  .pool = offer->plan->pool,
                  .a = pc_tensor_of(offer->plan, product->a),
                  .weights = pc_tensor_of(offer->plan, product->b),
                  .depth = product->depth->value.i,
                  .columns = columns->value.i,
                  .lines = pc_mul(step->domain.dims[PC_VAR_BATCH], step->domain.dims[PC_VAR_ROW])};
    m->element_bytes = (int64_t)precast_dtype_size(m->a->dtype);
    m->line = pc_var(PC_VAR_OUTER, m->lines);
    if (!(pc_is_half(m->a->dtype) || m->a->dtype == PRECAST_FLOAT32) || !pc_is_settled(m->weights) || !m->depth ||
        !m->columns || m->depth * m->element_bytes % 16 || pc_uses_var(product->b, PC_VAR_BATCH) ||
        !runs_along_depth(m, product->a, &m->a_offset) || !runs_along_depth(m, product->b, &m->first_weight))
        return false;
    m->a_offset = in_lines(m, m->a_offset);
    return true;
}

/* Warps share out the depth, and a block takes enough tiles for one wave to cover the columns if registers allow. */
static void divide_work(matvec *m) {
    int64_t steps = (m->depth * m->element_bytes + STEP_BYTES - 1) / STEP_BYTES;
    int64_t tiles = (m->columns + TILE_COLUMNS - 1) / TILE_COLUMNS, multiprocessors = m->offer->target->multiprocessors;
    int64_t each = (steps + MOST_WARPS - 1) / MOST_WARPS;
    m->warps = (int)((steps + each - 1) / each);
    m->rounds = (int)((each + MOST_HELD - 1) / MOST_HELD);
    m->steps = (int)((each + m->rounds - 1) / m->rounds);
    m->tiles = (int)PC_MIN((tiles + multiprocessors - 1) / multiprocessors, PC_MIN(MOST_HELD / m->steps, 4));
}

/* ---- The map before ---- */

/* The map before, as stores for the line PC_VAR_OUTER. It makes either the lines themselves or, as a norm's statistics
 * do, one or two *numbers* for each, which the epilogue reads. */
typedef struct prologue {
    pc_map map;
    bool makes_lines;
} prologue;

static pc_stores epilogue_of(const matvec *m) {
    const pc_step *step = m->offer->step;
    pc_stores stores = {0};
    for (int i = 0; i < step->stores.count; i++)
        PC_PUSH(m->offer->plan->arena, stores, pc_store_rewritten(&step->stores.items[i], in_lines, (void *)m));
    return stores;
}

static pc_expr number_of_line(const matvec *m, const pc_tensor *tensor) {
    return pc_load(m->offer->plan, tensor, m->line, pc_bool(m->pool, true));
}

/* Other blocks cannot wait for the map's stores, so the epilogue may read no more of them than its own numbers. */
static bool suits_epilogue(const matvec *m, const pc_step *map, bool makes_lines) {
    pc_exprs loads = pc_collect(pc_map_roots(&(pc_map){.pool = m->pool, .stores = epilogue_of(m)}), PC_LOAD);
    int numbers = 0;
    for (int i = 0; i < loads.count; i++) {
        const pc_tensor *tensor = pc_tensor_of(m->offer->plan, loads.items[i]);
        if (!pc_store_to(map, tensor))
            continue;
        if (makes_lines || loads.items[i] != number_of_line(m, tensor))
            return false;
        numbers++;
    }
    for (int i = 0; i < map->stores.count && !makes_lines; i++)
        if (i == MOST_NUMBERS || map->stores.items[i].tensor->dtype != PRECAST_FLOAT32)
            return false;
    return makes_lines || numbers > 0;
}

/* Every block repeats the map. */
static bool is_cheap(const matvec *m, const pc_map *map) {
    pc_exprs roots = pc_map_roots(map), reductions = pc_collect(roots, PC_REDUCE);
    for (int i = 0; i < reductions.count; i++) {
        pc_expr x = reductions.items[i];
        if (pc_uses_var(x, PC_VAR_DEPTH) || !pc_is_shareable(x) || pc_extent(x->args[0])->hi > m->depth)
            return false;
    }
    return pc_collect(roots, PC_LOAD).count <= 12;
}

static bool find_prologue(const matvec *m, prologue *p) {
    const pc_step *map = pc_absorbable(m->offer, 1);
    if (!map || !map->stores.count)
        return false;
    const pc_store *made = pc_store_to(map, m->a);
    pc_expr length = pc_int(m->pool, made ? m->depth : 1), start = pc_mul(m->line, length);
    if ((made && m->a_offset != start) || pc_shape_elements(m->pool, &map->domain) != pc_mul(m->lines, length) ||
        !suits_epilogue(m, map, made != NULL))
        return false;
    pc_map_axes axes = pc_map_axes_of_store(m->pool, map, made ? made : map->stores.items);
    pc_point point = {&axes, pc_add(start, pc_var(PC_VAR_FOURTH, length)), 1, 0};
    pc_expr along = pc_var(PC_VAR_DEPTH, length), renamed[PC_STEP_VARS] = {[PC_VAR_FOURTH] = along};
    *p = (prologue){{.pool = m->pool, .axes = {made != NULL, {along}}}, made != NULL};
    for (int i = 0; i < map->stores.count; i++) {
        pc_store store = pc_store_rewritten(&map->stores.items[i], pc_at_point, &point);
        if (!made && store.offset != m->line)
            return false;
        PC_PUSH(m->offer->plan->arena, p->map.stores, pc_store_substituted(&store, renamed, PC_STEP_VARS));
    }
    return is_cheap(m, &p->map);
}

/* The elements of shared memory for each line. Whole lines are padded so that two of them are in different banks. */
static int64_t staged_pitch(const matvec *m, const prologue *p) {
    if (!p->makes_lines)
        return MOST_NUMBERS;
    return ((m->depth * m->element_bytes + 127) / 128 * 128 + STEP_BYTES) / m->element_bytes;
}

/* The prologue's stores for all lines: to `staged`, and from the first block to the tensors that other steps need. */
static pc_map staging_map(const matvec *m, const prologue *p, int lines, pc_tensor *staged) {
    pc_arena *arena = m->offer->plan->arena;
    pc_expr zero = pc_int(m->pool, 0), first_block = pc_lt(zero, pc_var(PC_VAR_THIRD, pc_int(m->pool, 2)));
    pc_map all = {.pool = m->pool, .axes = p->map.axes};
    for (int line = 0; line < lines; line++) {
        pc_expr number = pc_int(m->pool, line);
        pc_expr values[PC_STEP_VARS] = {[PC_VAR_OUTER] = pc_min(number, pc_max(pc_addi(m->lines, -1), zero))};
        for (int i = 0; i < p->map.stores.count; i++) {
            pc_store store = pc_store_substituted(&p->map.stores.items[i], values, PC_STEP_VARS), copy = store;
            copy.tensor = staged;
            copy.offset = pc_addi(p->makes_lines ? all.axes.vars[0] : pc_int(m->pool, i), line * staged_pitch(m, p));
            if (!p->makes_lines || store.tensor == m->a)
                PC_PUSH(arena, all.stores, copy);
            store.guard = line ? pc_and(first_block, pc_lt(number, m->lines)) : first_block;
            if (pc_is_still_needed(m->offer, 1, store.tensor))
                PC_PUSH(arena, all.stores, store);
        }
    }
    return all;
}

/* Adds `stage`, with which the block does the prologue's work. Returns the shared memory that it takes. */
static int write_prologue(const matvec *m, pc_writer *w, const prologue *p, int lines) {
    pc_tensor *staged = pc_scratch_tensor(w->arena, 0, p->makes_lines ? m->a->dtype : PRECAST_FLOAT32);
    pc_writer_lend(w, staged, "staged");
    bool approximate = w->approximate;
    w->approximate = pc_is_half(m->a->dtype) && (p->map.stores.count == 1 || !p->makes_lines);
    pc_function *code = pc_function_create(w);
    pc_function_bind(code, PC_VAR_INNER, "member");
    pc_function_bind(code, PC_VAR_THIRD, "first_block");
    int joined = pc_write_team_work(code, w, staging_map(m, p, lines, staged), m->warps * WARP, true);
    pc_print(&w->functions, "\n    template <typename Team, typename Wait>");
    pc_function_end_function(code, "void stage(Staged *staged, int member, bool first_block, Team &team, Wait wait)");
    w->approximate = approximate;

    int exchange_bytes = (joined * m->warps + 15) / 16 * 16;
    pc_write_type(w, "Staged", staged->dtype);
    pc_write_define(w, "PITCH", staged_pitch(m, p));
    pc_write_define(w, "EXCHANGE_BYTES", exchange_bytes);
    return 2 * exchange_bytes + (int)(lines * staged_pitch(m, p) * (int64_t)precast_dtype_size(staged->dtype));
}

/* ---- Tactics ---- */

/* The weights of the next product are on their way to L2 while this one runs. */
static void write_prefetch(const matvec *m, pc_writer *w, int64_t blocks) {
    int64_t bytes;
    pc_tensor *next = pc_next_weights(m->offer, PREFETCH_REACH, &bytes);
    int64_t share = bytes / (blocks * m->warps) / 16 * 16;
    pc_write_arg(w, "const char *", "next_weights", pc_tensor_arg(next ? next : m->weights));
    pc_write_arg(w, "u32", "next_share", (pc_arg){.kind = PC_ARG_VALUE, .value = pc_int(m->pool, share)});
}

static void write_operands(const matvec *m, pc_writer *w, const prologue *p) {
    pc_write_pointer(w, "weights", m->weights);
    pc_write_index(w, &(pc_signature){"first_weight", {PC_VAR_COLUMN}, 1}, m->first_weight);
    if (!p || !p->makes_lines) {
        pc_write_pointer(w, "a", m->a);
        pc_write_index(w, &(pc_signature){"line_offset", {PC_VAR_OUTER}, 1}, m->a_offset);
    }
    pc_signature signature = {"store", {PC_VAR_OUTER, PC_VAR_COLUMN}, 2};
    for (int i = 0; p && !p->makes_lines && i < p->map.stores.count; i++)
        signature.given[signature.given_count++] = number_of_line(m, p->map.stores.items[i].tensor);
    pc_stores stores = epilogue_of(m);
    pc_write_stores(w, &signature, stores.items, stores.count, true);
    pc_write_define(w, "STAGES_LINES", p && p->makes_lines);
    pc_write_define(w, "NUMBERS", signature.given_count);
}

static void add_tactic(const matvec *m, int lines, const prologue *p) {
    pc_offer *offer = m->offer;
    if (m->lines->lo > lines || (p && lines * staged_pitch(m, p) * m->element_bytes > MOST_STAGED_BYTES))
        return;
    pc_tactic *tactic = pc_new_tactic(offer, "matvec.%s.%d", p ? "staged" : "direct", lines);
    tactic->absorbs = p != NULL;
    tactic->guard =
        pc_and(pc_le(pc_capacity(m->lines), pc_int(m->pool, lines)), pc_all_fit_32_bits(offer, tactic->absorbs));

    int64_t block_columns = (int64_t)m->tiles * TILE_COLUMNS, blocks = (m->columns + block_columns - 1) / block_columns;
    pc_writer *w = pc_writer_create(offer, false);
    pc_write_type(w, "Element", m->a->dtype);
    pc_write_define(w, "LINES", lines);
    pc_write_define(w, "DEPTH", m->depth);
    pc_write_define(w, "COLUMNS", m->columns);
    pc_write_define(w, "WARPS", m->warps);
    pc_write_define(w, "STEPS", m->steps);
    pc_write_define(w, "ROUNDS", m->rounds);
    pc_write_define(w, "TILES", m->tiles);
    pc_write_dim(w, "lines", lines == 1 ? pc_int(m->pool, 1) : m->lines);
    int prologue_bytes = p ? write_prologue(m, w, p, lines) : 0;
    write_operands(m, w, p);
    write_prefetch(m, w, blocks);
    pc_launch *launch = pc_writer_finish(w, tactic, "matvec.cu", m->warps * WARP, 0);
    launch->grid[0] = pc_muli(pc_min(pc_capacity(m->lines), pc_int(m->pool, 1)), blocks);
    launch->shared_bytes = prologue_bytes + (int)(block_columns * m->warps * lines * 4);
    /* Much of the weights' way from memory is behind them when the kernel's turn comes. */
    double streaming = (double)(m->depth * m->columns * m->element_bytes) / (40000.0 * offer->target->multiprocessors);
    tactic->estimate = pc_number(m->pool, PC_F64, (1 + streaming) * (p ? 1 + 0.2 * lines : 1 + 0.02 * lines));
}

void pc_offer_matvec(pc_offer *offer) {
    matvec m;
    prologue p;
    if (!describe(offer, &m))
        return;
    divide_work(&m);
    if (find_prologue(&m, &p)) {
        add_tactic(&m, 1, &p);
        if (m.lines->hi > 1)
            add_tactic(&m, (int)PC_MIN(m.lines->hi, 4), &p);
    }
    add_tactic(&m, 1, NULL);
    if (m.lines->hi > 1)
        add_tactic(&m, (int)PC_MIN(m.lines->hi, pc_is_half(m.a->dtype) ? 8 : 4), NULL);
}
