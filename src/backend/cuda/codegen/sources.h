/* The files of kernels/, which the build embeds. */
#ifndef PC_BACKEND_CUDA_CODEGEN_SOURCES_H
#define PC_BACKEND_CUDA_CODEGEN_SOURCES_H

#include "base/hash.h"

enum { PC_MOST_SOURCE_FILES = 128 };

typedef struct pc_source_file {
    const char *name, *text;
} pc_source_file;

/* Ends with a NULL name. */
extern const pc_source_file pc_source_files[];

/* Folds in a file, and those that it includes at any depth; raises if there is none of that name. */
void pc_hash_source_file(pc_hash *hash, const char *name);

#endif
