/* An engine file. Its sections are decoded even where their checksums are wrong, or no mutation would
 * reach the decoder. Nothing is run: a file that decodes is as trusted as a shared library. */
#include "format/file.h"
#include "fuzz.h"

static void verify(pc_arena *arena, void *bytes) {
    pc_engine_file_manifest(arena, *(pc_bytes *)bytes);
    pc_engine_file_verify(arena, *(pc_bytes *)bytes, NULL);
}

static void decode(pc_arena *arena, void *bytes) {
    pc_program *program = pc_engine_file_read(arena, arena, *(pc_bytes *)bytes, true);
    pc_pieces structure = {0}, kernels = {0}, weights = {0};
    pc_program_encode(arena, program, &structure, &kernels, &weights);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    void *aligned;
    if (!size || posix_memalign(&aligned, 4096, size) != 0)
        return 0;
    memcpy(aligned, data, size);
    fuzz_try(verify, aligned, size);
    fuzz_try(decode, aligned, size);
    free(aligned);
    return 0;
}
