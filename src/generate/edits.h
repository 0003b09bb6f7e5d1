/* A request's penalties and biases, as changes to a few of its logits. */
#ifndef PC_GENERATE_EDITS_H
#define PC_GENERATE_EDITS_H

#include "generate/sequence.h"

/* As PC_IN_EDITED and PC_IN_EDITS. */
typedef struct pc_edits {
    int32_t (*places)[2];
    float (*numbers)[2];
    int count;
} pc_edits;

/* The most that pc_add_edits adds for the sequence. */
size_t pc_most_edits(const pc_sequence *sequence, int vocabulary);
/* `marks` has a zero for each token of the vocabulary, and is left so. */
void pc_add_edits(pc_edits *edits, const pc_sequence *sequence, int row, int32_t *marks);

#endif
