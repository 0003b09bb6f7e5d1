#include "base/hash.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <xxhash.h>

pc_hash pc_hash_bytes(const void *bytes, size_t size) {
    XXH128_hash_t hash = XXH3_128bits(bytes, size);
    return (pc_hash){hash.low64, hash.high64};
}

void pc_hash_add(pc_hash *hash, const void *bytes, size_t size) {
    pc_hash pair[2] = {*hash, pc_hash_bytes(bytes, size)};
    *hash = pc_hash_bytes(pair, sizeof pair);
}

void pc_hash_add_int(pc_hash *hash, int64_t value) {
    uint64_t words[3] = {hash->low, hash->high, (uint64_t)value};
    *hash = pc_hash_bytes(words, sizeof words);
}

void pc_hash_add_text(pc_hash *hash, const char *text) {
    if (text)
        pc_hash_add(hash, text, strlen(text));
    else
        pc_hash_add_int(hash, 0);
}

pc_hash_text pc_hash_hex(pc_hash hash) {
    pc_hash_text text;
    (void)snprintf(text.digits, sizeof text.digits, "%016" PRIx64 "%016" PRIx64, hash.high, hash.low);
    return text;
}

/* ---- Tables: open addressing, at most half full ---- */

struct pc_table_entry {
    const void *key; /* NULL in a free entry */
    size_t size;
    uint64_t hash;
    const void *value;
};

static struct pc_table_entry *find(const pc_table *table, const void *key, size_t size, uint64_t hash) {
    for (size_t i = hash;; i++) {
        struct pc_table_entry *entry = &table->entries[i & (table->capacity - 1)];
        if (!entry->key || (entry->hash == hash && entry->size == size && (!size || !memcmp(entry->key, key, size))))
            return entry;
    }
}

static void enlarge(pc_table *table) {
    pc_table larger = *table;
    larger.capacity = PC_MAX(2 * table->capacity, 16);
    larger.entries = PC_ARRAY(table->arena, struct pc_table_entry, larger.capacity);
    for (size_t i = 0; i < table->capacity; i++) {
        const struct pc_table_entry *entry = &table->entries[i];
        if (entry->key)
            *find(&larger, entry->key, entry->size, entry->hash) = *entry;
    }
    *table = larger;
}

void *pc_table_get(const pc_table *table, const void *key, size_t size) {
    return table->count ? (void *)find(table, key, size, XXH3_64bits(key, size))->value : NULL;
}

void pc_table_put(pc_table *table, const void *key, size_t size, const void *value) {
    if (2 * table->count >= table->capacity)
        enlarge(table);
    uint64_t hash = XXH3_64bits(key, size);
    struct pc_table_entry *entry = find(table, key, size, hash);
    if (!entry->key) {
        *entry = (struct pc_table_entry){pc_copy(table->arena, key, size), size, hash, NULL};
        table->count++;
    }
    entry->value = value;
}

void *pc_table_get_text(const pc_table *table, const char *key) {
    return pc_table_get(table, key, strlen(key));
}

void pc_table_put_text(pc_table *table, const char *key, const void *value) {
    pc_table_put(table, key, strlen(key), value);
}
