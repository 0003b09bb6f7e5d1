/* TensorRT's plugin that exports of detectors carry. */
#include <math.h>

#include "ops/common.h"

/* Of an image's pairs of a box and a class, only the best take part, as in TensorRT. */
#define MOST_CANDIDATES 4096

typedef struct detector {
    pc_lower *l;
    pc_tensor *boxes, *anchors;
    pc_expr classes;
    bool centred; /* boxes and anchors are a centre and a size, not two corners */
} detector;

/* [images, boxes * classes], with -inf for a pair that cannot be a detection. */
static pc_tensor *emit_candidates(const detector *d, const pc_tensor *scores) {
    pc_lower *l = d->l;
    double threshold = pc_attr_float(l, "score_threshold", 0);
    if (pc_attr_int(l, "score_activation", 0))
        threshold = threshold <= 0 ? -INFINITY : threshold >= 1 ? INFINITY : log(threshold / (1 - threshold));
    pc_shape shape = PC_SHAPE(scores->shape.dims[0], pc_mul(scores->shape.dims[1], d->classes));
    pc_index i = pc_vars(&shape);
    pc_expr label = pc_mod(i.at[1], d->classes);
    pc_expr score = pc_cast(PC_F32, pc_at(l, scores, PC_INDEX(i.at[0], pc_div(i.at[1], d->classes), label)));
    pc_expr counts = pc_and(pc_le(pc_like(score, threshold), score),
                            pc_ne(label, pc_int(l->pool, pc_attr_int(l, "background_class", -1))));
    return pc_emit_map(l, PRECAST_FLOAT32, &shape, pc_select(counts, score, pc_like(score, -INFINITY)));
}

/* One axis of a box: its two ends, or its centre and size. */
typedef struct extent {
    pc_expr first, second;
} extent;

static extent read_extent(pc_lower *l, const pc_tensor *boxes, pc_index at, pc_expr axis) {
    int last = boxes->shape.rank - 1;
    at.at[last] = axis;
    pc_expr first = pc_cast(PC_F32, pc_at(l, boxes, at));
    at.at[last] = pc_addi(axis, 2);
    return (extent){first, pc_cast(PC_F32, pc_at(l, boxes, at))};
}

static extent in_order(extent e) {
    return (extent){pc_min(e.first, e.second), pc_max(e.first, e.second)};
}

/* An index along an axis that may have the size 1 instead. */
static pc_expr or_shared(pc_expr index, pc_expr size) {
    return pc_min(index, pc_addi(size, -1));
}

/* The ends of a candidate's box along an axis. */
static extent ends_of(const detector *d, pc_expr image, pc_expr candidate, pc_expr axis) {
    pc_index at = PC_INDEX(image, pc_div(candidate, d->classes));
    if (d->boxes->shape.rank == 4)
        at.at[2] = or_shared(pc_mod(candidate, d->classes), d->boxes->shape.dims[2]);
    extent e = read_extent(d->l, d->boxes, at, axis);
    if (d->anchors) {
        at.at[0] = or_shared(image, d->anchors->shape.dims[0]);
        extent anchor = read_extent(d->l, d->anchors, at, axis);
        if (d->centred) {
            e = (extent){pc_add(pc_mul(e.first, anchor.second), anchor.first),
                         pc_mul(anchor.second, pc_unary(PC_EXP, e.second))};
        } else {
            e = in_order(e), anchor = in_order(anchor);
            e = (extent){pc_add(e.first, anchor.first), pc_add(e.second, anchor.second)};
        }
    }
    pc_expr half = pc_scaled(e.second, 0.5);
    return d->centred ? (extent){pc_sub(e.first, half), pc_add(e.first, half)} : e;
}

/* [images, count, 4]: the corners of the candidates that `order` lists. */
static pc_tensor *emit_corners(const detector *d, const pc_tensor *order, bool ordered) {
    pc_lower *l = d->l;
    pc_shape shape = PC_SHAPE(order->shape.dims[0], order->shape.dims[1], pc_int(l->pool, 4));
    pc_index i = pc_vars(&shape);
    extent e = ends_of(d, i.at[0], pc_at(l, order, i), pc_modi(i.at[2], 2));
    e = ordered ? in_order(e) : e;
    return pc_emit_map(l, PRECAST_FLOAT32, &shape, pc_select(pc_lt(i.at[2], pc_int(l->pool, 2)), e.first, e.second));
}

static void require_shared_or(pc_lower *l, pc_expr size, pc_expr full, const char *message) {
    pc_require_that(l, pc_or(pc_eq(size, pc_like(size, 1)), pc_eq(size, full)), message, size, full);
}

static detector read_detector(pc_lower *l, const pc_tensor *scores) {
    const pc_expr *dims = scores->shape.dims;
    pc_expr four = pc_int(l->pool, 4);
    detector d = {l, pc_with_rank(l, pc_float_input(l, 0), 3, 4, "the boxes"),
                  pc_with_rank(l, pc_optional_numeric(l, 2), 3, 3, "the anchors"), dims[2],
                  pc_attr_int(l, "box_coding", 0) != 0};
    if (d.boxes->shape.rank == 4) {
        require_shared_or(l, d.boxes->shape.dims[2], d.classes, "the boxes are for {} classes, but the scores for {}");
        pc_with_shape(l, d.boxes, PC_SHAPE(dims[0], dims[1], d.boxes->shape.dims[2], four), "the boxes");
    } else {
        pc_with_shape(l, d.boxes, PC_SHAPE(dims[0], dims[1], four), "the boxes");
    }
    if (d.anchors) {
        require_shared_or(l, d.anchors->shape.dims[0], dims[0], "the anchors are for {} images, but the scores for {}");
        pc_with_shape(l, d.anchors, PC_SHAPE(d.anchors->shape.dims[0], dims[1], four), "the anchors");
    }
    return d;
}

/* int32 [images, count]: 1 for each of the ranked candidates that is kept. */
static pc_tensor *emit_kept(const detector *d, const pc_tensor *ranked, const pc_tensor *order, int64_t most) {
    pc_lower *l = d->l;
    pc_shape one = PC_SHAPE(pc_int(l->pool, 1));
    pc_index i = pc_vars(&order->shape);
    pc_expr k = pc_reduce_var(order->shape.dims[1]), score = pc_at(l, ranked, PC_INDEX(i.at[0], k));
    pc_expr count = pc_reduce(PC_ADD, k, pc_cast(PC_INT, pc_lt(pc_like(score, -INFINITY), score)));
    /* Here an overlap of exactly the threshold suppresses. */
    float overlap = nextafterf(pc_attr_float(l, "iou_threshold", 0.5F), -INFINITY);
    pc_tensor *labels = pc_attr_int(l, "class_agnostic", 0)
                            ? NULL
                            : pc_emit_map(l, PRECAST_INT32, &order->shape, pc_mod(pc_at(l, order, i), d->classes));
    pc_tensor *corners = emit_corners(d, order, true);
    pc_tensor *counts = pc_emit_map(l, PRECAST_INT64, &PC_SHAPE(order->shape.dims[0]), count);
    pc_tensor *kept = pc_emit_nms(l, corners, counts, pc_constant(l, PRECAST_INT64, &one, &most),
                                  pc_constant(l, PRECAST_FLOAT32, &one, &overlap), labels);
    return pc_emit_cast(l, kept, PRECAST_INT32);
}

/* Every size follows from the inputs' shapes, so the host waits for nothing. */
static void lower_efficient_nms(pc_lower *l) {
    pc_tensor *scores = pc_with_rank(l, pc_float_input(l, 1), 3, 3, "the scores");
    detector d = read_detector(l, scores);
    pc_tensor *candidates = emit_candidates(&d, scores);
    int64_t most = pc_attr_count(l, "max_output_boxes", 100);
    pc_expr images = scores->shape.dims[0], count = pc_min(candidates->shape.dims[1], pc_int(l->pool, MOST_CANDIDATES));
    pc_tensor *order = pc_emit_sort(l, candidates, 1, count, true);
    pc_index i = pc_vars(&order->shape);
    pc_tensor *ranked =
        pc_emit_map(l, PRECAST_FLOAT32, &order->shape, pc_at(l, candidates, PC_INDEX(i.at[0], pc_at(l, order, i))));
    pc_tensor *kept = emit_kept(&d, ranked, order, most);

    pc_shape counted = PC_SHAPE(images, pc_int(l->pool, 1));
    pc_expr k = pc_reduce_var(count);
    pc_tensor *found =
        pc_emit_map(l, PRECAST_INT32, &counted, pc_reduce(PC_ADD, k, pc_at(l, kept, PC_INDEX(i.at[0], k))));
    /* The sort is stable, so it brings the kept ones to the front, best first. The rest of each output is zeros. */
    pc_tensor *places = pc_emit_sort(l, kept, 1, pc_min(count, pc_int(l->pool, most)), true);
    pc_shape listed = PC_SHAPE(images, pc_int(l->pool, most)),
             boxed = PC_SHAPE(images, listed.dims[1], pc_int(l->pool, 4));
    i = pc_vars(&boxed);
    pc_expr is_found = pc_lt(i.at[1], pc_at(l, found, PC_INDEX(i.at[0], pc_int(l->pool, 0))));
    pc_index from = PC_INDEX(i.at[0], pc_at_if(l, places, i, is_found), i.at[2]);
    pc_expr score = pc_at_if(l, ranked, from, is_found);
    if (pc_attr_int(l, "score_activation", 0))
        score = pc_select(is_found, pc_sigmoid(score), pc_like(score, 0));
    pc_expr corner = pc_at_if(l, emit_corners(&d, order, false), from, is_found);
    pc_output(l, 0, found);
    pc_output(l, 1, pc_emit_map(l, d.boxes->dtype, &boxed, pc_cast(pc_class_of(d.boxes->dtype), corner)));
    pc_output(l, 2, pc_emit_map(l, scores->dtype, &listed, pc_cast(pc_class_of(scores->dtype), score)));
    pc_output(l, 3, pc_emit_map(l, PRECAST_INT32, &listed, pc_mod(pc_at_if(l, order, from, is_found), d.classes)));
}

/* TensorRT finds a plugin by its name alone, so exporters differ on the domain. */
const pc_operator pc_tensorrt_operators[] = {
    {"EfficientNMS_TRT", lower_efficient_nms,
     .note = "TensorRT's plugin. The best 4,096 candidates of an image take part."},
    {"EfficientNMS_TRT", lower_efficient_nms, 0, "TRT"},
    {"EfficientNMS_TRT", lower_efficient_nms, 0, "trt"},
    {"EfficientNMS_TRT", lower_efficient_nms, 0, "trt.plugins"},
    {0},
};
