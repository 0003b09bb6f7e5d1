#include "tensorio/zip.h"

#include <string.h>
#include <zip.h>

enum { BEST_DEFLATE_RATIO = 1032, EPOCH_DATE = 0x21 /* 1 January 1980, so that equal tensors give equal files */ };

/* libzip writes nothing for an archive with no members. NumPy writes this closing record. */
static const uint8_t empty_archive[22] = "PK\5\6";

bool pc_is_zip(pc_bytes file) {
    return file.size >= 4 && (!memcmp(file.data, "PK\3\4", 4) || !memcmp(file.data, empty_archive, 4));
}

/* libzip's objects, which an arena frees. */
typedef struct archive {
    zip_error_t error;
    zip_source_t *source;
    zip_t *zip;
    zip_file_t *member;
} archive;

static void free_archive(void *resource) {
    archive *a = resource;
    if (a->member)
        zip_fclose(a->member);
    zip_discard(a->zip);
    zip_source_free(a->source);
    zip_error_fini(&a->error);
}

/* `what` leads the message. */
static void require(bool succeeded, zip_error_t *error, const char *what) {
    if (!succeeded && zip_error_code_zip(error) == ZIP_ER_MEMORY)
        pc_raise(pc_out_of_memory());
    if (!succeeded)
        pc_fail(PRECAST_INVALID_ARGUMENT, "%s: %s", what, zip_error_strerror(error));
}

static archive *open_archive(pc_arena *arena, pc_bytes file, int flags) {
    archive *a = PC_NEW(arena, archive);
    zip_error_init(&a->error);
    pc_defer(arena, free_archive, a);
    a->source = zip_source_buffer_create(file.data, file.size, 0, &a->error);
    a->zip = a->source ? zip_open_from_source(a->source, flags, &a->error) : NULL;
    require(a->zip, &a->error, "the archive is damaged or cut short");
    zip_source_keep(a->source); /* the archive took the first reference */
    return a;
}

static pc_bytes read_member(pc_arena *arena, archive *a, const zip_stat_t *entry) {
    if (entry->encryption_method != ZIP_EM_NONE)
        pc_fail(PRECAST_UNSUPPORTED, "'%s' is encrypted", entry->name);
    /* The others have no bound on how much they expand. */
    if (entry->comp_method != ZIP_CM_STORE && entry->comp_method != ZIP_CM_DEFLATE)
        pc_fail(PRECAST_UNSUPPORTED, "'%s' is compressed by another method than deflate", entry->name);
    const char *damaged = pc_format(arena, "'%s' is damaged", entry->name);
    uint8_t *contents = pc_alloc(arena, entry->size + 1, 1);
    a->member = zip_fopen_index(a->zip, entry->index, 0);
    require(a->member, zip_get_error(a->zip), damaged);
    /* The checksum is compared by the read that finds the end. */
    uint64_t size = 0;
    for (zip_int64_t count = 1; count > 0 && size <= entry->size; size += (uint64_t)count) {
        count = zip_fread(a->member, contents + size, PC_MIN(entry->size + 1 - size, INT32_MAX));
        require(count >= 0, zip_file_get_error(a->member), damaged);
    }
    zip_fclose(a->member);
    a->member = NULL;
    if (size != entry->size)
        pc_fail(PRECAST_INVALID_ARGUMENT, "%s: its size is wrong", damaged);
    return (pc_bytes){contents, size};
}

pc_zip_members pc_zip_read(pc_arena *arena, pc_bytes file) {
    archive *a = open_archive(arena, file, ZIP_RDONLY);
    pc_zip_members members = {0};
    uint64_t unclaimed = file.size;
    for (zip_int64_t i = 0; i < zip_get_num_entries(a->zip, 0); i++) {
        zip_stat_t entry;
        require(!zip_stat_index(a->zip, (zip_uint64_t)i, ZIP_FL_ENC_RAW, &entry), zip_get_error(a->zip),
                "the archive is damaged");
        /* Members that overlapped, or lied about their size, could make a small file take any amount of memory. */
        if (entry.comp_size > unclaimed ||
            (entry.comp_method == ZIP_CM_DEFLATE ? entry.size / BEST_DEFLATE_RATIO > entry.comp_size
                                                 : entry.comp_method == ZIP_CM_STORE && entry.size > entry.comp_size))
            pc_fail(PRECAST_INVALID_ARGUMENT, "the archive is damaged or cut short");
        unclaimed -= entry.comp_size;
        PC_PUSH(arena, members, (pc_zip_member){entry.name, read_member(arena, a, &entry)});
    }
    return members;
}

static void add_member(pc_arena *arena, zip_t *zip, const pc_zip_member *member) {
    if (strlen(member->name) > UINT16_MAX)
        pc_fail(PRECAST_LIMIT, "the name '%.40s...' is too long for an archive", member->name);
    const char *what = pc_format(arena, "cannot add '%s' to the archive", member->name);
    zip_source_t *source = zip_source_buffer(zip, member->contents.data, member->contents.size, 0);
    zip_int64_t index = source ? zip_file_add(zip, member->name, source, ZIP_FL_ENC_GUESS) : -1;
    if (index < 0)
        zip_source_free(source);
    require(index >= 0 && !zip_set_file_compression(zip, (zip_uint64_t)index, ZIP_CM_STORE, 0) &&
                !zip_file_set_dostime(zip, (zip_uint64_t)index, 0, EPOCH_DATE, 0),
            zip_get_error(zip), what);
}

pc_bytes pc_zip_write(pc_arena *arena, const pc_zip_members *members) {
    if (!members->count)
        return (pc_bytes){empty_archive, sizeof empty_archive};
    archive *a = open_archive(arena, (pc_bytes){0}, ZIP_TRUNCATE);
    for (int i = 0; i < members->count; i++)
        add_member(arena, a->zip, &members->items[i]);
    bool closed = !zip_close(a->zip);
    require(closed, closed ? &a->error : zip_get_error(a->zip), "cannot make the archive");
    a->zip = NULL;
    zip_stat_t made;
    require(!zip_source_stat(a->source, &made), zip_source_error(a->source), "cannot make the archive");
    uint8_t *bytes = pc_alloc(arena, made.size, 1);
    require(!zip_source_open(a->source) && zip_source_read(a->source, bytes, made.size) == (zip_int64_t)made.size,
            zip_source_error(a->source), "cannot make the archive");
    return (pc_bytes){bytes, made.size};
}
