/* The provider of one session: its options, the nodes that it claims, and their engines. */
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "provider.h"

/* ONNX Runtime puts this before the names of a provider's options. */
#define OPTION_PREFIX "ep." PROVIDER_NAME "."

typedef struct provider {
    OrtEp base;
    const OrtLogger *logger;
    /* Excluded nodes go to ONNX Runtime, so the engines are built without `exclude_ops`. */
    precast_options *claiming, *building;
    pool memory;
    model_inputs inputs;
} provider;

static const char *get_name(const OrtEp *base) {
    (void)base;
    return PROVIDER_NAME;
}

/* ---- Claiming nodes ---- */

static OrtStatus *remember_inputs(provider *self, const OrtGraph *source) {
    value_list inputs;
    pool_free(&self->memory);
    self->inputs.count = 0;
    TRY(list_graph_inputs(&self->memory, source, &inputs));
    TRY(pool_allocate(&self->memory, inputs.count, sizeof(void *), (void *)&self->inputs.names));
    for (size_t i = 0; i < inputs.count; i++) {
        const char *name;
        TRY(ort->GetValueInfoName(inputs.items[i], &name));
        TRY(pool_format(&self->memory, &self->inputs.names[i], "%s", name));
        self->inputs.count++;
    }
    return NULL;
}

static OrtStatus *log_declined(const provider *self, const precast_graph *graph, node_list nodes) {
    for (size_t i = 0; i < nodes.count; i++) {
        const char *name, *op_type;
        TRY(ort->Node_GetName(nodes.items[i], &name));
        TRY(ort->Node_GetOperatorType(nodes.items[i], &op_type));
        if (precast_graph_reason(graph, i))
            log_info(self->logger, "node '%s' (%s) is left to ONNX Runtime: %s", name, op_type,
                     precast_graph_reason(graph, i));
    }
    return NULL;
}

static OrtStatus *claim_parts(const provider *self, pool *memory, node_list nodes, const int32_t *parts,
                              OrtEpGraphSupportInfo *support) {
    const OrtNode **members;
    int32_t last = -1;
    TRY(pool_allocate(memory, nodes.count, sizeof(void *), (void *)&members));
    for (size_t i = 0; i < nodes.count; i++)
        last = parts[i] > last ? parts[i] : last;
    for (int32_t part = 0; part <= last; part++) {
        size_t count = 0;
        for (size_t i = 0; i < nodes.count; i++)
            if (parts[i] == part)
                members[count++] = nodes.items[i];
        log_info(self->logger, "part %d has %zu of the %zu nodes", part, count, nodes.count);
        OrtNodeFusionOptions fusion = {PROVIDER_API_VERSION, .drop_constant_initializers = false};
        TRY(ort_ep->EpGraphSupportInfo_AddNodesToFuse(support, members, count, &fusion));
    }
    return NULL;
}

static OrtStatus *claim(provider *self, pool *memory, const OrtGraph *source, precast_graph *graph,
                        OrtEpGraphSupportInfo *support) {
    node_list nodes;
    int32_t *parts;
    TRY(remember_inputs(self, source));
    TRY(list_nodes(memory, source, &nodes));
    TRY(pool_allocate(memory, nodes.count, sizeof *parts, (void *)&parts));
    TRY(copy_graph(memory, source, graph));
    TRY(from_precast(precast_graph_partition(graph, self->claiming, parts)));
    TRY(log_declined(self, graph, nodes));
    return claim_parts(self, memory, nodes, parts, support);
}

/* ONNX Runtime offers a nested graph before the node that holds it, which is better taken whole. */
static OrtStatus *get_capability(OrtEp *base, const OrtGraph *source, OrtEpGraphSupportInfo *support) {
    const OrtNode *parent;
    precast_graph *graph;
    TRY(ort->Graph_GetParentNode(source, &parent));
    if (parent)
        return NULL;
    TRY(from_precast(precast_graph_create(&graph)));
    pool memory = {0};
    OrtStatus *status = claim((provider *)base, &memory, source, graph, support);
    precast_graph_free(graph);
    pool_free(&memory);
    return status;
}

/* ---- Engines ---- */

static void release_parts(OrtEp *base, OrtNodeComputeInfo **parts, size_t count) {
    (void)base;
    for (size_t i = 0; i < count; i++) {
        part_free(parts[i]);
        parts[i] = NULL;
    }
}

static OrtStatus *compile(OrtEp *base, const OrtGraph **graphs, const OrtNode **fused_nodes, size_t count,
                          OrtNodeComputeInfo **parts, OrtNode **context_nodes) {
    (void)context_nodes;
    const provider *self = (provider *)base;
    for (size_t i = 0; i < count; i++) {
        OrtStatus *status = part_create(graphs[i], fused_nodes[i], self->building, &self->inputs, &parts[i]);
        if (status) {
            release_parts(base, parts, i);
            return status;
        }
    }
    return NULL;
}

/* ---- A provider's life ---- */

static OrtStatus *set_options(precast_options *options, const OrtKeyValuePairs *entries) {
    const char *const *keys, *const *values;
    size_t count, skipped = strlen(OPTION_PREFIX);
    ort->GetKeyValuePairs(entries, &keys, &values, &count);
    /* They come in no order, and `device` resets the number that `device_id` gives. */
    for (int round = 0; round < 2; round++)
        for (size_t i = 0; i < count; i++)
            if (!strncasecmp(keys[i], OPTION_PREFIX, skipped) && (strcmp(keys[i] + skipped, "device") != 0) == round)
                TRY(from_precast(precast_options_set_provider(options, keys[i] + skipped, values[i])));
    return NULL;
}

static OrtStatus *read_options(provider *self, const OrtSessionOptions *session_options) {
    OrtKeyValuePairs *entries;
    TRY(from_precast(precast_options_create(&self->claiming)));
    TRY(ort->GetSessionOptionsConfigEntries(session_options, &entries));
    OrtStatus *status = set_options(self->claiming, entries);
    ort->ReleaseKeyValuePairs(entries);
    TRY(status);
    TRY(from_precast(precast_options_copy(self->claiming, &self->building)));
    return from_precast(precast_options_set(self->building, "exclude_ops", ""));
}

OrtStatus *provider_create(const OrtSessionOptions *session_options, const OrtLogger *logger, OrtEp **result) {
    provider *self = calloc(1, sizeof *self);
    if (!self)
        return failure(ORT_FAIL, "Precast: out of host memory");
    self->base = (OrtEp){.ort_version_supported = PROVIDER_API_VERSION,
                         .GetName = get_name,
                         .GetCapability = get_capability,
                         .Compile = compile,
                         .ReleaseNodeComputeInfos = release_parts};
    self->logger = logger;
    OrtStatus *status = read_options(self, session_options);
    if (status)
        provider_free(&self->base);
    else
        *result = &self->base;
    return status;
}

void provider_free(OrtEp *base) {
    provider *self = (provider *)base;
    precast_options_free(self->claiming);
    precast_options_free(self->building);
    pool_free(&self->memory);
    free(self);
}
