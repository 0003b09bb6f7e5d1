/* The engine file's encoding: how it grows between releases, and what damage does to it. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "api/engine.h"
#include "format/file.h"
#include "format/wire.h"
#include "sieve_model.h"

static precast_code code_of(pc_status status) {
    precast_code code = status ? precast_status_code(status) : PRECAST_OK;
    precast_status_free(status);
    return code;
}

static void assert_succeeds(pc_status status) {
    if (status)
        fail_msg("%s", precast_status_message(status));
}

/* ---- Records between releases ---- */

/* Two records in a third. A later release adds `added` to the first, and a code to `kind`. */
typedef struct sample {
    int64_t first;
    pc_ints zeros;
    int kind;
    const char *added;
    int last;
} sample;

static void describe(pc_wire *wire, sample *s, bool later) {
    size_t outer = pc_wire_begin(wire);
    size_t inner = pc_wire_begin(wire);
    pc_wire_i64(wire, &s->first);
    PC_WIRE_LIST(wire, s->zeros);
    pc_wire_ints(wire, s->zeros.items, s->zeros.count);
    s->kind = pc_wire_code(wire, s->kind, later ? 2 : 1);
    if (later)
        pc_wire_text_or_null(wire, &s->added);
    pc_wire_end(wire, inner);
    inner = pc_wire_begin(wire);
    pc_wire_int(wire, &s->last);
    pc_wire_end(wire, inner);
    pc_wire_end(wire, outer);
}

typedef struct exchange {
    bool later_writer, later_reader;
    int kind;
    const char *added;
} exchange;

static void write_and_read(pc_arena *arena, void *user) {
    const exchange *e = user;
    sample written = {INT64_MIN, {(int[5]){0}, 5, 5}, e->kind, e->added, -7};
    pc_wire writer = pc_wire_writer(arena);
    describe(&writer, &written, e->later_writer);
    sample read = {0};
    pc_wire reader =
        pc_wire_reader(arena, arena, (pc_bytes){(const uint8_t *)writer.output.data, writer.output.length});
    describe(&reader, &read, e->later_reader);
    assert_true(read.first == INT64_MIN);
    assert_int_equal(read.zeros.count, 5);
    assert_int_equal(read.kind, e->kind);
    assert_int_equal(read.last, -7);
    assert_string_equal(read.added ? read.added : "none", e->added ? e->added : "none");
}

static void a_later_release_reads_old_records(void **state) {
    (void)state;
    assert_succeeds(pc_with_arena(write_and_read, &(exchange){false, true}));
    assert_succeeds(pc_with_arena(write_and_read, &(exchange){true, true, 2, "new"}));
}

static void an_old_release_reads_what_uses_nothing_new_and_refuses_the_rest(void **state) {
    (void)state;
    assert_succeeds(pc_with_arena(write_and_read, &(exchange){true, false, 1}));
    assert_int_equal(code_of(pc_with_arena(write_and_read, &(exchange){true, false, 1, "new"})), PRECAST_UNSUPPORTED);
    assert_int_equal(code_of(pc_with_arena(write_and_read, &(exchange){true, false, 2})), PRECAST_UNSUPPORTED);
}

/* ---- Whole files ---- */

static void encode_again(pc_arena *arena, void *user) {
    (void)user;
    pc_bytes file = pc_map_file(arena, "formats/engine-1.precast");
    pc_program *program = pc_engine_file_read(arena, arena, file, true);
    pc_pieces pieces = pc_engine_file_write(arena, program, pc_engine_file_manifest(arena, file), NULL);
    assert_int_equal(pieces.size, file.size);
    assert_memory_equal(pc_pieces_gather(arena, &pieces).data, file.data, file.size);
}

static void a_program_that_was_read_is_written_as_the_same_bytes(void **state) {
    (void)state;
    assert_succeeds(pc_with_arena(encode_again, NULL));
}

static pc_program *sample_program(pc_arena *arena) {
    return pc_engine_file_read(arena, arena, pc_map_file(arena, "formats/engine-1.precast"), true);
}

static void encode(pc_arena *arena, pc_program *program) {
    pc_program_encode(arena, program, &(pc_pieces){0}, &(pc_pieces){0}, &(pc_pieces){0});
}

/* One description serves the reader and the writer, so the writer's verdict is the reader's. */
static void use_an_unknown_step(pc_arena *arena, void *user) {
    (void)user;
    pc_program *program = sample_program(arena);
    program->plans.items[0]->main.steps.items[0]->kind = PC_STEP_FETCH - 1;
    encode(arena, program);
}

static void use_an_unknown_type(pc_arena *arena, void *user) {
    (void)user;
    pc_program *program = sample_program(arena);
    program->plans.items[0]->inputs.items[0]->dtype = PRECAST_UINT64 + 1;
    encode(arena, program);
}

static void use_an_unknown_operation(pc_arena *arena, void *user) {
    (void)user;
    pc_program *program = sample_program(arena);
    ((struct pc_expr_node *)program->plans.items[0]->assumption)->op = PC_ATANH + 1;
    encode(arena, program);
}

static void a_number_in_a_gap_of_its_enum_is_a_later_release_and_no_damage(void **state) {
    (void)state;
    assert_int_equal(code_of(pc_with_arena(use_an_unknown_step, NULL)), PRECAST_UNSUPPORTED);
    assert_int_equal(code_of(pc_with_arena(use_an_unknown_type, NULL)), PRECAST_UNSUPPORTED);
    assert_int_equal(code_of(pc_with_arena(use_an_unknown_operation, NULL)), PRECAST_UNSUPPORTED);
}

static precast_code code_of_loading(const precast_options *options, const uint8_t *bytes, size_t size) {
    precast_engine *engine = NULL;
    precast_code code = code_of(precast_engine_load_memory(bytes, size, options, &engine));
    precast_engine_free(engine);
    return code;
}

static void damage_everywhere(pc_arena *arena, void *user) {
    (void)user;
    precast_engine *built = NULL;
    assert_succeeds(sieve_open(sieve_model(arena), "cpu", NULL, &built));
    size_t size = built->file.size;
    uint8_t *bytes = pc_copy(arena, built->file.data, size);
    for (size_t at = 0; at < size; at++) {
        bytes[at] ^= (uint8_t)(1 << at % 8);
        assert_int_equal(code_of_loading(built->options, bytes, size), PRECAST_DAMAGED);
        bytes[at] ^= (uint8_t)(1 << at % 8);
        assert_int_equal(code_of_loading(built->options, bytes, at), PRECAST_DAMAGED);
    }

    precast_engine *loaded = NULL;
    precast_context *context = NULL;
    assert_succeeds(precast_engine_load_memory(bytes, size, built->options, &loaded));
    precast_engine_free(built);
    memset(bytes, 0, size);
    assert_succeeds(precast_context_create(loaded, &context));
    precast_engine_free(loaded);
    sieve_request *request = PC_NEW(arena, sieve_request);
    sieve_make(request, 20, &(uint64_t){1});
    assert_succeeds(sieve_run(context, request));
    precast_context_free(context);
}

static void every_altered_byte_and_every_cut_is_found(void **state) {
    (void)state;
    assert_succeeds(pc_with_arena(damage_everywhere, NULL));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_later_release_reads_old_records),
        cmocka_unit_test(an_old_release_reads_what_uses_nothing_new_and_refuses_the_rest),
        cmocka_unit_test(a_program_that_was_read_is_written_as_the_same_bytes),
        cmocka_unit_test(a_number_in_a_gap_of_its_enum_is_a_later_release_and_no_damage),
        cmocka_unit_test(every_altered_byte_and_every_cut_is_found),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
