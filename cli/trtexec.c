/* What to say to someone who types trtexec's flags. */
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "cli.h"

#define NOT_NEEDED "leave it out: "

static const struct {
    const char *flags; /* each between spaces */
    const char *advice;
} equivalents[] = {
    {" onnx loadEngine ", "give the file alone, as in 'precast bench model.onnx'"},
    {" saveEngine ", "'precast build MODEL --output FILE.precast'"},
    {" buildOnly skipInference ", "'precast build MODEL'"},
    {" fp16 best ", "--precision fp16"},
    {" bf16 ", "--precision bf16"},
    {" noTF32 ", "--precision fp32"},
    {" int8 ", "'precast quantize MODEL --to int8' writes a quantised model, which needs no flag"},
    {" fp8 ", "'precast quantize MODEL --to fp8' writes a quantised model, which needs no flag"},
    {" int4 ", "'precast quantize MODEL --to int4' writes a quantised model, which needs no flag"},
    {" calib ", "'precast quantize MODEL --to int8 --table FILE'"},
    {" layerPrecisions layerOutputTypes precisionConstraints ", "--keep-fp32 PATTERNS"},
    {" minShapes ", "--min-shapes, with the same text"},
    {" optShapes ", "--opt-shapes, with the same text"},
    {" maxShapes ", "--max-shapes, with the same text"},
    {" loadInputs ", "--input NAME=FILE.npy"},
    {" dumpOutput exportOutput ", "'precast run MODEL --output FILE.npz'"},
    {" streams infStreams ", "'precast bench MODEL --contexts N'"},
    {" iterations avgRuns ", "'precast bench MODEL --runs N'"},
    {" duration ", "'precast bench MODEL --seconds S'"},
    {" dumpProfile separateProfileRun ", "'precast bench MODEL --profile'"},
    {" exportProfile exportTimes ", "'precast bench MODEL --profile --json', or --trace FILE.json"},
    {" dumpLayerInfo exportLayerInfo profilingVerbosity ", "'precast explain MODEL'"},
    {" workspace memPoolSize ", "--memory-limit SIZE"},
    {" builderOptimizationLevel ", "--tuning-seconds S"},
    {" tacticSources ", "--tactics own, to use no library"},
    {" timingCacheFile ", "timings are kept in --cache-dir; 'precast cache export-timings FILE' moves them"},
    {" hardwareCompatibilityLevel ", "--target sm_80 --ptx"},
    {" staticPlugins dynamicPlugins ", "--plugins FILES, written for Precast's C API"},
    {" verbose ", "--log-level verbose"},
    {" useCudaGraph ", NOT_NEEDED "CUDA graphs are the default"},
    {" noCudaGraph ", "--graphs off"},
    {" noDataTransfers ", NOT_NEEDED "'precast bench' keeps the tensors on the device"},
    {" warmUp useSpinWait ", NOT_NEEDED "'precast bench' warms up and waits by itself"},
    {" stronglyTyped explicitBatch ", NOT_NEEDED "types and shapes come from the model"},
    {" refit ", NOT_NEEDED "any engine takes new weights"},
};

/* NULL unless `word` is one of trtexec's flags, with or without a value. */
static const char *advice_for(const char *word) {
    if (strncmp(word, "--", 2) != 0)
        return NULL;
    char *key = cli_format(" %.*s ", (int)strcspn(word + 2, "="), word + 2);
    const char *advice = NULL;
    for (size_t i = 0; i < CLI_COUNT(equivalents) && !advice; i++)
        advice = strcasestr(equivalents[i].flags, key) ? equivalents[i].advice : NULL;
    free(key);
    return advice;
}

void cli_refuse_trtexec(char *const *words, size_t count) {
    if (!advice_for(words[0]))
        return;
    char *text = cli_format("%s", "these are trtexec's flags. In Precast:");
    for (size_t i = 0; i < count; i++) {
        const char *advice = advice_for(words[i]);
        if (!advice)
            continue;
        char *earlier = text;
        text = cli_format("%s\n  %-18.*s %s", earlier, (int)strcspn(words[i], "="), words[i], advice);
        free(earlier);
    }
    cli_fail(CLI_USAGE, "%s", text);
}
