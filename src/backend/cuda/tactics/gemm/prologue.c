/* Lets a product of few rows absorb the map before it. Every block repeats that map, into its shared memory. */
#include "backend/cuda/tactics/gemm/few_rows.h"

enum { MOST_NUMBERS = 2, MOST_LOADS = 12 };

/* ---- Finding it ---- */

pc_expr pc_number_of_line(const pc_few_rows *few, const pc_tensor *tensor) {
    return pc_load(few->offer->plan, tensor, few->line, pc_bool(few->pool, true));
}

/* Counts the epilogue's loads of what the map stores. Other blocks cannot wait for those stores, so it is -1 if any is
 * not just the line's number. */
static int count_numbers_read(const pc_few_rows *few, const pc_step *map) {
    const pc_exprs loads = pc_collect(pc_map_roots(&(pc_map){.pool = few->pool, .stores = few->stores}), PC_LOAD);
    int count = 0;
    for (int i = 0; i < loads.count; i++) {
        const pc_tensor *tensor = pc_tensor_of(few->offer->plan, loads.items[i]);
        if (!pc_store_to(map, tensor))
            continue;
        if (loads.items[i] != pc_number_of_line(few, tensor))
            return -1;
        count++;
    }
    return count;
}

static bool has_points(const pc_few_rows *few, const pc_step *map, int64_t for_each_line) {
    return pc_shape_elements(few->pool, &map->domain) == pc_muli(few->lines, for_each_line);
}

static bool makes_lines(const pc_few_rows *few, const pc_step *map) {
    return has_points(few, map, few->depth) && few->line_offset == pc_muli(few->line, few->depth) &&
           count_numbers_read(few, map) == 0;
}

static bool makes_numbers(const pc_few_rows *few, const pc_step *map) {
    for (int i = 0; i < map->stores.count; i++)
        if (map->stores.items[i].tensor->dtype != PRECAST_FLOAT32)
            return false;
    return has_points(few, map, 1) && map->stores.count <= MOST_NUMBERS && count_numbers_read(few, map) > 0;
}

/* The map's stores for the line, in the order of one of them, with PC_VAR_DEPTH along the line's `length` points. */
static pc_map map_of_line(const pc_few_rows *few, const pc_step *map, const pc_store *ordering, pc_expr length) {
    const pc_map_axes axes = pc_map_axes_of_store(few->pool, map, ordering);
    /* PC_VAR_DEPTH may be one of the map's own, so another stands in for it at first. */
    pc_point point = {&axes, pc_add(pc_mul(few->line, length), pc_var(PC_VAR_FOURTH, length)), 1, 0};
    const pc_expr along = pc_var(PC_VAR_DEPTH, length), renamed[PC_STEP_VARS] = {[PC_VAR_FOURTH] = along};
    pc_map result = {.pool = few->pool, .axes = {!pc_is_const(along), {along}}};
    for (int i = 0; i < map->stores.count; i++) {
        const pc_store store = pc_store_rewritten(&map->stores.items[i], pc_at_point, &point);
        PC_PUSH(few->offer->plan->arena, result.stores, pc_store_substituted(&store, renamed, PC_STEP_VARS));
    }
    return result;
}

static bool is_cheap(const pc_few_rows *few, const pc_map *map) {
    const pc_exprs roots = pc_map_roots(map), reductions = pc_collect(roots, PC_REDUCE);
    for (int i = 0; i < reductions.count; i++) {
        const pc_expr x = reductions.items[i];
        if (pc_uses_var(x, PC_VAR_DEPTH) || !pc_is_shareable(x) || pc_extent(x->args[0])->hi > few->depth)
            return false;
    }
    return pc_collect(roots, PC_LOAD).count <= MOST_LOADS;
}

bool pc_find_prologue(const pc_few_rows *few, pc_prologue *prologue) {
    const pc_step *map = pc_absorbable(few->offer, 1 + few->product->absorbs);
    if (!map || !map->stores.count)
        return false;
    const pc_store *lines = pc_store_to(map, few->product->a.tensor);
    if (!(lines ? makes_lines(few, map) : makes_numbers(few, map)))
        return false;
    prologue->makes_lines = lines != NULL;
    prologue->map = map_of_line(few, map, lines ? lines : map->stores.items, pc_int(few->pool, lines ? few->depth : 1));
    for (int i = 0; !lines && i < map->stores.count; i++)
        if (prologue->map.stores.items[i].offset != few->line)
            return false;
    return is_cheap(few, &prologue->map);
}

/* ---- Writing it ---- */

static precast_dtype staged_dtype(const pc_few_rows *few, const pc_prologue *prologue) {
    return prologue->makes_lines ? few->product->dtype : PRECAST_FLOAT32;
}

/* The elements of shared memory for each line. Whole lines are padded so that two of them are in different banks. */
static int64_t staged_pitch(const pc_few_rows *few, const pc_prologue *prologue) {
    const int element_bytes = few->product->element_bytes;
    return prologue->makes_lines ? ((few->depth * element_bytes + 127) / 128 * 128 + 64) / element_bytes : MOST_NUMBERS;
}

int64_t pc_staged_bytes(const pc_few_rows *few, const pc_prologue *prologue, int lines) {
    return lines * staged_pitch(few, prologue) * (int64_t)precast_dtype_size(staged_dtype(few, prologue));
}

/* Adds the stores for one of the kernel's lines: to `staged`, and from the first block to the tensors that other steps
 * need. A line past the last repeats it. */
static void stage_line(const pc_few_rows *few, const pc_prologue *prologue, int line, pc_tensor *staged, pc_map *all) {
    pc_arena *arena = few->offer->plan->arena;
    const pc_expr zero = pc_int(few->pool, 0), number = pc_int(few->pool, line);
    const pc_expr first_block = pc_lt(zero, pc_var(PC_VAR_THIRD, pc_int(few->pool, 2)));
    const pc_expr values[PC_STEP_VARS] = {[PC_VAR_OUTER] = pc_min(number, pc_max(pc_addi(few->lines, -1), zero))};
    for (int i = 0; i < prologue->map.stores.count; i++) {
        pc_store store = pc_store_substituted(&prologue->map.stores.items[i], values, PC_STEP_VARS);
        if (!prologue->makes_lines || store.tensor == few->product->a.tensor) {
            const pc_expr place = prologue->makes_lines ? all->axes.vars[0] : pc_int(few->pool, i);
            pc_store copy = store;
            copy.tensor = staged;
            copy.offset = pc_addi(place, line * staged_pitch(few, prologue));
            PC_PUSH(arena, all->stores, copy);
        }
        store.guard = line ? pc_and(first_block, pc_lt(number, few->lines)) : first_block;
        if (pc_is_still_needed(few->offer, 1 + few->product->absorbs, store.tensor))
            PC_PUSH(arena, all->stores, store);
    }
}

int pc_write_prologue(pc_writer *w, const pc_few_rows *few, const pc_prologue *prologue, int lines, int warps) {
    pc_tensor *staged = pc_scratch_tensor(w->arena, 0, staged_dtype(few, prologue));
    staged->overflow_blame = prologue->makes_lines ? few->product->a.tensor->overflow_blame : 0;
    pc_map all = {.pool = few->pool, .axes = prologue->map.axes};
    for (int line = 0; line < lines; line++)
        stage_line(few, prologue, line, staged, &all);

    pc_writer_lend(w, staged, "staged");
    const bool approximate = w->approximate;
    w->approximate = pc_is_half(few->product->dtype) && (prologue->map.stores.count == 1 || !prologue->makes_lines);
    pc_function *code = pc_function_create(w);
    pc_function_bind(code, PC_VAR_INNER, "member");
    pc_function_bind(code, PC_VAR_THIRD, "first_block");
    const int joined = pc_write_team_work(code, w, all, warps * 32, true);
    pc_print(&w->functions, "\n    template <typename Team, typename Wait>");
    pc_function_end_function(code, "void stage(Staged *staged, int member, bool first_block, Team &team, Wait wait)");
    w->approximate = approximate;

    const int exchange_bytes = (joined * warps + 15) / 16 * 16;
    pc_write_type(w, "Staged", staged->dtype);
    pc_write_define(w, "PITCH", staged_pitch(few, prologue));
    pc_write_define(w, "EXCHANGE_BYTES", exchange_bytes);
    return 2 * exchange_bytes + (int)pc_staged_bytes(few, prologue, lines);
}
