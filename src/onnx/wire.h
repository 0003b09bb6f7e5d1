/* Protobuf's wire format. Reading checks every length and copies nothing. Both directions raise. */
#ifndef PC_ONNX_WIRE_H
#define PC_ONNX_WIRE_H

#include "base/file.h"
#include "base/text.h"

typedef enum pc_wire_type {
    PC_WIRE_VARINT = 0,
    PC_WIRE_FIXED64 = 1,
    PC_WIRE_BYTES = 2,
    PC_WIRE_FIXED32 = 5
} pc_wire_type;

typedef struct pc_field {
    uint32_t number;
    pc_wire_type type;
    uint64_t value; /* unless the type is PC_WIRE_BYTES */
    pc_bytes bytes;
} pc_field;

/* Takes the next field off the front of `message`; false at its end. */
bool pc_wire_next(pc_bytes *message, pc_field *field);
/* A field's content, which must be of the right wire type. */
pc_bytes pc_field_bytes(const pc_field *field);
int64_t pc_field_int(const pc_field *field);
const char *pc_field_text(pc_arena *arena, const pc_field *field);

/* Walks the numbers of a repeated field, packed or not: `{.message = m, .number = n, .type = t}`. */
typedef struct pc_repeated {
    pc_bytes message;
    uint32_t number;
    pc_wire_type type;
    pc_bytes packed;
} pc_repeated;

bool pc_repeated_next(pc_repeated *repeated, uint64_t *value);
int64_t pc_repeated_count(pc_repeated repeated);

void pc_write_int(pc_text *out, uint32_t number, int64_t value);
void pc_write_float(pc_text *out, uint32_t number, float value);
void pc_write_bytes(pc_text *out, uint32_t number, const void *bytes, size_t size);
void pc_write_text(pc_text *out, uint32_t number, const char *text);
/* What is written between these two is a nested message. */
size_t pc_begin_message(pc_text *out, uint32_t number);
void pc_end_message(pc_text *out, size_t start);

#endif
