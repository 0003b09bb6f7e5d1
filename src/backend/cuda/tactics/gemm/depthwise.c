/* The tactics of kernels/depthwise.cu. What they do not take goes to the map family. */
#include "backend/cuda/tactics/gemm/gemm.h"

enum { THREADS = 128, MAX_SPAN = 48, MAX_WEIGHT_BYTES = 48 << 10 };

/* How many vectors of channels a block takes: the count that leaves the fewest threads idle. */
static int choose_lanes(int64_t vectors) {
    int best = 1;
    double best_use = 0;
    for (int lanes = vectors < 4 ? (int)vectors : 4; lanes <= 16; lanes++) {
        const int64_t blocks = (vectors + lanes - 1) / lanes;
        const int busy = THREADS / lanes * lanes;
        const double use = (double)vectors / (double)(blocks * lanes) * busy;
        if (use >= best_use)
            best = lanes, best_use = use;
    }
    return best;
}

static void offer_pixels(const pc_gemm *product, int pixels) {
    const pc_conv_axis *x = &product->axes[0];
    const int width = pc_store_width(product, 32);
    const int64_t vectors = product->columns->value.i / width, taps = product->depth->value.i;
    const int lanes = choose_lanes(vectors);
    if (taps > MAX_WEIGHT_BYTES / (4 * lanes * width) || x->stride > MAX_SPAN || x->dilation > MAX_SPAN ||
        (pixels - 1) * x->stride + (x->kernel->value.i - 1) * x->dilation >= MAX_SPAN)
        return;

    pc_tactic *tactic = pc_new_tactic(product->offer, "gemm.depthwise.%d", pixels);
    tactic->guard = pc_fits_32_bits(product->offer, product->offer->step);
    pc_writer *w = pc_start_with_epilogue(product, width, NULL, false);
    pc_write_define(w, "PIXELS", pixels);
    pc_write_define(w, "LANES", lanes);
    pc_write_define(w, "THREADS", THREADS);
    pc_write_define(w, "B_CONSTANT", product->b.tensor->storage == PC_CONSTANT);
    pc_write_product_sizes(w, product);
    pc_write_pointer(w, "a", product->a.tensor);
    pc_write_pointer(w, "b", product->b.tensor);

    const pc_expr lines =
        pc_mul(product->a.tensor->shape.dims[0], pc_mul(product->axes[1].output, product->axes[2].output));
    const pc_expr runs = pc_mul(lines, pc_ceil_divi(x->output, pixels));
    pc_write_dim(w, "runs", runs);
    pc_launch *launch = pc_writer_finish(w, tactic, "depthwise.cu", THREADS, 0);
    launch->grid[0] = pc_muli(pc_ceil_divi(pc_capacity(runs), THREADS / lanes), (vectors + lanes - 1) / lanes);
    launch->shared_bytes = (int)taps * lanes * width * 4;

    const double instructions = (double)taps * (pixels + 1.5) * (double)product->columns->value.i;
    const pc_expr arithmetic = pc_affine(runs, instructions / (1.5e5 * product->offer->target->multiprocessors), 0);
    const pc_expr memory = pc_affine(pc_mul(product->rows, product->columns), 2 * product->element_bytes / 2.5e6, 0);
    tactic->estimate = pc_affine(pc_max(arithmetic, memory), 1, 2 + 0.1 * pixels);
}

void pc_offer_depthwise(const pc_gemm *product) {
    if (!pc_is_const(product->depth) || !pc_is_const(product->columns) ||
        !pc_is_int(product->columns, product->offer->step->conv.groups))
        return;
    offer_pixels(product, 4);
    offer_pixels(product, 1);
}
