#include "onnx/wire.h"

#include <inttypes.h>
#include <string.h>

#define MAX_VARINT_BYTES 10

static _Noreturn void malformed(const char *what) {
    pc_fail(PRECAST_INVALID_MODEL, "the file is damaged or is not ONNX: %s", what);
}

static pc_bytes take(pc_bytes *message, uint64_t size) {
    if (size > message->size)
        pc_fail(PRECAST_INVALID_MODEL,
                "the file is cut short or damaged: a field needs %" PRIu64 " bytes and %zu remain", size,
                message->size);
    pc_bytes taken = {message->data, size};
    message->data += size;
    message->size -= size;
    return taken;
}

static uint64_t take_number(pc_bytes *message, pc_wire_type type) {
    uint64_t value = 0;
    if (type != PC_WIRE_VARINT) {
        pc_bytes bytes = take(message, type == PC_WIRE_FIXED32 ? 4 : 8);
        memcpy(&value, bytes.data, bytes.size);
        return value;
    }
    for (int i = 0; i < MAX_VARINT_BYTES; i++) {
        uint8_t byte = *take(message, 1).data;
        value |= (uint64_t)(byte & 0x7f) << (7 * i);
        if (byte < 0x80)
            return value;
    }
    malformed("a number is too long");
}

bool pc_wire_next(pc_bytes *message, pc_field *field) {
    if (!message->size)
        return false;
    uint64_t tag = take_number(message, PC_WIRE_VARINT);
    if (tag < 8 || tag > UINT32_MAX)
        malformed("a field's number is out of range");
    *field = (pc_field){.number = (uint32_t)(tag >> 3), .type = (pc_wire_type)(tag & 7)};
    if (field->type == PC_WIRE_BYTES)
        field->bytes = take(message, take_number(message, PC_WIRE_VARINT));
    else if (field->type == PC_WIRE_VARINT || field->type == PC_WIRE_FIXED32 || field->type == PC_WIRE_FIXED64)
        field->value = take_number(message, field->type);
    else
        malformed("a field has an unknown encoding");
    return true;
}

static void expect(const pc_field *field, pc_wire_type type) {
    if (field->type != type)
        malformed("a field has the wrong encoding");
}

pc_bytes pc_field_bytes(const pc_field *field) {
    expect(field, PC_WIRE_BYTES);
    return field->bytes;
}

int64_t pc_field_int(const pc_field *field) {
    expect(field, PC_WIRE_VARINT);
    return (int64_t)field->value;
}

const char *pc_field_text(pc_arena *arena, const pc_field *field) {
    pc_bytes bytes = pc_field_bytes(field);
    return pc_copy_text(arena, (const char *)bytes.data, bytes.size);
}

bool pc_repeated_next(pc_repeated *repeated, uint64_t *value) {
    while (!repeated->packed.size) {
        pc_field field;
        if (!pc_wire_next(&repeated->message, &field))
            return false;
        if (field.number != repeated->number)
            continue;
        if (field.type == repeated->type) {
            *value = field.value;
            return true;
        }
        repeated->packed = pc_field_bytes(&field);
    }
    *value = take_number(&repeated->packed, repeated->type);
    return true;
}

int64_t pc_repeated_count(pc_repeated repeated) {
    int64_t count = 0;
    for (uint64_t value; pc_repeated_next(&repeated, &value);)
        count++;
    return count;
}

static size_t encode(uint64_t value, uint8_t bytes[MAX_VARINT_BYTES]) {
    size_t size = 0;
    for (; value >= 0x80; value >>= 7)
        bytes[size++] = (uint8_t)(value | 0x80);
    bytes[size++] = (uint8_t)value;
    return size;
}

static void write_varint(pc_text *out, uint64_t value) {
    uint8_t bytes[MAX_VARINT_BYTES];
    pc_append(out, bytes, encode(value, bytes));
}

static void write_tag(pc_text *out, uint32_t number, pc_wire_type type) {
    write_varint(out, (uint64_t)number << 3 | type);
}

void pc_write_int(pc_text *out, uint32_t number, int64_t value) {
    write_tag(out, number, PC_WIRE_VARINT);
    write_varint(out, (uint64_t)value);
}

void pc_write_float(pc_text *out, uint32_t number, float value) {
    write_tag(out, number, PC_WIRE_FIXED32);
    pc_append(out, &value, sizeof value);
}

void pc_write_bytes(pc_text *out, uint32_t number, const void *bytes, size_t size) {
    write_tag(out, number, PC_WIRE_BYTES);
    write_varint(out, size);
    if (size)
        pc_append(out, bytes, size);
}

void pc_write_text(pc_text *out, uint32_t number, const char *text) {
    pc_write_bytes(out, number, text, strlen(text));
}

size_t pc_begin_message(pc_text *out, uint32_t number) {
    write_tag(out, number, PC_WIRE_BYTES);
    return out->length;
}

void pc_end_message(pc_text *out, size_t start) {
    uint8_t prefix[MAX_VARINT_BYTES];
    size_t size = out->length - start, prefix_size = encode(size, prefix);
    pc_append(out, prefix, prefix_size);
    memmove(out->data + start + prefix_size, out->data + start, size);
    memcpy(out->data + start, prefix, prefix_size);
}
