#include "format/file.h"

#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "engine files are little-endian, and are used as they lie");

static const uint8_t MAGIC[8] = {0x89, 'P', 'R', 'E', 'C', 'A', 'S', 'T'};

typedef struct header {
    uint8_t magic[8];
    pc_hash checksum; /* of the rest of the header, and the table of sections after it */
    uint32_t format;
    uint32_t section_count;
    uint64_t file_size;
} header;

typedef struct section {
    char name[8]; /* padded with zeros */
    uint64_t offset, size;
    pc_hash checksum;
} section;

_Static_assert(sizeof(header) == 40 && sizeof(section) == 40, "the layout is the file format");

enum { MANIFEST, PROGRAM, KERNELS, WEIGHTS, SECTIONS };
static const char section_names[SECTIONS][9] = {"manifest", "program", "kernels", "weights"};

enum { MOST_SECTIONS = 64, SECTION_ALIGNMENT = 256, CHUNK = 1 << 20 };

bool pc_is_engine_file(pc_bytes bytes) {
    return bytes.size >= sizeof MAGIC && memcmp(bytes.data, MAGIC, sizeof MAGIC) == 0;
}

/* ---- Checksums: the hash of the hashes of each chunk, so that threads can share the work ---- */

typedef struct chunk {
    const pc_bytes *piece; /* where it starts */
    size_t offset, size;
} chunk;

typedef struct summing {
    chunk *chunks;
    pc_hash *hashes;
    uint8_t *buffers; /* one for each worker, for chunks that span pieces */
} summing;

static void hash_chunk(void *user, int64_t index, int worker) {
    const summing *job = user;
    chunk part = job->chunks[index];
    const uint8_t *bytes = part.piece->data + part.offset;
    if (part.size > part.piece->size - part.offset) {
        uint8_t *buffer = job->buffers + (size_t)worker * CHUNK;
        for (size_t done = 0; done < part.size; part.piece++, part.offset = 0) {
            size_t size = PC_MIN(part.size - done, part.piece->size - part.offset);
            memcpy(buffer + done, part.piece->data + part.offset, size);
            done += size;
        }
        bytes = buffer;
    }
    job->hashes[index] = pc_hash_bytes(bytes, part.size);
}

static pc_hash checksum(pc_arena *arena, const pc_bytes *pieces, size_t size, pc_threads *threads) {
    size_t count = (size + CHUNK - 1) / CHUNK;
    summing job = {PC_ARRAY(arena, chunk, count), PC_ARRAY(arena, pc_hash, count)};
    if (size && pieces[0].size < size)
        job.buffers = pc_alloc(arena, count > 1 ? (size_t)pc_threads_count(threads) : 1, CHUNK);
    size_t offset = 0;
    for (size_t i = 0; i < count; i++, offset += CHUNK) {
        for (; offset >= pieces->size; pieces++)
            offset -= pieces->size;
        job.chunks[i] = (chunk){pieces, offset, PC_MIN(size - i * CHUNK, (size_t)CHUNK)};
    }
    pc_parallel_for(threads, (int64_t)count, hash_chunk, &job);
    return pc_hash_bytes(job.hashes, count * sizeof(pc_hash));
}

static pc_hash header_checksum(const uint8_t *start, uint32_t section_count) {
    size_t skipped = offsetof(header, format);
    return pc_hash_bytes(start + skipped, sizeof(header) - skipped + section_count * sizeof(section));
}

/* ---- Writing ---- */

pc_pieces pc_engine_file_write(pc_arena *arena, pc_program *program, const json_t *manifest, pc_threads *threads) {
    pc_pieces contents[SECTIONS] = {0};
    pc_pieces_add(arena, &contents[MANIFEST], pc_json_print(arena, manifest));
    pc_program_encode(arena, program, &contents[PROGRAM], &contents[KERNELS], &contents[WEIGHTS]);

    struct front {
        header header;
        section sections[SECTIONS];
    } *front = PC_NEW(arena, struct front);
    pc_pieces file = {0};
    pc_pieces_add(arena, &file, (pc_bytes){(const uint8_t *)front, sizeof *front});
    for (int i = 0; i < SECTIONS; i++) {
        pc_pieces_align(arena, &file, SECTION_ALIGNMENT);
        section *entry = &front->sections[i];
        memcpy(entry->name, section_names[i], sizeof entry->name);
        entry->offset = file.size;
        entry->size = contents[i].size;
        entry->checksum = checksum(arena, contents[i].list.items, contents[i].size, threads);
        for (int j = 0; j < contents[i].list.count; j++)
            pc_pieces_add(arena, &file, contents[i].list.items[j]);
    }
    front->header = (header){.format = PC_ENGINE_FORMAT, .section_count = SECTIONS, .file_size = file.size};
    memcpy(front->header.magic, MAGIC, sizeof MAGIC);
    front->header.checksum = header_checksum((const uint8_t *)front, SECTIONS);
    return file;
}

/* ---- Reading ---- */

typedef struct layout {
    size_t table_end;
    int count;
    section sections[MOST_SECTIONS];
} layout;

static header read_header(pc_bytes file) {
    header head;
    if (!file.size)
        pc_fail(PRECAST_DAMAGED, "it is empty");
    if (memcmp(file.data, MAGIC, PC_MIN(file.size, sizeof MAGIC)) != 0)
        pc_fail(PRECAST_DAMAGED, "it does not start as an engine file does");
    if (file.size < sizeof head)
        pc_fail(PRECAST_DAMAGED, "it is cut short, at %zu bytes", file.size);
    memcpy(&head, file.data, sizeof head);
    bool plausible = head.section_count <= MOST_SECTIONS;
    if (plausible && file.size < sizeof head + head.section_count * sizeof(section))
        pc_fail(PRECAST_DAMAGED, "it is cut short, at %zu bytes", file.size);
    if (!plausible || !pc_hash_equal(head.checksum, header_checksum(file.data, head.section_count)))
        pc_fail(PRECAST_DAMAGED, "its header does not match its checksum");
    if (head.format != PC_ENGINE_FORMAT)
        pc_fail(PRECAST_UNSUPPORTED, "it has format %u, and Precast " PRECAST_VERSION " reads format %d: upgrade",
                head.format, PC_ENGINE_FORMAT);
    if (head.file_size != file.size)
        pc_fail(PRECAST_DAMAGED, "it is %s: %zu bytes in place of %llu",
                file.size < head.file_size ? "cut short" : "too long", file.size, (unsigned long long)head.file_size);
    return head;
}

static void read_layout(pc_bytes file, layout *result) {
    header head = read_header(file);
    result->count = (int)head.section_count;
    result->table_end = sizeof head + head.section_count * sizeof(section);
    memcpy(result->sections, file.data + sizeof head, head.section_count * sizeof(section));
    uint64_t end = result->table_end;
    for (int i = 0; i < result->count; i++) {
        const section *entry = &result->sections[i];
        if (entry->offset < end || entry->offset % SECTION_ALIGNMENT || entry->offset > file.size ||
            entry->size > file.size - entry->offset)
            pc_fail(PRECAST_DAMAGED, "its section %d is out of place", i);
        end = entry->offset + entry->size;
    }
}

/* Sections with other names are a later release's, and can be done without. */
static const section *find_section(const layout *sections, int which) {
    for (int i = 0; i < sections->count; i++)
        if (memcmp(sections->sections[i].name, section_names[which], sizeof sections->sections[i].name) == 0)
            return &sections->sections[i];
    pc_fail(PRECAST_DAMAGED, "it has no %s section", section_names[which]);
}

static pc_bytes contents_of(pc_bytes file, const section *entry) {
    return (pc_bytes){file.data + entry->offset, entry->size};
}

static void verify_section(pc_arena *scratch, pc_bytes file, const section *entry, pc_threads *threads) {
    pc_bytes bytes = contents_of(file, entry);
    if (!pc_hash_equal(entry->checksum, checksum(scratch, &bytes, bytes.size, threads)))
        pc_fail(PRECAST_DAMAGED, "its %.8s section does not match its checksum", entry->name);
}

json_t *pc_engine_file_manifest(pc_arena *arena, pc_bytes file) {
    layout sections;
    read_layout(file, &sections);
    const section *entry = find_section(&sections, MANIFEST);
    verify_section(arena, file, entry, NULL);
    json_t *manifest = pc_json_parse(arena, contents_of(file, entry), PRECAST_DAMAGED);
    pc_json_need(manifest, "target", JSON_STRING, PRECAST_DAMAGED);
    return manifest;
}

static void verify_padding(pc_bytes file, size_t from, size_t to) {
    for (size_t i = from; i < to; i++)
        if (file.data[i])
            pc_fail(PRECAST_DAMAGED, "its padding is altered at byte %zu", i);
}

void pc_engine_file_verify(pc_arena *scratch, pc_bytes file, pc_threads *threads) {
    layout sections;
    read_layout(file, &sections);
    size_t end = sections.table_end;
    for (int i = 0; i < sections.count; i++) {
        const section *entry = &sections.sections[i];
        verify_padding(file, end, entry->offset);
        verify_section(scratch, file, entry, threads);
        end = entry->offset + entry->size;
    }
    verify_padding(file, end, file.size);
}

pc_program *pc_engine_file_read(pc_arena *arena, pc_arena *scratch, pc_bytes file, bool copy_host_weights) {
    layout sections;
    read_layout(file, &sections);
    return pc_program_decode(arena, scratch, contents_of(file, find_section(&sections, PROGRAM)),
                             contents_of(file, find_section(&sections, KERNELS)),
                             contents_of(file, find_section(&sections, WEIGHTS)), copy_host_weights);
}
