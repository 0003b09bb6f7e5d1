/* An engine's constants in its device's memory, where equal ones are held once for all engines of the process.
 *
 * Graphs and tensor maps hold the constants' addresses, so those never change. Instead each engine has addresses of
 * its own, and maps into them the pages on which an earlier engine has put the same bytes. Before it overwrites a page
 * that others map, it puts a copy in its place. */
#ifndef PC_RUN_LOAD_RESIDENCE_H
#define PC_RUN_LOAD_RESIDENCE_H

#include "backend/backend.h"

typedef struct pc_residence pc_residence;

typedef struct pc_resident {
    pc_bytes bytes;
    pc_hash hash;  /* of them */
    bool adjoins;  /* they follow those of the one before, after padding that may be read */
    void *address; /* the result; no two are equal unless they are empty */
} pc_resident;

/* Each constant is aligned as the arena is, and may be read that far past its end. `*bytes` is what they take. */
PC_MUST_USE pc_status pc_residence_create(pc_device *device, pc_resident *constants, int count, size_t *bytes,
                                          pc_residence **residence);
/* Accepts NULL. */
void pc_residence_free(pc_residence *residence);

/* Overwriting has four stages, of which none changes what a run reads. One thread at a time goes through them.
 * First, each range that is to change is announced. */
void pc_will_overwrite(pc_residence *residence, const void *address, size_t size);
/* Copies the pages that others map, beside the runs. */
PC_MUST_USE pc_status pc_copy_shared_pages(pc_residence *residence, pc_stream *stream);
/* Puts the copies in place, while nothing runs. The ranges may then be written. */
PC_MUST_USE pc_status pc_take_copied_pages(pc_residence *residence);
/* Ends it, however far it came. */
void pc_end_overwrite(pc_residence *residence);

#endif
