#include "format/wire.h"

#include <limits.h>
#include <string.h>

enum { LENGTH_BYTES = 4 };
/* Of records and first uses inside one another; above the limits on expressions and subgraphs. */
enum { MAX_DEPTH = 8192 };
/* A reference is one of these two, or FIRST_NUMBER + the number of an earlier thing. */
enum { NO_ITEM = 0, NEW_ITEM = 1, FIRST_NUMBER = 2 };

pc_wire pc_wire_writer(pc_arena *scratch) {
    return (pc_wire){.arena = scratch, .scratch = scratch, .output = {.arena = scratch}};
}

pc_wire pc_wire_reader(pc_arena *arena, pc_arena *scratch, pc_bytes input) {
    return (pc_wire){
        .reading = true, .arena = arena, .scratch = scratch, .next = input.data, .end = input.data + input.size};
}

void pc_wire_expect(bool condition, const char *what) {
    if (!condition)
        pc_fail(PRECAST_DAMAGED, "the program has %s", what);
}

void pc_wire_expect_known(bool known) {
    if (!known)
        pc_fail(PRECAST_UNSUPPORTED,
                "it uses a feature that Precast " PRECAST_VERSION " lacks: upgrade, or build it again");
}

static size_t remaining(const pc_wire *wire) {
    return (size_t)(wire->end - wire->next);
}

static uint8_t next_byte(pc_wire *wire) {
    return wire->next < wire->end ? *wire->next++ : 0;
}

static void descend(pc_wire *wire) {
    if (++wire->depth > MAX_DEPTH)
        pc_fail(wire->reading ? PRECAST_DAMAGED : PRECAST_LIMIT, "the program nests deeper than %d", MAX_DEPTH);
}

/* ---- Numbers: seven bits a byte, low bits first; signed ones have the sign in the lowest bit ---- */

static uint64_t read_number(pc_wire *wire) {
    uint64_t value = 0;
    for (int shift = 0;; shift += 7) {
        pc_wire_expect(shift < 64, "a number that is too long");
        uint8_t byte = next_byte(wire);
        value |= (uint64_t)(byte & 0x7f) << shift;
        if (byte < 0x80)
            return value;
    }
}

static void write_number(pc_wire *wire, uint64_t value) {
    uint8_t bytes[10];
    size_t size = 0;
    for (uint64_t rest = value; size == 0 || rest; rest >>= 7)
        bytes[size++] = (uint8_t)((rest & 0x7f) | (rest > 0x7f ? 0x80 : 0));
    pc_append(&wire->output, bytes, size);
    if (value)
        wire->kept = PC_MAX(wire->kept, wire->output.length);
}

void pc_wire_u64(pc_wire *wire, uint64_t *value) {
    if (wire->reading)
        *value = read_number(wire);
    else
        write_number(wire, *value);
}

void pc_wire_i64(pc_wire *wire, int64_t *value) {
    uint64_t folded = (uint64_t)*value << 1 ^ (*value < 0 ? UINT64_MAX : 0);
    pc_wire_u64(wire, &folded);
    *value = (int64_t)(folded >> 1 ^ (folded & 1 ? UINT64_MAX : 0));
}

void pc_wire_bounded(pc_wire *wire, int *value, int low, int high) {
    int64_t wide = *value;
    pc_wire_i64(wire, &wide);
    if (wide < low || wide > high)
        pc_fail(PRECAST_DAMAGED, "the program has %lld in place of a number from %d to %d", (long long)wide, low, high);
    *value = (int)wide;
}

void pc_wire_int(pc_wire *wire, int *value) {
    pc_wire_bounded(wire, value, INT_MIN, INT_MAX);
}

void pc_wire_ints(pc_wire *wire, int *values, int count) {
    for (int i = 0; i < count; i++)
        pc_wire_int(wire, &values[i]);
}

int pc_wire_code(pc_wire *wire, int code, int last) {
    uint64_t value = (uint64_t)code;
    pc_wire_u64(wire, &value);
    pc_wire_expect_known(value <= (uint64_t)last);
    return (int)value;
}

void pc_wire_bool(pc_wire *wire, bool *value) {
    *value = pc_wire_code(wire, *value, 1);
}

/* ---- Lists and strings ---- */

/* Every item keeps at least one byte, so that a reader can refuse a count before it allocates. */
static size_t item_count(pc_wire *wire, uint64_t count) {
    pc_wire_u64(wire, &count);
    if (wire->reading)
        pc_wire_expect(count <= remaining(wire), "a list that is longer than its record");
    else if (count)
        wire->kept = PC_MAX(wire->kept, wire->output.length + count);
    return count;
}

void *pc_wire_list(pc_wire *wire, void *items, int *count, int *capacity, size_t item_size) {
    size_t length = item_count(wire, (uint64_t)*count);
    if (!wire->reading)
        return items;
    pc_wire_expect(length <= INT_MAX, "a list that is too long");
    *count = *capacity = (int)length;
    return length ? pc_alloc(wire->arena, length, item_size) : NULL;
}

void pc_wire_bytes(pc_wire *wire, pc_bytes *bytes) {
    size_t size = item_count(wire, bytes->size);
    if (wire->reading) {
        *bytes = (pc_bytes){(const uint8_t *)pc_copy_text(wire->arena, (const char *)wire->next, size), size};
        wire->next += size;
    } else if (size) {
        pc_append(&wire->output, bytes->data, size);
    }
}

/* ---- Shared things ---- */

static bool refer_by_key(pc_wire *wire, pc_wire_shared *shared, const void **item, pc_bytes key) {
    uint64_t reference = NO_ITEM;
    if (!wire->reading && *item) {
        const int *number = pc_table_get(&shared->numbers, key.data, key.size);
        reference = number ? FIRST_NUMBER + (uint64_t)*number : NEW_ITEM;
    }
    pc_wire_u64(wire, &reference);
    if (reference == NEW_ITEM) {
        descend(wire);
        return true;
    }
    pc_wire_expect(reference < FIRST_NUMBER + (uint64_t)shared->items.count, "a reference to nothing");
    if (wire->reading)
        *item = reference == NO_ITEM ? NULL : shared->items.items[reference - FIRST_NUMBER];
    return false;
}

static void define_by_key(pc_wire *wire, pc_wire_shared *shared, const void *item, pc_bytes key) {
    wire->depth--;
    if (!wire->reading) {
        shared->numbers.arena = wire->scratch;
        pc_table_put(&shared->numbers, key.data, key.size, pc_copy(wire->scratch, &shared->items.count, sizeof(int)));
    }
    PC_PUSH(wire->scratch, shared->items, item);
}

bool pc_wire_refer(pc_wire *wire, pc_wire_shared *shared, const void **item) {
    return refer_by_key(wire, shared, item, (pc_bytes){(const uint8_t *)item, sizeof *item});
}

void pc_wire_define(pc_wire *wire, pc_wire_shared *shared, const void *item) {
    define_by_key(wire, shared, item, (pc_bytes){(const uint8_t *)&item, sizeof item});
}

void pc_wire_text_or_null(pc_wire *wire, const char **text) {
    const void *item = *text;
    pc_bytes bytes = {item, *text && !wire->reading ? strlen(*text) : 0};
    if (refer_by_key(wire, &wire->strings, &item, bytes)) {
        pc_wire_bytes(wire, &bytes);
        item = bytes.data;
        define_by_key(wire, &wire->strings, item, bytes);
    }
    *text = item;
}

void pc_wire_text(pc_wire *wire, const char **text) {
    pc_wire_text_or_null(wire, text);
    if (wire->reading && !*text)
        *text = "";
}

/* ---- Records ---- */

/* A writer remembers where the fields start, and a reader how much of the outer record follows. */
size_t pc_wire_begin(pc_wire *wire) {
    descend(wire);
    if (!wire->reading) {
        pc_append(&wire->output, (uint8_t[LENGTH_BYTES]){0}, LENGTH_BYTES);
        return wire->output.length;
    }
    size_t length = 0;
    for (int i = 0; i < LENGTH_BYTES; i++)
        length |= (size_t)next_byte(wire) << (8 * i);
    pc_wire_expect(length <= remaining(wire), "a record that is longer than the one around it");
    size_t after = remaining(wire) - length;
    wire->end = wire->next + length;
    return after;
}

void pc_wire_end(pc_wire *wire, size_t record) {
    wire->depth--;
    if (wire->reading) {
        while (remaining(wire))
            pc_wire_expect_known(next_byte(wire) == 0);
        wire->end += record;
        return;
    }
    size_t length = PC_MIN(PC_MAX(wire->kept, record), wire->output.length) - record;
    if (length > UINT32_MAX)
        pc_fail(PRECAST_LIMIT, "the program, without its weights, is larger than 4 GiB");
    wire->output.length = record + length;
    for (int i = 0; i < LENGTH_BYTES; i++)
        wire->output.data[record - LENGTH_BYTES + i] = (char)(length >> (8 * i));
    if (length)
        wire->kept = PC_MAX(wire->kept, wire->output.length);
}
