#include "backend/cuda/codegen/sources.h"

#include <pthread.h>
#include <string.h>

#include "base/status.h"

static pc_hash digests[PC_MOST_SOURCE_FILES];

/* -1 if there is none. */
static int find_file(const char *name, size_t length) {
    for (int i = 0; i < PC_MOST_SOURCE_FILES && pc_source_files[i].name; i++)
        if (!strncmp(pc_source_files[i].name, name, length) && !pc_source_files[i].name[length])
            return i;
    return -1;
}

static void add_file(pc_hash *hash, int file, bool *seen) {
    static const char directive[] = "#include \"";
    if (file < 0 || seen[file])
        return;
    seen[file] = true;
    pc_hash_add_text(hash, pc_source_files[file].text);
    for (const char *at = strstr(pc_source_files[file].text, directive); at; at = strstr(at, directive)) {
        at += sizeof directive - 1;
        add_file(hash, find_file(at, strcspn(at, "\"")), seen);
    }
}

static void make_digests(void) {
    for (int i = 0; i < PC_MOST_SOURCE_FILES && pc_source_files[i].name; i++)
        add_file(&digests[i], i, (bool[PC_MOST_SOURCE_FILES]){0});
}

void pc_hash_source_file(pc_hash *hash, const char *name) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, make_digests);
    int file = find_file(name, strlen(name));
    if (file < 0)
        pc_fail(PRECAST_INTERNAL, "the library was built without %s", name);
    pc_hash_add(hash, &digests[file], sizeof *digests);
}
