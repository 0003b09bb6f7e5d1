/* The engine file: a header, a JSON manifest and a program, in checksummed sections. docs/formats.md
 * specifies it. These functions raise PRECAST_DAMAGED, or PRECAST_UNSUPPORTED for a later release's file. */
#ifndef PC_FORMAT_FILE_H
#define PC_FORMAT_FILE_H

#include "base/json.h"
#include "base/threads.h"
#include "format/codec.h"

#define PC_ENGINE_FORMAT 1

bool pc_is_engine_file(pc_bytes bytes);

/* The file's bytes, in pieces that borrow the program's weights. `threads` may be NULL. */
pc_pieces pc_engine_file_write(pc_arena *arena, pc_program *program, const json_t *manifest, pc_threads *threads);

/* Checks the header, the size and the manifest, and touches nothing else. */
json_t *pc_engine_file_manifest(pc_arena *arena, pc_bytes file);
/* Checks every byte. */
void pc_engine_file_verify(pc_arena *scratch, pc_bytes file, pc_threads *threads);
/* Decodes a file that has been verified, as pc_program_decode does. It must start on a page. */
pc_program *pc_engine_file_read(pc_arena *arena, pc_arena *scratch, pc_bytes file, bool copy_host_weights);

#endif
