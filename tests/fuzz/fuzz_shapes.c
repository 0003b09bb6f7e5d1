/* Shape text, checked against a model's inputs. Zero bytes part the min, opt and max shapes. */
#include "fuzz.h"
#include "ranges/range_text.h"

static precast_port ports[] = {{"x", "tensor(float)", .dtype = PRECAST_FLOAT32, .rank = 2, .shape = {-1, 4}},
                               {"ids", "tensor(int64)", .dtype = PRECAST_INT64, .rank = 1, .shape = {-1}},
                               {"input:0", "tensor(float)", .dtype = PRECAST_FLOAT32, .rank = -1},
                               {"scale", "tensor(float)", .dtype = PRECAST_FLOAT32}};
static const pc_ports inputs = {ports, PC_COUNT(ports), PC_COUNT(ports)};

static void read_shapes(pc_arena *arena, void *user) {
    const pc_bytes *bytes = user;
    pc_ranges_from_shapes(arena, pc_copy_text(arena, (const char *)bytes->data, bytes->size), &inputs);
}

static void read_ranges(pc_arena *arena, void *user) {
    const pc_bytes *bytes = user;
    const char *text = pc_copy_text(arena, (const char *)bytes->data, bytes->size), *end = text + bytes->size;
    precast_options options = {.log_level = PRECAST_LOG_OFF};
    const char **parts[] = {&options.min_shapes, &options.opt_shapes, &options.max_shapes};
    for (int i = 0; i < PC_COUNT(parts) && text < end; i++, text += strlen(text) + 1)
        *parts[i] = *text ? text : NULL;
    pc_table inner = {.arena = arena};
    pc_table_put_text(&inner, "hidden", "hidden");
    pc_ranges_from_options(arena, &options, &inputs, &inner);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    fuzz_try(read_shapes, data, size);
    fuzz_try(read_ranges, data, size);
    return 0;
}
