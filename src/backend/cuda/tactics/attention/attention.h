/* What the families of attention kernels share: a step's operands as rows, and its score as a range of keys and a
 * bias. */
#ifndef PC_BACKEND_CUDA_TACTICS_ATTENTION_ATTENTION_H
#define PC_BACKEND_CUDA_TACTICS_ATTENTION_ATTENTION_H

#include "backend/cuda/tactics/map/map.h"

enum { PC_ATTENTION_ROW_BYTES = 128 };

/* Element (row, i) is at start + row * row_stride + i * stride. */
typedef struct pc_rows {
    const char *name;
    pc_tensor *tensor;
    pc_expr start, row_stride, stride;
    int64_t width;
    bool vectors; /* each row is whole aligned vectors of 16 bytes */
} pc_rows;

/* As in kernels/attention_mask.cuh. */
typedef enum pc_mask_kind { PC_NO_BIAS, PC_BIAS_BY_KEY, PC_BIAS_BY_PAIR, PC_ANY_SCORE } pc_mask_kind;

typedef struct pc_mask {
    /* A query sees the keys from `first` up to `end`, both within the step's keys. The others' scores are -inf. */
    pc_expr first, end;
    pc_expr has_keys; /* by the step's own range; a query with none gives 0 */
    /* Of the keys that it sees. Unless the kind is PC_ANY_SCORE, this is `bias` where `slope` is 0, and otherwise
     * scale * ACC + bias. */
    pc_expr score;
    pc_mask_kind kind;
    double scale;
    pc_expr slope, bias;
} pc_mask;

typedef struct pc_flash {
    pc_offer *offer;
    const pc_step *step;
    pc_rows q, k, v;
    int element_bytes;
    int features; /* padded to what one instruction takes */
    pc_mask mask;
    int score_width; /* how many keys the score takes at once */
} pc_flash;

/* What a score of pairs loads for each key, where a kernel can have all of that at hand. Either may be NULL. */
typedef struct pc_score_terms {
    pc_expr pair; /* an element of `pairs`, whose rows are the queries */
    pc_expr key;  /* a float or a condition that does not depend on the query */
    pc_rows pairs;
} pc_score_terms;

/* terms.c */
pc_score_terms pc_find_score_terms(const pc_flash *f);
/* In place of pc_write_score: `score` takes the terms after the product, if there are any. */
void pc_write_score_terms(const pc_flash *f, pc_writer *w, const pc_score_terms *terms, int queries);

/* mask.c */
pc_mask pc_read_mask(const pc_attention *attention);
bool pc_is_ranged(const pc_flash *f);
/* The keys that estimates count on. A cache in pages is taken to hold a thousand for each sequence. */
pc_expr pc_likely_keys(const pc_flash *f);
/* As in pc_offer. */
pc_expr pc_idles_in_trials(const pc_flash *f);
/* The share of the pairs of queries and keys that are in range, as far as the host can tell. A PC_F64. */
pc_expr pc_share_in_range(const pc_flash *f, int tile_queries);
/* Whether the biases may differ by more than `least` and yet by less than `most`. */
bool pc_may_differ_by(const pc_mask *mask, double least, double most);
/* The definitions of kernels/attention_mask.cuh, but for the survey's, and the range. */
void pc_write_mask(const pc_flash *f, pc_writer *w);
/* Adds `bias` and `slope`, which take these variables. */
void pc_write_biases(const pc_flash *f, pc_writer *w, pc_signature signature);
/* The mask, and what kernels/attention_softmax.cuh needs to apply it. */
void pc_write_score(const pc_flash *f, pc_writer *w);
/* Whether a kernel may compute those before the previous one has ended. */
bool pc_has_early_ranges(const pc_flash *f);
bool pc_has_early_biases(const pc_flash *f);
/* No |scale * product| is greater, if the product is finite. */
double pc_sure_bound(const pc_flash *f);

/* operands.c. False if the kernels cannot take the step. */
bool pc_read_flash(pc_offer *offer, pc_flash *f);
/* `Element`, and the step's sizes. */
void pc_write_sizes(const pc_flash *f, pc_writer *w);
/* The pointer, strides and start, under the rows' name. */
void pc_write_rows(pc_writer *w, const pc_rows *rows);
/* Reads an offset as rows of `rows->width`. False if the copy engine cannot move them. */
bool pc_read_mappable_rows(pc_rows *rows, pc_tensor *tensor, pc_expr offset, int row_var, int var);
/* pc_write_rows, and their map for kernels/rows_map.cuh. It needs the origin that pc_write_maps adds. */
void pc_write_mapped_rows(const pc_flash *f, pc_writer *w, const pc_rows *rows, int box_rows);
/* Whether the copy engine can bring all three operands. */
bool pc_has_mappable_rows(const pc_flash *f);
/* Their maps for kernels/rows_map.cuh, with boxes of so many rows. */
void pc_write_maps(const pc_flash *f, pc_writer *w, pc_tactic *tactic, int queries, int keys);
/* If the step only stores rows of its results, adds them and their map as `y`. */
bool pc_write_mapped_results(const pc_flash *f, pc_writer *w, int queries);
/* The sizes, the three operands, `store`, and the definitions of kernels/attention_products.cuh for these tiles. */
void pc_write_tiles(const pc_flash *f, pc_writer *w, int queries, int keys, int channels);
/* The width of a tile of values: one that wgmma has. Wider heads are cut into slices. */
int pc_tile_channels(int64_t channels);
/* The bytes of a tile's row in shared memory. */
int pc_padded_row(const pc_flash *f, int width);
/* pc_fits_32_bits, but that a cache in pages may be larger: kernels count only its rows in 32 bits. */
pc_expr pc_flash_fits_32_bits(const pc_flash *f);

/* survey.c: the launch of kernels/attention_survey.cu, for a mask that may hide tiles which its range does not. */
typedef struct pc_survey {
    pc_expr runs; /* a host condition; NULL if there is no survey */
    bool by_batch, by_query, measures;
    pc_expr shares;
    pc_arg cells, strips, lengths;
    pc_expr microseconds;
} pc_survey;

/* Gives only whether it runs, its axes and whether it measures. */
pc_survey pc_find_survey(const pc_flash *f);
pc_survey pc_launch_survey(const pc_flash *f, pc_tactic *tactic, bool wide);
void pc_write_survey(const pc_survey *survey, pc_writer *w);

/* pipelined.c: the tactics of kernels/attention_hopper.cu. */
void pc_offer_pipelined(const pc_flash *f);

/* resident.c: those of kernels/attention_resident.cu. */
void pc_offer_resident(const pc_flash *f);

/* grouped.c: those of kernels/attention_grouped.cu. */
void pc_offer_grouped(const pc_flash *f);
/* Whether the step is for those alone. The tuner cannot know how full a cache will be, so there guards decide. */
pc_expr pc_is_decoding(const pc_flash *f);
/* Adds its launch for the short runs of a step with pages, and returns the most queries that they have; 0 for none. */
int pc_launch_short_runs(const pc_flash *f, pc_tactic *tactic);

/* appends.c: the maps before attention over a cache. This is a tactic for the last of them. */
void pc_offer_together(pc_offer *offer);

/* Those that kernels/attention_grouped.cu can take in. All zero stands for none. */
typedef struct pc_appends {
    int absorbs;
    pc_stores stores;    /* of each query's own key and value */
    const pc_step *copy; /* fills the caches first, with a launch that is empty where they stay in place; may be NULL */
} pc_appends;

pc_appends pc_find_appends(const pc_flash *f);
void pc_absorb_appends(const pc_flash *f, const pc_appends *appends, pc_tactic *tactic);
/* Adds `stage_query`, and perhaps `append` and `own_key`. */
void pc_write_appends(const pc_flash *f, pc_writer *w, const pc_appends *appends);

static inline pc_expr pc_real(pc_expr x, double factor) {
    return pc_mul(pc_cast(PC_F64, x), pc_number(x->pool, PC_F64, factor));
}

#endif
