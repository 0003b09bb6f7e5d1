/* The few declarations that are needed are repeated here, so that one build works with either major
 * version, and with neither's headers. */
#include "backend/cpu/onednn.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

enum {
    DNNL_CPU = 1,
    DNNL_IN_ORDER = 1,
    DNNL_F32 = 3,
    DNNL_ANY_LAYOUT = 1,
    DNNL_INFERENCE = 96,
    DNNL_DIRECT = 1,
    DNNL_USER_WORKSPACE = 1,
    DNNL_QUERY_NAME = 8,
    DNNL_QUERY_WEIGHTS = 131,
    DNNL_QUERY_WORKSPACE = 136,
    DNNL_SOURCE = 1,
    DNNL_TARGET = 17,
    DNNL_WEIGHTS = 33,
    DNNL_WORKSPACE = 80,
    DNNL_SEQUENTIAL = 1,
    DNNL_OPENMP = 2,
    DNNL_MAX_RANK = 12,
    /* Version 2's descriptors are structs of the caller's, of 696 and 5976 bytes. */
    DNNL_LAYOUT_SIZE = 1024,
    DNNL_OPERATION_SIZE = 8192
};

typedef void *handle;

typedef struct version {
    int major, minor, patch;
    const char *hash;
    unsigned threading;
} version;

typedef struct argument {
    int role;
    handle memory;
} argument;

/* Each function that returns an int gives 0 for success. */
static struct library {
    const version *(*version)(void);
    int (*sgemm)(char, char, int64_t, int64_t, int64_t, float, const void *, int64_t, const void *, int64_t, float,
                 float *, int64_t);
    int (*create_engine)(handle *, int, size_t);
    int (*create_stream)(handle *, handle, unsigned);
    int (*destroy_stream)(handle);
    int (*create_memory)(handle *, const void *, handle, const void *);
    int (*destroy_memory)(handle);
    size_t (*layout_size)(const void *);
    int (*create_attributes)(handle *);
    int (*set_workspace_mode)(handle, int);
    int (*describe_reorder)(handle *, const void *, handle, const void *, handle, handle);
    int (*query)(handle, int, int, void *);
    const void *(*query_layout)(handle, int, int);
    int (*destroy_description)(handle);
    int (*create_primitive)(handle *, handle);
    int (*execute)(handle, handle, int, const argument *);
    int (*destroy_primitive)(handle);
    /* Version 2 fills a struct, and version 3 a handle. */
    int (*layout_by_strides)(void *, int, const int64_t *, int, const int64_t *);
    int (*layout_by_tag)(void *, int, const int64_t *, int, int);
    /* Version 2 only. */
    int (*init_conv)(void *, int, int, handle, handle, handle, handle, const int64_t *, const int64_t *,
                     const int64_t *, const int64_t *);
    int (*describe)(handle *, const void *, handle, handle, handle);
    /* Version 3 only. */
    int (*destroy_layout)(handle);
    int (*describe_conv)(handle *, handle, int, int, handle, handle, handle, handle, const int64_t *, const int64_t *,
                         const int64_t *, const int64_t *, handle);
    /* OpenMP's, if the library uses it. */
    int (*get_threads)(void);
    void (*set_threads)(int);

    handle engine, attributes;
    char version_text[40]; /* empty unless it can be used */
} dnnl;

#define SLOT(field) offsetof(struct library, field)

static const struct {
    size_t slot;
    const char *name;
    int only_in; /* a major version, or 0 */
} functions[] = {
    {SLOT(sgemm), "dnnl_sgemm"},
    {SLOT(create_engine), "dnnl_engine_create"},
    {SLOT(create_stream), "dnnl_stream_create"},
    {SLOT(destroy_stream), "dnnl_stream_destroy"},
    {SLOT(create_memory), "dnnl_memory_create"},
    {SLOT(destroy_memory), "dnnl_memory_destroy"},
    {SLOT(layout_size), "dnnl_memory_desc_get_size"},
    {SLOT(create_attributes), "dnnl_primitive_attr_create"},
    {SLOT(set_workspace_mode), "dnnl_primitive_attr_set_scratchpad_mode"},
    {SLOT(describe_reorder), "dnnl_reorder_primitive_desc_create"},
    {SLOT(query), "dnnl_primitive_desc_query"},
    {SLOT(query_layout), "dnnl_primitive_desc_query_md"},
    {SLOT(destroy_description), "dnnl_primitive_desc_destroy"},
    {SLOT(create_primitive), "dnnl_primitive_create"},
    {SLOT(execute), "dnnl_primitive_execute"},
    {SLOT(destroy_primitive), "dnnl_primitive_destroy"},
    {SLOT(layout_by_strides), "dnnl_memory_desc_init_by_strides", 2},
    {SLOT(layout_by_tag), "dnnl_memory_desc_init_by_tag", 2},
    {SLOT(init_conv), "dnnl_dilated_convolution_forward_desc_init", 2},
    {SLOT(describe), "dnnl_primitive_desc_create", 2},
    {SLOT(layout_by_strides), "dnnl_memory_desc_create_with_strides", 3},
    {SLOT(layout_by_tag), "dnnl_memory_desc_create_with_tag", 3},
    {SLOT(destroy_layout), "dnnl_memory_desc_destroy", 3},
    {SLOT(describe_conv), "dnnl_convolution_forward_primitive_desc_create", 3},
};

/* ---- Opening ---- */

static bool find(void *library, size_t slot, const char *name) {
    void *address = dlsym(library, name);
    memcpy((char *)&dnnl + slot, (const void *)&address, sizeof address);
    return address != NULL;
}

static bool find_functions(void *library, const version *found) {
    for (int i = 0; i < PC_COUNT(functions); i++)
        if ((!functions[i].only_in || functions[i].only_in == found->major) &&
            !find(library, functions[i].slot, functions[i].name))
            return false;
    if (found->threading != DNNL_OPENMP)
        return found->threading == DNNL_SEQUENTIAL;
    return find(library, SLOT(get_threads), "omp_get_max_threads") &&
           find(library, SLOT(set_threads), "omp_set_num_threads");
}

static void open_library(void) {
    void *library = dlopen("libdnnl.so.3", RTLD_LAZY | RTLD_LOCAL);
    if (!library)
        library = dlopen("libdnnl.so.2", RTLD_LAZY | RTLD_LOCAL);
    if (!library || !find(library, SLOT(version), "dnnl_version"))
        return;
    const version *found = dnnl.version();
    if ((found->major == 2 || found->major == 3) && find_functions(library, found) &&
        !dnnl.create_engine(&dnnl.engine, DNNL_CPU, 0) && !dnnl.create_attributes(&dnnl.attributes) &&
        !dnnl.set_workspace_mode(dnnl.attributes, DNNL_USER_WORKSPACE))
        snprintf(dnnl.version_text, sizeof dnnl.version_text, "%d.%d.%d", found->major, found->minor, found->patch);
}

const char *pc_onednn_version(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, open_library);
    return *dnnl.version_text ? dnnl.version_text : NULL;
}

/* OpenMP's count belongs to the thread, and the application may use it too: give it back afterwards. */
static int use_threads(int count) {
    if (!dnnl.set_threads)
        return 1;
    int before = dnnl.get_threads();
    dnnl.set_threads(count);
    return before;
}

/* ---- Products ---- */

/* 'N' for a matrix whose rows are contiguous, 'T' for one whose columns are, and otherwise 0. */
static char find_order(pc_matrix matrix, int64_t rows, int64_t columns, int64_t *pitch) {
    if (matrix.strides.column == 1 || columns == 1) {
        *pitch = rows == 1 ? columns : matrix.strides.row;
        return *pitch >= columns ? 'N' : 0;
    }
    *pitch = matrix.strides.column;
    return (matrix.strides.row == 1 || rows == 1) && *pitch >= rows ? 'T' : 0;
}

bool pc_onednn_multiply(int rows, int columns, int64_t depth, pc_matrix left, pc_matrix right, float *sums,
                        int64_t pitch) {
    int64_t left_pitch, right_pitch;
    char left_order = find_order(left, rows, depth, &left_pitch);
    char right_order = find_order(right, depth, columns, &right_pitch);
    if (!left_order || !right_order)
        return false;
    int threads = use_threads(1);
    int failed = dnnl.sgemm(left_order, right_order, rows, columns, depth, 1, left.data, left_pitch, right.data,
                            right_pitch, 0, sums, pitch);
    use_threads(threads);
    return !failed;
}

/* ---- Convolutions ---- */

typedef struct layout {
    handle pointer;
    int64_t storage[DNNL_LAYOUT_SIZE / sizeof(int64_t)];
} layout;

struct pc_onednn_conv {
    layout input, output, given_weights, any_weights;
    handle description, primitive;
    void *weights; /* in the layout that the primitive chose */
};

static void destroy_conv(void *resource) {
    pc_onednn_conv *conv = resource;
    if (conv->primitive)
        dnnl.destroy_primitive(conv->primitive);
    if (conv->description)
        dnnl.destroy_description(conv->description);
    handle layouts[] = {conv->input.pointer, conv->output.pointer, conv->given_weights.pointer,
                        conv->any_weights.pointer};
    for (int i = 0; i < PC_COUNT(layouts); i++)
        if (dnnl.destroy_layout && layouts[i])
            dnnl.destroy_layout(layouts[i]);
    pc_free(conv->weights);
}

/* oneDNN lists channels before the two spatial axes, and in memory they come last. With `any` the
 * primitive chooses the order. */
static bool make_layout(layout *made, int rank, const int64_t *dims, bool any) {
    int64_t strides[DNNL_MAX_RANK] = {0};
    strides[rank - 3] = 1;
    int64_t stride = dims[rank - 3];
    for (int axis = rank - 1; axis >= 0; axis--)
        if (axis != rank - 3) {
            strides[axis] = stride;
            stride *= dims[axis];
        }
    void *target = dnnl.destroy_layout ? (void *)&made->pointer : (made->pointer = made->storage);
    return !(any ? dnnl.layout_by_tag(target, rank, dims, DNNL_F32, DNNL_ANY_LAYOUT)
                 : dnnl.layout_by_strides(target, rank, dims, DNNL_F32, strides));
}

static bool make_layouts(pc_onednn_conv *conv, const pc_onednn_shape *shape) {
    int64_t input[DNNL_MAX_RANK] = {1, shape->input_channels, shape->input[0], shape->input[1]};
    int64_t output[DNNL_MAX_RANK] = {1, shape->output_channels, shape->output[0], shape->output[1]};
    int64_t weights[DNNL_MAX_RANK + 1] = {shape->groups, shape->output_channels / shape->groups,
                                          shape->input_channels / shape->groups, shape->kernel[0], shape->kernel[1]};
    int skipped = shape->groups == 1;
    return make_layout(&conv->input, 4, input, false) && make_layout(&conv->output, 4, output, false) &&
           make_layout(&conv->given_weights, 5 - skipped, weights + skipped, false) &&
           make_layout(&conv->any_weights, 5 - skipped, weights + skipped, true);
}

static bool describe(pc_onednn_conv *conv, const pc_onednn_shape *shape) {
    int64_t strides[DNNL_MAX_RANK] = {shape->strides[0], shape->strides[1]}, none[DNNL_MAX_RANK] = {0};
    int64_t gaps[DNNL_MAX_RANK] = {shape->dilations[0] - 1, shape->dilations[1] - 1};
    handle input = conv->input.pointer, weights = conv->any_weights.pointer, output = conv->output.pointer;
    if (dnnl.describe_conv)
        return !dnnl.describe_conv(&conv->description, dnnl.engine, DNNL_INFERENCE, DNNL_DIRECT, input, weights, NULL,
                                   output, strides, gaps, none, none, dnnl.attributes);
    int64_t operation[DNNL_OPERATION_SIZE / sizeof(int64_t)];
    return !dnnl.init_conv(operation, DNNL_INFERENCE, DNNL_DIRECT, input, weights, NULL, output, strides, gaps, none,
                           none) &&
           !dnnl.describe(&conv->description, operation, dnnl.attributes, dnnl.engine, NULL);
}

/* Its reference and im2col kernels are no faster than Precast's own. */
static bool is_fast(const pc_onednn_conv *conv) {
    const char *name = NULL;
    return !dnnl.query(conv->description, DNNL_QUERY_NAME, 0, (void *)&name) && !strstr(name, "ref") &&
           !strstr(name, "gemm:");
}

typedef struct operand {
    int role;
    const void *layout, *data;
} operand;

static bool execute(handle primitive, const operand *operands, int count) {
    argument arguments[4];
    handle stream = NULL;
    int made = 0;
    for (; made < count; made++) {
        arguments[made].role = operands[made].role;
        if (dnnl.create_memory(&arguments[made].memory, operands[made].layout, dnnl.engine, operands[made].data))
            break;
    }
    bool done = made == count && !dnnl.create_stream(&stream, dnnl.engine, DNNL_IN_ORDER) &&
                !dnnl.execute(primitive, stream, count, arguments);
    if (stream)
        dnnl.destroy_stream(stream);
    while (made)
        dnnl.destroy_memory(arguments[--made].memory);
    return done;
}

static bool arrange_weights(pc_onednn_conv *conv, const void *weights) {
    const void *wanted = dnnl.query_layout(conv->description, DNNL_QUERY_WEIGHTS, 0);
    handle given = conv->given_weights.pointer, description = NULL, reorder = NULL;
    conv->weights = pc_malloc_aligned(dnnl.layout_size(wanted));
    bool done = conv->weights && !dnnl.describe_reorder(&description, given, dnnl.engine, wanted, dnnl.engine, NULL) &&
                !dnnl.create_primitive(&reorder, description) &&
                execute(reorder, (operand[]){{DNNL_SOURCE, given, weights}, {DNNL_TARGET, wanted, conv->weights}}, 2);
    if (reorder)
        dnnl.destroy_primitive(reorder);
    if (description)
        dnnl.destroy_description(description);
    return done;
}

const pc_onednn_conv *pc_onednn_conv_create(pc_arena *arena, const pc_onednn_shape *shape, const void *weights) {
    pc_onednn_conv *conv = PC_NEW(arena, pc_onednn_conv);
    pc_defer(arena, destroy_conv, conv);
    int threads = use_threads(1);
    bool usable = make_layouts(conv, shape) && describe(conv, shape) && is_fast(conv);
    bool made = usable && !dnnl.create_primitive(&conv->primitive, conv->description) && arrange_weights(conv, weights);
    use_threads(threads);
    if (usable && conv->primitive && !conv->weights)
        pc_raise(pc_out_of_memory());
    return made ? conv : NULL;
}

size_t pc_onednn_conv_workspace(const pc_onednn_conv *conv) {
    return dnnl.layout_size(dnnl.query_layout(conv->description, DNNL_QUERY_WORKSPACE, 0));
}

bool pc_onednn_conv_run(const pc_onednn_conv *conv, const float *input, float *output, void *workspace) {
    operand operands[] = {{DNNL_SOURCE, conv->input.pointer, input},
                          {DNNL_WEIGHTS, dnnl.query_layout(conv->description, DNNL_QUERY_WEIGHTS, 0), conv->weights},
                          {DNNL_TARGET, conv->output.pointer, output},
                          {DNNL_WORKSPACE, dnnl.query_layout(conv->description, DNNL_QUERY_WORKSPACE, 0), workspace}};
    int threads = use_threads(1);
    bool done = execute(conv->primitive, operands, pc_onednn_conv_workspace(conv) ? 4 : 3);
    use_threads(threads);
    return done;
}
