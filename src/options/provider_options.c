/* The options of ONNX Runtime's sessions and of its TensorRT and CUDA providers, in terms of Precast's. */
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "base/log.h"
#include "options/options.h"

typedef enum treatment {
    IDLE,     /* no meaning here: a notice, with `value` as its advice */
    SILENT,   /* asks for what is done anyway, or is the caller's to handle */
    RENAME,   /* its value is that of `option` */
    WHEN_ON,  /* sets `option` to `value` if it is true */
    WHEN_OFF, /* the same if it is false */
    ORDINAL
} treatment;

typedef struct foreign_option {
    const char *name;
    treatment treatment;
    const char *option, *value;
} foreign_option;

static const foreign_option foreign[] = {
    {"device_id", ORDINAL},
    {"user_compute_stream", SILENT},
    {"has_user_compute_stream", SILENT},

    {"trt_fp16_enable", WHEN_ON, "precision", "fp16"},
    {"trt_bf16_enable", WHEN_ON, "precision", "bf16"},
    {"trt_engine_cache_enable", WHEN_OFF, "cache_mode", "off"},
    {"trt_engine_cache_path", RENAME, "cache_dir"},
    {"trt_timing_cache_enable", SILENT},
    {"trt_timing_cache_path", RENAME, "timing_dir"},
    {"trt_profile_min_shapes", RENAME, "min_shapes"},
    {"trt_profile_opt_shapes", RENAME, "opt_shapes"},
    {"trt_profile_max_shapes", RENAME, "max_shapes"},
    {"trt_cuda_graph_enable", RENAME, "graphs"},
    {"trt_op_types_to_exclude", RENAME, "exclude_ops"},
    {"trt_detailed_build_log", WHEN_ON, "log_level", "verbose"},
    {"trt_engine_hw_compatible", WHEN_ON, "ptx", "on"},
    {"trt_layer_norm_fp32_fallback", SILENT},
    {"trt_auxiliary_streams"},
    {"trt_build_heuristics_enable"},
    {"trt_builder_optimization_level"},
    {"trt_context_memory_sharing_enable"},
    {"trt_dla_core"},
    {"trt_dla_enable"},
    {"trt_dump_ep_context_model"},
    {"trt_dump_subgraphs"},
    {"trt_engine_cache_prefix"},
    {"trt_engine_decryption_enable"},
    {"trt_engine_decryption_lib_path"},
    {"trt_ep_context_embed_mode"},
    {"trt_ep_context_file_path"},
    {"trt_external_data_bytestream"},
    {"trt_external_data_bytestream_size"},
    {"trt_extra_plugin_lib_paths"},
    {"trt_force_sequential_engine_build"},
    {"trt_force_timing_cache"},
    {"trt_int8_calibration_table_name"},
    {"trt_int8_enable"},
    {"trt_int8_use_native_calibration_table"},
    {"trt_load_user_initializer"},
    {"trt_max_partition_iterations"},
    {"trt_max_workspace_size"},
    {"trt_min_subgraph_size"},
    {"trt_onnx_bytestream"},
    {"trt_onnx_bytestream_size"},
    {"trt_onnx_model_folder_path"},
    {"trt_preview_features"},
    {"trt_sparsity_enable"},
    {"trt_tactic_sources"},
    {"trt_weight_stripped_engine_enable"},

    {"enable_cuda_graph", RENAME, "graphs"},
    {"gpu_mem_limit", RENAME, "memory_limit"},
    {"use_tf32", WHEN_OFF, "precision", "fp32"},
    {"arena_extend_strategy"},
    {"cudnn_conv1d_pad_to_nc1d"},
    {"cudnn_conv_algo_search"},
    {"cudnn_conv_use_max_workspace"},
    {"do_copy_in_default_stream"},
    {"enable_cudnn"},
    {"enable_skip_layer_norm_strict_mode"},
    {"external_data_loader_reading_threads"},
    {"fuse_conv_bias"},
    {"gpu_device_mem_limit"},
    {"gpu_external_alloc"},
    {"gpu_external_empty_cache"},
    {"gpu_external_free"},
    {"prefer_nhwc"},
    {"sdpa_kernel"},
    {"tunable_op_enable"},
    {"tunable_op_max_tuning_duration_ms"},
    {"tunable_op_tuning_enable"},
    {"use_ep_level_unified_stream"},

    /* Those of a session that change its results, or what it accepts. */
    {"graph_optimization_level", .value = "disable_passes=* leaves a model unfused"},
    {"disabled_optimizers", .value = "disable_passes switches off its own passes"},
    {"use_deterministic_compute",
     .value = "an engine always repeats its bits, but another build may choose other kernels"},
    {"free_dimension_override", .value = "an engine takes every size, unless it has ranges and out_of_range=refuse"},
    {"read_config_from_model", .value = "options in a model's metadata are not read"},
    {"only_execute_path_to_fetches", .value = "every run computes all outputs"},
};

static pc_status set_ordinal(precast_options *options, const char *value) {
    char *end = NULL;
    long ordinal = strtol(value, &end, 10);
    if (end == value || *end || ordinal < 0 || ordinal > INT16_MAX)
        return pc_error(PRECAST_INVALID_ARGUMENT, "'%s' is not the number of a GPU", value);
    options->device_ordinal = (int)ordinal;
    return NULL;
}

static pc_status set_if(precast_options *options, const foreign_option *entry, const char *value) {
    bool on = false;
    if (!pc_parse_switch(value, &on))
        return pc_error(PRECAST_INVALID_ARGUMENT, "'%s' is neither true nor false", value);
    /* Switching TF32 off does not undo a reduced precision. */
    bool reduced = options->precision == PC_FP16 || options->precision == PC_BF16;
    if (on != (entry->treatment == WHEN_ON) || (reduced && strcmp(entry->value, "fp32") == 0))
        return NULL;
    return precast_options_set(options, entry->option, entry->value);
}

/* Once for each name in a process. */
static void notice(const precast_options *options, const char *name, const char *advice) {
    static atomic_uint_least64_t noticed[2 * PC_COUNT(foreign)];
    if (!pc_log_enabled(options->log_level, PRECAST_LOG_WARNING))
        return;
    uint_least64_t hash = pc_hash_bytes(name, strlen(name)).low | 1;
    for (int i = 0; i < PC_COUNT(noticed); i++) {
        uint_least64_t seen = 0;
        if (atomic_compare_exchange_strong(&noticed[i], &seen, hash))
            break;
        if (seen == hash)
            return;
    }
    pc_log(options->log_level, PRECAST_LOG_WARNING, "option %s has no effect in Precast%s%s", name, advice ? ": " : "",
           advice ? advice : "");
}

static pc_status apply(precast_options *options, int index, const char *value) {
    const foreign_option *entry = &foreign[index];
    switch (entry->treatment) {
    case IDLE:
        notice(options, entry->name, entry->value);
        return NULL;
    case SILENT:
        return NULL;
    case RENAME:
        return precast_options_set(options, entry->option, value);
    case ORDINAL:
        return set_ordinal(options, value);
    default:
        return set_if(options, entry, value);
    }
}

precast_status *precast_options_set_provider(precast_options *options, const char *name, const char *value) {
    if (!options || !name || !value)
        return precast_options_set(options, name, value);
    const char *names[PC_COUNT(foreign)];
    for (int i = 0; i < PC_COUNT(foreign); i++) {
        if (strcmp(foreign[i].name, name) == 0)
            return pc_annotate(apply(options, i, value), "provider option %s", name);
        names[i] = foreign[i].name;
    }
    for (size_t i = 0; precast_option(i); i++)
        if (strcmp(precast_option(i)->name, name) == 0)
            return precast_options_set(options, name, value);
    /* A session's entries have names such as session.disable_quant_qdq, and each release adds some. */
    if (strchr(name, '.')) {
        notice(options, name, NULL);
        return NULL;
    }
    const char *guess = pc_suggest(name, names, PC_COUNT(foreign));
    if (guess)
        return pc_error(PRECAST_INVALID_ARGUMENT, "unknown provider option '%s'; did you mean '%s'?", name, guess);
    return precast_options_set(options, name, value);
}
