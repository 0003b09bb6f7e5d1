/* A range file in any format. What is read must print in each format, and read back from Precast's own. */
#include "fuzz.h"
#include "ranges/range_text.h"

static void read_back(pc_arena *arena, void *ranges) {
    pc_ranges_parse(arena, pc_ranges_print(arena, ranges, PRECAST_RANGES_JSON), "printed");
}

static void read_ranges(pc_arena *arena, void *bytes) {
    pc_ranges *ranges = pc_ranges_parse(arena, *(pc_bytes *)bytes, "file"), doubled = {0};
    fuzz_require(pc_with_arena(read_back, ranges));
    pc_ranges_merge(arena, &doubled, ranges);
    pc_ranges_merge(arena, &doubled, ranges);
    for (precast_ranges_format format = PRECAST_RANGES_JSON; format <= PRECAST_RANGES_TABLE; format++)
        pc_ranges_print(arena, &doubled, format);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    fuzz_try(read_ranges, data, size);
    return 0;
}
