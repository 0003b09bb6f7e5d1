/* The files of kernels/, which the build embeds. */
#ifndef PC_BACKEND_CUDA_SOURCES_H
#define PC_BACKEND_CUDA_SOURCES_H

typedef struct pc_source_file {
    const char *name, *text;
} pc_source_file;

/* Ends with a NULL name. */
extern const pc_source_file pc_source_files[];

#endif
