#include "tensorio/zip.h"

#include <string.h>

#define ZLIB_CONST
#include <zlib.h>

enum {
    LOCAL_MARK = 0x04034b50,
    ENTRY_MARK = 0x02014b50,
    END_MARK = 0x06054b50,
    END64_MARK = 0x06064b50,
    LOCATOR_MARK = 0x07064b50,
    END_SIZE = 22,
    LOCATOR_SIZE = 20,
    ZIP64_EXTRA = 1,
    ZIP64_VERSION = 45,
    STORED = 0,
    DEFLATED = 8,
    FLAG_ENCRYPTED = 1,
    FLAG_UTF8 = 0x800,
    EPOCH_DATE = 0x21, /* 1 January 1980 */
    BEST_DEFLATE_RATIO = 1032
};

/* A 32-bit field with this value is given in the ZIP64 extra field. */
#define SEE_ZIP64 0xffffffffU

/* ---- Reading ---- */

_Noreturn static void damaged(void) {
    pc_fail(PRECAST_INVALID_ARGUMENT, "the archive is damaged or cut short");
}

static pc_bytes take(pc_bytes *rest, uint64_t size) {
    if (size > rest->size)
        damaged();
    pc_bytes taken = {rest->data, size};
    *rest = (pc_bytes){rest->data + size, rest->size - size};
    return taken;
}

static uint64_t take_number(pc_bytes *rest, size_t size) {
    uint64_t number = 0;
    memcpy(&number, take(rest, size).data, size);
    return number;
}

/* What follows the mark of the record at `offset`. */
static pc_bytes record_at(pc_bytes file, uint64_t offset, uint32_t mark) {
    take(&file, offset);
    if (take_number(&file, 4) != mark)
        damaged();
    return file;
}

static bool has_mark(pc_bytes file, size_t offset, uint32_t mark) {
    return file.size >= offset + 4 && memcmp(file.data + offset, &mark, 4) == 0;
}

bool pc_is_zip(pc_bytes file) {
    return has_mark(file, 0, LOCAL_MARK) || has_mark(file, 0, END_MARK);
}

/* The central directory, and how many entries it has. */
static pc_bytes find_directory(pc_bytes file, uint64_t *count) {
    if (file.size < END_SIZE)
        damaged();
    size_t end = file.size - END_SIZE;
    for (; !has_mark(file, end, END_MARK); end--)
        if (!end || file.size - end > END_SIZE + UINT16_MAX) /* the longest comment */
            damaged();
    pc_bytes record = record_at(file, end, END_MARK);
    bool wide = end >= LOCATOR_SIZE && has_mark(file, end - LOCATOR_SIZE, LOCATOR_MARK);
    if (wide) {
        pc_bytes locator = record_at(file, end - LOCATOR_SIZE, LOCATOR_MARK);
        take(&locator, 4);
        record = record_at(file, take_number(&locator, 8), END64_MARK);
    }
    take(&record, wide ? 28 : 6); /* versions and disks */
    *count = take_number(&record, wide ? 8 : 2);
    uint64_t size = take_number(&record, wide ? 8 : 4);
    take(&file, take_number(&record, wide ? 8 : 4));
    return take(&file, size);
}

typedef struct entry {
    const char *name;
    uint64_t flags, method, checksum, size, stored_size, offset;
} entry;

static void read_extras(pc_bytes extras, entry *found) {
    while (extras.size >= 4) {
        uint64_t kind = take_number(&extras, 2);
        pc_bytes extra = take(&extras, take_number(&extras, 2));
        uint64_t *fields[] = {&found->size, &found->stored_size, &found->offset};
        for (int i = 0; i < PC_COUNT(fields) && kind == ZIP64_EXTRA; i++)
            if (*fields[i] == SEE_ZIP64)
                *fields[i] = take_number(&extra, 8);
    }
}

static entry read_entry(pc_arena *arena, pc_bytes *directory) {
    entry found;
    *directory = record_at(*directory, 0, ENTRY_MARK);
    take(directory, 4); /* versions */
    found.flags = take_number(directory, 2);
    found.method = take_number(directory, 2);
    take(directory, 4); /* time and date */
    found.checksum = take_number(directory, 4);
    found.stored_size = take_number(directory, 4);
    found.size = take_number(directory, 4);
    uint64_t name_size = take_number(directory, 2), extras_size = take_number(directory, 2);
    uint64_t comment_size = take_number(directory, 2);
    take(directory, 8); /* disk and attributes */
    found.offset = take_number(directory, 4);
    found.name = pc_copy_text(arena, (const char *)take(directory, name_size).data, name_size);
    read_extras(take(directory, extras_size), &found);
    take(directory, comment_size);
    return found;
}

static pc_bytes inflated(pc_arena *arena, pc_bytes stored, uint64_t size) {
    if (size / BEST_DEFLATE_RATIO > stored.size)
        damaged();
    uint8_t *contents = pc_alloc(arena, size, 1);
    z_stream stream = {.next_in = stored.data, .next_out = contents};
    int result = inflateInit2(&stream, -MAX_WBITS);
    while (result == Z_OK) { /* zlib counts what is left in 32 bits */
        stream.avail_in = (uInt)PC_MIN(stored.size - stream.total_in, UINT32_MAX);
        stream.avail_out = (uInt)PC_MIN(size - stream.total_out, UINT32_MAX);
        result = inflate(&stream, Z_NO_FLUSH);
    }
    inflateEnd(&stream);
    if (result == Z_MEM_ERROR)
        pc_raise(pc_out_of_memory());
    if (result != Z_STREAM_END || stream.total_out != size)
        damaged();
    return (pc_bytes){contents, size};
}

static pc_bytes read_contents(pc_arena *arena, pc_bytes file, const entry *found) {
    if (found->flags & FLAG_ENCRYPTED)
        pc_fail(PRECAST_UNSUPPORTED, "'%s' is encrypted", found->name);
    if (found->method != STORED && found->method != DEFLATED)
        pc_fail(PRECAST_UNSUPPORTED, "'%s' is compressed by another method than deflate", found->name);
    pc_bytes local = record_at(file, found->offset, LOCAL_MARK);
    take(&local, 22); /* what the directory repeats */
    uint64_t name_size = take_number(&local, 2);
    take(&local, name_size + take_number(&local, 2));
    pc_bytes contents = take(&local, found->stored_size);
    if (found->method == DEFLATED)
        contents = inflated(arena, contents, found->size);
    if (crc32_z(0, contents.data, contents.size) != found->checksum)
        pc_fail(PRECAST_INVALID_ARGUMENT, "'%s' is damaged: its checksum is wrong", found->name);
    return contents;
}

pc_zip_members pc_zip_read(pc_arena *arena, pc_bytes file) {
    uint64_t count, unclaimed = file.size;
    pc_bytes directory = find_directory(file, &count);
    pc_zip_members members = {0};
    for (uint64_t i = 0; i < count; i++) {
        entry found = read_entry(arena, &directory);
        /* Members that overlapped could make a small file take any amount of memory. */
        if (found.stored_size > unclaimed)
            damaged();
        unclaimed -= found.stored_size;
        PC_PUSH(arena, members, (pc_zip_member){found.name, read_contents(arena, file, &found)});
    }
    return members;
}

/* ---- Writing: always ZIP64, so that there is one form for every size ---- */

static void put(pc_text *out, uint64_t number, size_t size) {
    pc_append(out, &number, size);
}

/* The fields that a member's own header and its entry in the directory share. */
static void put_description(pc_text *out, const pc_zip_member *member, uint64_t checksum, size_t extras_size) {
    put(out, ZIP64_VERSION, 2);
    put(out, FLAG_UTF8, 2);
    put(out, STORED, 2);
    put(out, 0, 2);
    put(out, EPOCH_DATE, 2);
    put(out, checksum, 4);
    put(out, SEE_ZIP64, 4);
    put(out, SEE_ZIP64, 4);
    put(out, strlen(member->name), 2);
    put(out, 4 + extras_size, 2);
}

static void put_name_and_sizes(pc_text *out, const pc_zip_member *member, size_t extras_size) {
    pc_append(out, member->name, strlen(member->name));
    put(out, ZIP64_EXTRA, 2);
    put(out, extras_size, 2);
    put(out, member->contents.size, 8);
    put(out, member->contents.size, 8);
}

static void put_member(pc_text *out, pc_text *directory, const pc_zip_member *member) {
    if (strlen(member->name) > UINT16_MAX)
        pc_fail(PRECAST_LIMIT, "the name '%.40s...' is too long for an archive", member->name);
    uint64_t checksum = crc32_z(0, member->contents.data, member->contents.size);
    put(directory, ENTRY_MARK, 4);
    put(directory, ZIP64_VERSION, 2);
    put_description(directory, member, checksum, 24);
    put(directory, 0, 2); /* no comment */
    put(directory, 0, 8); /* disk and attributes */
    put(directory, SEE_ZIP64, 4);
    put_name_and_sizes(directory, member, 24);
    put(directory, out->length, 8);

    put(out, LOCAL_MARK, 4);
    put_description(out, member, checksum, 16);
    put_name_and_sizes(out, member, 16);
    pc_append(out, member->contents.data, member->contents.size);
}

static void put_end64(pc_text *out, uint64_t count, uint64_t directory_offset) {
    uint64_t offset = out->length;
    put(out, END64_MARK, 4);
    put(out, 44, 8); /* the size of the rest */
    put(out, ZIP64_VERSION, 2);
    put(out, ZIP64_VERSION, 2);
    put(out, 0, 8); /* disks */
    put(out, count, 8);
    put(out, count, 8);
    put(out, offset - directory_offset, 8);
    put(out, directory_offset, 8);

    put(out, LOCATOR_MARK, 4);
    put(out, 0, 4);
    put(out, offset, 8);
    put(out, 1, 4); /* one disk in all */
}

pc_bytes pc_zip_write(pc_arena *arena, const pc_zip_members *members) {
    pc_text out = {.arena = arena}, directory = {.arena = arena};
    for (int i = 0; i < members->count; i++)
        put_member(&out, &directory, &members->items[i]);
    uint64_t directory_offset = out.length, count = (uint64_t)members->count;
    if (count) {
        pc_append(&out, directory.data, directory.length);
        put_end64(&out, count, directory_offset);
    }
    put(&out, END_MARK, 4);
    put(&out, 0, 4); /* disks */
    put(&out, PC_MIN(count, UINT16_MAX), 2);
    put(&out, PC_MIN(count, UINT16_MAX), 2);
    put(&out, PC_MIN(directory.length, SEE_ZIP64), 4);
    put(&out, PC_MIN(directory_offset, SEE_ZIP64), 4);
    put(&out, 0, 2); /* no comment */
    return (pc_bytes){(const uint8_t *)out.data, out.length};
}
