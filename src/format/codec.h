/* A program to and from the three sections of an engine file that hold it. Both directions raise. */
#ifndef PC_FORMAT_CODEC_H
#define PC_FORMAT_CODEC_H

#include "format/pieces.h"
#include "ir/program.h"

/* Stores only what a plan's inputs, steps and results reach. The same program gives the same bytes. */
void pc_program_encode(pc_arena *arena, pc_program *program, pc_pieces *structure, pc_pieces *kernels,
                       pc_pieces *weights);

/* The program borrows `weights` and copies the rest. With `copy_host_weights` it also copies the
 * constants that stay on the host, so that nothing reads `weights` once the others are on the device. */
pc_program *pc_program_decode(pc_arena *arena, pc_arena *scratch, pc_bytes structure, pc_bytes kernels,
                              pc_bytes weights, bool copy_host_weights);

#endif
