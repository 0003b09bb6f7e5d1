/* The stand-in for NVRTC. Its image is the source itself, which the stand-in driver compiles. */
#pragma GCC visibility push(default)
#include <nvrtc.h>
#pragma GCC visibility pop

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "emulator.h"

struct _nvrtcProgram { // NOLINT(bugprone-reserved-identifier): the name is NVRTC's
    char *files, *image;
    size_t files_size, image_size;
};

static void put(FILE *to, const char *text) {
    (void)fwrite(text, 1, strlen(text) + 1, to);
}

/* Only the headers that a text includes go along, so that a change to another recompiles nothing. */
static void put_included(FILE *to, const char *text, int count, const char *const *texts, const char *const *names,
                         bool *taken) {
    for (int i = 0; i < count; i++) {
        char directive[256];
        (void)snprintf(directive, sizeof directive, "#include \"%s\"", names[i]);
        if (taken[i] || !strstr(text, directive))
            continue;
        taken[i] = true;
        put(to, names[i]);
        put(to, texts[i]);
        put_included(to, texts[i], count, texts, names, taken);
    }
}

/* A copy of this library in a folder named nvrtc-12.4 acts as that version. */
static int version(void) {
    static const char marker;
    Dl_info self = {0};
    char *rest = dladdr(&marker, &self) ? strstr(self.dli_fname, "/nvrtc-") : NULL;
    if (!rest)
        return 13990; /* so that no cache takes its kernels for a real compiler's */
    long major = strtol(rest + strlen("/nvrtc-"), &rest, 10);
    return (int)(1000 * major + 10 * strtol(rest + 1, NULL, 10));
}

nvrtcResult nvrtcVersion(int *major, int *minor) {
    *major = version() / 1000;
    *minor = version() % 1000 / 10;
    return NVRTC_SUCCESS;
}

static const int architectures[] = {80, 86, 87, 89, 90, 100, 120, 103, 121, 110};

nvrtcResult nvrtcGetNumSupportedArchs(int *numArchs) {
    *numArchs = version() < 12080 ? 5 : version() < 12090 ? 7 : version() < 13000 ? 9 : 10;
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetSupportedArchs(int *supportedArchs) {
    int count;
    nvrtcGetNumSupportedArchs(&count);
    memcpy(supportedArchs, architectures, (size_t)count * sizeof *architectures);
    return NVRTC_SUCCESS;
}

const char *nvrtcGetErrorString(nvrtcResult result) {
    return result == NVRTC_SUCCESS ? "NVRTC_SUCCESS" : "NVRTC_ERROR";
}

nvrtcResult nvrtcCreateProgram(nvrtcProgram *prog, const char *src, const char *name, int numHeaders,
                               const char *const *headers, const char *const *includeNames) {
    (void)name;
    *prog = calloc(1, sizeof **prog);
    bool *taken = calloc((size_t)numHeaders + 1, sizeof *taken);
    FILE *files = open_memstream(&(*prog)->files, &(*prog)->files_size);
    put(files, src);
    put_included(files, src, numHeaders, headers, includeNames, taken);
    put(files, "");
    (void)fclose(files);
    free(taken);
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram prog, int numOptions, const char *const *options) {
    long target = 0;
    bool ptx = false;
    for (int i = 0; i < numOptions; i++) {
        if (strstr(options[i], "arch"))
            target = strtol(strrchr(options[i], '_') + 1, NULL, 10);
        ptx |= strstr(options[i], "=compute_") != NULL;
    }
    FILE *image = open_memstream(&prog->image, &prog->image_size);
    (void)fprintf(image, "%s%c%ld%s%c", IMAGE_MARK, 0, target, ptx ? " ptx" : "", 0);
    (void)fwrite(prog->files, 1, prog->files_size, image);
    (void)fclose(image);
    return target ? NVRTC_SUCCESS : NVRTC_ERROR_INVALID_OPTION;
}

nvrtcResult nvrtcGetCUBINSize(nvrtcProgram prog, size_t *cubinSizeRet) {
    *cubinSizeRet = prog->image_size;
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBIN(nvrtcProgram prog, char *cubin) {
    memcpy(cubin, prog->image, prog->image_size);
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetPTXSize(nvrtcProgram prog, size_t *ptxSizeRet) {
    return nvrtcGetCUBINSize(prog, ptxSizeRet);
}

nvrtcResult nvrtcGetPTX(nvrtcProgram prog, char *ptx) {
    return nvrtcGetCUBIN(prog, ptx);
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram prog, size_t *logSizeRet) {
    (void)prog;
    *logSizeRet = 1;
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetProgramLog(nvrtcProgram prog, char *log) {
    (void)prog;
    *log = '\0';
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram *prog) {
    free((*prog)->files);
    free((*prog)->image);
    free(*prog);
    *prog = NULL;
    return NVRTC_SUCCESS;
}
