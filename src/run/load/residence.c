#include "run/load/residence.h"

#include "base/latch.h"
#include "run/segment/layout.h"

enum {
    /* The driver maps an allocation only as a whole, and takes its time over each. */
    MOST_PIECES = 256,
    /* A constant below this part of a page is not worth mapping the page for. */
    SMALL_PARTS = 8,
    MOST_DEVICES = 64
};

/* Pages of the device: the unit of sharing, and of copying before a write. */
typedef struct piece {
    pc_pages *pages;
    int maps;
} piece;

/* The constants that one load brought to the device, at the offsets that it gave them. */
typedef struct slab {
    struct slab *next;
    pc_arena arena;
    size_t size, piece_size; /* the last piece may be shorter */
    int piece_count, views;
    piece **pieces;   /* those that still hold what was loaded; otherwise NULL */
    pc_table offsets; /* by the hash of a constant */
} slab;

/* A slab at one engine's addresses, with only the pieces that it needs. */
typedef struct view {
    slab *slab;
    char *base;
    bool *wanted;   /* by piece: to be mapped, or later to be overwritten */
    piece **mapped; /* by piece */
    piece **spare;  /* a copy that is to take its place, and then the one that it replaced */
    pc_table taken; /* the offsets that a constant has */
} view;

/* All that a device holds. Its latch guards the slabs, and each piece's count. */
typedef struct shelf {
    pc_latch latch;
    slab *slabs;
} shelf;

static shelf shelves[MOST_DEVICES];

struct pc_residence {
    pc_arena arena;
    pc_device *device;
    shelf *shelf;
    void *plain; /* in place of views, for less than a page or where the device has none */
    PC_VEC(view *) views;
};

static size_t round_up(size_t size, size_t unit) {
    return (size + unit - 1) / unit * unit;
}

/* ---- Pieces ---- */

static size_t piece_bytes(const slab *s, int index) {
    return PC_MIN(s->piece_size, s->size - (size_t)index * s->piece_size);
}

static pc_status create_piece(pc_device *device, size_t size, piece **made) {
    piece *p = pc_calloc(1, sizeof *p);
    pc_status status = p ? device->create_pages(device, size, &p->pages) : pc_out_of_memory();
    if (status) {
        pc_free(p);
        return status;
    }
    p->maps = 1;
    *made = p;
    return NULL;
}

static void release_piece(pc_device *device, slab *s, int index, piece **slot) {
    piece *p = *slot;
    *slot = NULL;
    if (!p || --p->maps)
        return;
    if (s->pieces[index] == p)
        s->pieces[index] = NULL;
    device->release_pages(device, p->pages);
    pc_free(p);
}

static void unmap_pieces(pc_device *device, const slab *s, char *base, piece *const *pieces, int end) {
    for (int i = 0; i < end; i++)
        if (pieces[i])
            device->unmap(device, base + (size_t)i * s->piece_size, piece_bytes(s, i));
}

/* All of them or none. Each run of neighbours is opened in one call, which is the slow one. */
static pc_status map_pieces(pc_device *device, const slab *s, char *base, piece *const *pieces) {
    for (int i = 0, first = 0; i < s->piece_count; i++) {
        if (!pieces[i]) {
            first = i + 1;
            continue;
        }
        char *start = base + (size_t)first * s->piece_size, *at = base + (size_t)i * s->piece_size;
        pc_status status = device->map_pages(device, at, piece_bytes(s, i), pieces[i]->pages);
        int mapped = i + !status;
        if (!status && (i + 1 == s->piece_count || !pieces[i + 1]))
            status = device->open_pages(device, start, (size_t)(at - start) + piece_bytes(s, i));
        if (status) {
            unmap_pieces(device, s, base, pieces, mapped);
            return status;
        }
    }
    return NULL;
}

static int last_piece(const slab *s, size_t offset, size_t size) {
    return (int)((offset + PC_MAX(size, 1) - 1) / s->piece_size);
}

static void want(view *v, size_t offset, size_t size) {
    for (int i = (int)(offset / v->slab->piece_size); i <= last_piece(v->slab, offset, size); i++)
        v->wanted[i] = true;
}

/* ---- Deciding where each constant goes ---- */

typedef struct place {
    view *view; /* NULL until it is decided */
    size_t offset;
    bool is_new;
} place;

typedef struct loading {
    pc_residence *residence;
    pc_resident *constants;
    int count;
    place *places;
    slab *own;
    size_t bytes;
    pc_arena *scratch;
} loading;

static view *add_view(loading *job, slab *s) {
    pc_arena *arena = &job->residence->arena;
    view *v = pc_copy(arena, &(view){s, .taken.arena = job->scratch}, sizeof *v);
    v->wanted = PC_ARRAY(arena, bool, MOST_PIECES);
    v->mapped = PC_ARRAY(arena, piece *, MOST_PIECES);
    v->spare = PC_ARRAY(arena, piece *, MOST_PIECES);
    PC_PUSH(arena, job->residence->views, v);
    s->views++;
    return v;
}

/* Two constants with equal bytes need two addresses, since a swap may change one. So the second gets another view. */
static void take(loading *job, int index, slab *s, size_t offset) {
    view *found = NULL;
    bool repeats = false;
    for (int i = 0; i < job->residence->views.count && !found; i++) {
        view *v = job->residence->views.items[i];
        found = v->slab == s && !pc_table_get(&v->taken, &offset, sizeof offset) ? v : NULL;
        repeats |= v->slab == s && !found;
    }
    found = found ? found : add_view(job, s);
    pc_table_put(&found->taken, &offset, sizeof offset, found);
    job->places[index] = (place){found, offset};
    job->bytes += repeats ? 0 : round_up(job->constants[index].bytes.size, PC_ARENA_ALIGNMENT);
}

/* Where a slab still holds the constant as it was loaded, or NULL. With `mapped`, it must cost that view nothing. */
static const size_t *find(const slab *s, const pc_resident *constant, const view *mapped) {
    const size_t *offset = pc_table_get(&s->offsets, &constant->hash, sizeof constant->hash);
    if (!offset || (mapped && pc_table_get(&mapped->taken, offset, sizeof *offset)))
        return NULL;
    int last = last_piece(s, *offset, constant->bytes.size + PC_ARENA_ALIGNMENT);
    for (int i = (int)(*offset / s->piece_size); i <= last; i++)
        if (!s->pieces[i] || (mapped && !mapped->wanted[i]))
            return NULL;
    return offset;
}

static bool is_large(const loading *job, int index) {
    return job->constants[index].bytes.size >= job->residence->device->page_bytes / SMALL_PARTS;
}

static void borrow_large(loading *job, int index) {
    const pc_resident *constant = &job->constants[index];
    for (slab *s = job->residence->shelf->slabs; s && !job->places[index].view; s = s->next) {
        const size_t *offset = find(s, constant, NULL);
        if (offset) {
            take(job, index, s, *offset);
            want(job->places[index].view, *offset, constant->bytes.size + PC_ARENA_ALIGNMENT);
        }
    }
}

static void borrow_small(loading *job, int index) {
    for (int i = 0; i < job->residence->views.count && !job->places[index].view; i++) {
        view *v = job->residence->views.items[i];
        const size_t *offset = find(v->slab, &job->constants[index], v);
        if (offset) {
            pc_table_put(&v->taken, offset, sizeof *offset, v);
            job->places[index] = (place){v, *offset};
            job->bytes += round_up(job->constants[index].bytes.size, PC_ARENA_ALIGNMENT);
        }
    }
}

static void bring(loading *job, int index) {
    if (!job->own) {
        pc_arena arena = {0};
        job->own = PC_NEW(&arena, slab);
        job->own->arena = arena;
        job->own->offsets.arena = &job->own->arena;
    }
    slab *s = job->own;
    const pc_resident *constant = &job->constants[index];
    const size_t *known = pc_table_get(&s->offsets, &constant->hash, sizeof constant->hash);
    if (known && is_large(job, index)) {
        take(job, index, s, *known);
        return;
    }
    take(job, index, s, s->size);
    job->places[index].is_new = true;
    if (!known)
        pc_table_put(&s->offsets, &constant->hash, sizeof constant->hash, pc_copy(&s->arena, &s->size, sizeof s->size));
    s->size += round_up(PC_MAX(constant->bytes.size, 1), PC_ARENA_ALIGNMENT);
}

static void cut_own_slab(loading *job) {
    slab *s = job->own;
    size_t page = job->residence->device->page_bytes;
    s->size = round_up(s->size + PC_ARENA_ALIGNMENT, page);
    s->piece_size = round_up((s->size + MOST_PIECES - 1) / MOST_PIECES, page);
    s->pieces = PC_ARRAY(&s->arena, piece *, MOST_PIECES);
    s->piece_count = last_piece(s, 0, s->size) + 1;
    for (int i = 0; i < job->count; i++)
        if (job->places[i].view->slab == s)
            want(job->places[i].view, job->places[i].offset, job->constants[i].bytes.size + PC_ARENA_ALIGNMENT);
}

/* ---- Loading ---- */

static pc_status map_view(pc_device *device, view *v) {
    slab *s = v->slab;
    for (int i = 0; i < s->piece_count; i++) {
        if (v->wanted[i] && s->pieces[i])
            s->pieces[i]->maps++;
        else if (v->wanted[i])
            PC_TRY(create_piece(device, piece_bytes(s, i), &s->pieces[i]));
        v->mapped[i] = v->wanted[i] ? s->pieces[i] : NULL;
        v->wanted[i] = false;
    }
    void *base = NULL;
    PC_TRY(device->reserve(device, s->size, &base));
    pc_status status = map_pieces(device, s, base, v->mapped);
    if (status)
        device->unreserve(device, base, s->size);
    else
        v->base = base;
    return status;
}

static void place_in_pages(loading *job) {
    pc_residence *r = job->residence;
    for (int i = 0; i < job->count; i++)
        if (is_large(job, i))
            borrow_large(job, i);
    for (int i = 0; i < job->count; i++)
        borrow_small(job, i);
    for (int i = 0; i < job->count; i++)
        if (!job->places[i].view)
            bring(job, i);
    if (job->own)
        cut_own_slab(job);
    for (int i = 0; i < r->views.count; i++)
        pc_check(map_view(r->device, r->views.items[i]));
    for (int i = 0; i < job->count; i++)
        job->constants[i].address = job->places[i].view->base + job->places[i].offset;
}

static void place_plainly(loading *job, size_t total) {
    pc_residence *r = job->residence;
    pc_check(r->device->allocate(r->device, PC_MEMORY_DEVICE, total + PC_ARENA_ALIGNMENT, &r->plain));
    for (int i = 0; i < job->count; i++) {
        job->constants[i].address = (char *)r->plain + job->bytes;
        job->places[i].is_new = true;
        job->bytes += round_up(job->constants[i].bytes.size, PC_ARENA_ALIGNMENT);
    }
}

/* Constants that lie side by side, both in the engine file and on the device, go in one copy. */
static pc_status upload(const loading *job, pc_stream *stream) {
    pc_device *device = job->residence->device;
    for (int first = 0, next = 1; first < job->count; first = next++) {
        const pc_resident *start = &job->constants[first];
        size_t size = start->bytes.size;
        if (!job->places[first].is_new)
            continue;
        for (; next < job->count && job->places[next].is_new && job->constants[next].adjoins; next++) {
            size_t offset = round_up(size, PC_ARENA_ALIGNMENT);
            if (job->constants[next].address != (char *)start->address + offset)
                break;
            size = offset + job->constants[next].bytes.size;
        }
        if (size)
            PC_TRY(device->copy(device, stream, PC_TO_DEVICE, start->address, start->bytes.data, size));
    }
    return device->wait(device, stream);
}

static void load(pc_arena *scratch, void *user) {
    loading *job = user;
    pc_device *device = job->residence->device;
    job->scratch = scratch;
    job->places = PC_ARRAY(scratch, place, job->count);
    size_t total = 0;
    for (int i = 0; i < job->count; i++)
        total += round_up(job->constants[i].bytes.size, PC_ARENA_ALIGNMENT);
    if (device->page_bytes && total >= device->page_bytes)
        place_in_pages(job);
    else
        place_plainly(job, total);
    pc_stream *stream = NULL;
    pc_check(device->create_stream(device, &stream));
    pc_status status = upload(job, stream);
    device->destroy_stream(device, stream);
    pc_check(status);
}

pc_status pc_residence_create(pc_device *device, pc_resident *constants, int count, size_t *bytes,
                              pc_residence **residence) {
    pc_residence *r = *residence = pc_calloc(1, sizeof *r);
    if (!r)
        return pc_out_of_memory();
    r->device = device;
    r->shelf = &shelves[device->ordinal % MOST_DEVICES];
    loading job = {r, constants, count};
    /* Held throughout, so that engines which load at the same time share too. */
    pc_latch_take(&r->shelf->latch);
    pc_status status = pc_with_arena(load, &job);
    if (!status && job.own) {
        job.own->next = r->shelf->slabs;
        r->shelf->slabs = job.own;
    } else if (job.own && !job.own->views) {
        pc_arena_free(&job.own->arena);
    }
    pc_latch_free(&r->shelf->latch);
    *bytes = job.bytes;
    return status;
}

static void free_view(pc_residence *r, view *v) {
    slab *s = v->slab;
    if (v->base) {
        unmap_pieces(r->device, s, v->base, v->mapped, s->piece_count);
        r->device->unreserve(r->device, v->base, s->size);
    }
    for (int i = 0; i < s->piece_count; i++)
        release_piece(r->device, s, i, &v->mapped[i]);
    if (--s->views)
        return;
    for (slab **link = &r->shelf->slabs; *link; link = &(*link)->next) {
        if (*link == s) {
            *link = s->next;
            break;
        }
    }
    pc_arena_free(&s->arena);
}

void pc_residence_free(pc_residence *r) {
    if (!r)
        return;
    r->device->release(r->device, PC_MEMORY_DEVICE, r->plain);
    pc_latch_take(&r->shelf->latch);
    for (int i = 0; i < r->views.count; i++)
        free_view(r, r->views.items[i]);
    pc_latch_free(&r->shelf->latch);
    pc_arena_free(&r->arena);
    pc_free(r);
}

/* ---- Overwriting ---- */

void pc_will_overwrite(pc_residence *r, const void *address, size_t size) {
    for (int i = 0; i < r->views.count; i++) {
        view *v = r->views.items[i];
        size_t offset = (uintptr_t)address - (uintptr_t)v->base;
        if (offset < v->slab->size)
            want(v, offset, size);
    }
}

/* Takes the pieces that only this view maps out of the slab, and leaves the others wanted. */
static bool withdraw_pieces(pc_residence *r, view *v) {
    bool shares = false;
    pc_latch_take(&r->shelf->latch);
    for (int i = 0; i < v->slab->piece_count; i++) {
        if (v->wanted[i] && v->mapped[i]->maps == 1) {
            v->wanted[i] = false;
            v->slab->pieces[i] = v->slab->pieces[i] == v->mapped[i] ? NULL : v->slab->pieces[i];
        }
        shares |= v->wanted[i];
    }
    pc_latch_free(&r->shelf->latch);
    return shares;
}

static pc_status fill_spares(pc_device *device, pc_stream *stream, const view *v, char *base) {
    const slab *s = v->slab;
    PC_TRY(map_pieces(device, s, base, v->spare));
    pc_status status = NULL;
    for (int i = 0; i < s->piece_count && !status; i++) {
        size_t offset = (size_t)i * s->piece_size;
        if (v->spare[i])
            status = device->copy(device, stream, PC_WITHIN_DEVICE, base + offset, v->base + offset, piece_bytes(s, i));
    }
    status = pc_first_error(status, device->wait(device, stream));
    unmap_pieces(device, s, base, v->spare, s->piece_count);
    return status;
}

pc_status pc_copy_shared_pages(pc_residence *r, pc_stream *stream) {
    pc_device *device = r->device;
    for (int i = 0; i < r->views.count; i++) {
        view *v = r->views.items[i];
        if (!withdraw_pieces(r, v))
            continue;
        for (int j = 0; j < v->slab->piece_count; j++)
            if (v->wanted[j])
                PC_TRY(create_piece(device, piece_bytes(v->slab, j), &v->spare[j]));
        void *base = NULL;
        PC_TRY(device->reserve(device, v->slab->size, &base));
        pc_status status = fill_spares(device, stream, v, base);
        device->unreserve(device, base, v->slab->size);
        PC_TRY(status);
    }
    return NULL;
}

pc_status pc_take_copied_pages(pc_residence *r) {
    for (int i = 0; i < r->views.count; i++) {
        view *v = r->views.items[i];
        piece *replaced[MOST_PIECES];
        for (int j = 0; j < v->slab->piece_count; j++)
            replaced[j] = v->spare[j] ? v->mapped[j] : NULL;
        unmap_pieces(r->device, v->slab, v->base, replaced, v->slab->piece_count);
        pc_status status = map_pieces(r->device, v->slab, v->base, v->spare);
        if (status)
            return pc_first_error(map_pieces(r->device, v->slab, v->base, replaced), status);
        for (int j = 0; j < v->slab->piece_count; j++) {
            v->mapped[j] = v->spare[j] ? v->spare[j] : v->mapped[j];
            v->spare[j] = replaced[j];
        }
    }
    return NULL;
}

void pc_end_overwrite(pc_residence *r) {
    pc_latch_take(&r->shelf->latch);
    for (int i = 0; i < r->views.count; i++) {
        view *v = r->views.items[i];
        for (int j = 0; j < v->slab->piece_count; j++) {
            v->wanted[j] = false;
            release_piece(r->device, v->slab, j, &v->spare[j]);
        }
    }
    pc_latch_free(&r->shelf->latch);
}
