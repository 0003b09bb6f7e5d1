/* 128-bit content hashes (XXH3), and a hash table for arenas. */
#ifndef PC_BASE_HASH_H
#define PC_BASE_HASH_H

#include "base/memory.h"

typedef struct pc_hash {
    uint64_t low, high;
} pc_hash;

pc_hash pc_hash_bytes(const void *bytes, size_t size);
/* Each of these folds one more field into `hash`. Fields do not run together. */
void pc_hash_add(pc_hash *hash, const void *bytes, size_t size);
void pc_hash_add_int(pc_hash *hash, int64_t value);
void pc_hash_add_text(pc_hash *hash, const char *text); /* NULL is a value of its own */

static inline bool pc_hash_equal(pc_hash a, pc_hash b) {
    return a.low == b.low && a.high == b.high;
}

typedef struct pc_hash_text {
    char digits[33];
} pc_hash_text;

pc_hash_text pc_hash_hex(pc_hash hash);

/* Maps byte strings, which it copies, to pointers: `pc_table table = {.arena = arena};`. */
typedef struct pc_table {
    pc_arena *arena;
    struct pc_table_entry *entries;
    size_t count, capacity;
} pc_table;

/* NULL for a key that is absent. Never raises. */
void *pc_table_get(const pc_table *table, const void *key, size_t size);
void pc_table_put(pc_table *table, const void *key, size_t size, const void *value);
void *pc_table_get_text(const pc_table *table, const char *key);
void pc_table_put_text(pc_table *table, const char *key, const void *value);

#endif
