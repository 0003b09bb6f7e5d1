#include "generate/edits.h"

enum { FACTOR, TERM };

size_t pc_most_edits(const pc_sequence *sequence, int vocabulary) {
    size_t mentions = (size_t)sequence->length + sequence->request.bias_count;
    return pc_sequence_edits_logits(sequence) ? PC_MIN(mentions, (size_t)vocabulary) : 0;
}

/* A token's mark is 1 + the position of its edit. */
static float *edit_of(pc_edits *edits, int row, int32_t token, int32_t *marks) {
    if (!marks[token]) {
        edits->places[edits->count][0] = row;
        edits->places[edits->count][1] = token;
        edits->numbers[edits->count][FACTOR] = 1;
        edits->numbers[edits->count][TERM] = 0;
        marks[token] = ++edits->count;
    }
    return edits->numbers[marks[token] - 1];
}

/* The penalties for presence and frequency count the generated tokens, and that for repetition the prompt's too. */
void pc_add_edits(pc_edits *edits, const pc_sequence *sequence, int row, int32_t *marks) {
    if (!pc_sequence_edits_logits(sequence))
        return;
    const precast_request *r = &sequence->request;
    int first = edits->count;
    for (int i = (int)r->prompt_length; i < sequence->length; i++) {
        float penalty = r->frequency_penalty + (marks[sequence->tokens[i]] ? 0 : r->presence_penalty);
        edit_of(edits, row, sequence->tokens[i], marks)[TERM] -= penalty;
    }
    for (int i = 0; r->repetition_penalty != 1 && i < sequence->length; i++)
        edit_of(edits, row, sequence->tokens[i], marks)[FACTOR] = r->repetition_penalty;
    for (size_t i = 0; i < r->bias_count; i++)
        edit_of(edits, row, r->biased_tokens[i], marks)[TERM] += r->biases[i];
    for (int i = first; i < edits->count; i++)
        marks[edits->places[i][1]] = 0;
}
