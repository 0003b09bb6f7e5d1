/* A capture, through its replay on the CPU. The input holds the engine's record, a request's record and
 * the blobs, with a separator between them. */
#include <ftw.h>
#include <unistd.h>

#include "capture/format.h"
#include "fuzz.h"

#define SEPARATOR "\n--next file--\n"
#define MOST_FILES 16

static pc_bytes next_file(pc_bytes *rest) {
    const uint8_t *end = memmem(rest->data, rest->size, SEPARATOR, strlen(SEPARATOR));
    pc_bytes file = {rest->data, end ? (size_t)(end - rest->data) : rest->size};
    size_t taken = file.size + (end ? strlen(SEPARATOR) : 0);
    *rest = (pc_bytes){rest->data + taken, rest->size - taken};
    return file;
}

static int remove_entry(const char *path, const struct stat *info, int kind, struct FTW *place) {
    (void)info, (void)kind, (void)place;
    return remove(path);
}

static void remove_folder(void *path) {
    nftw(path, remove_entry, 4, FTW_DEPTH | FTW_PHYS);
}

static const char *unpack(pc_arena *arena, pc_bytes rest) {
    char *root = pc_format(arena, "%s/precast-fuzz-XXXXXX", getenv("TMPDIR") ? getenv("TMPDIR") : "/tmp");
    if (!mkdtemp(root))
        fuzz_report("cannot make a folder", root);
    pc_defer(arena, remove_folder, root);
    const char *engine = pc_format(arena, "%s/" PC_ENGINE_FOLDER, root, 1);
    const char *records[] = {pc_format(arena, "%s/" PC_ENGINE_RECORD, engine),
                             pc_format(arena, "%s/" PC_REQUEST_RECORD, engine, 1LL)};
    /* The model's blobs are the capture's and a request's the engine's; here one folder serves both. */
    fuzz_require(pc_make_folders(pc_blob_path(arena, engine, ""), 0700));
    if (symlink(pc_blob_path(arena, engine, ""), pc_format(arena, "%s/blobs", root)) != 0)
        fuzz_report("cannot make a link", root);
    for (int i = 0; rest.size && i < MOST_FILES; i++) {
        pc_bytes file = next_file(&rest);
        const char *blob = pc_blob_path(arena, engine, pc_hash_hex(pc_hash_bytes(file.data, file.size)).digits);
        fuzz_require(pc_write_file(i < PC_COUNT(records) ? records[i] : blob, &file, 1, 0600, false));
    }
    return root;
}

static void replay(pc_arena *arena, void *bytes) {
    const char *root = unpack(arena, *(pc_bytes *)bytes);
    precast_options *options = fuzz_options();
    char *report = NULL;
    if (fuzz_accept(precast_replay(root, options, &(precast_replay_setup){sizeof(precast_replay_setup)}, &report)))
        precast_free(report);
    precast_options_free(options);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    fuzz_try(replay, data, size);
    return 0;
}
