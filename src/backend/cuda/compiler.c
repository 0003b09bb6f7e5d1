/* The architectures, and which families of kernels a step is offered to. */
#include "backend/compiler.h"

#include <string.h>

#include "backend/cuda/writer.h"

static const pc_target targets[] = {
    {"sm_80", 80, 163 * 1024, 108},
    {"sm_86", 86, 99 * 1024, 82},
    {"sm_87", 87, 163 * 1024, 16},
    {"sm_89", 89, 99 * 1024, 128},
    {"sm_90a", 90, 227 * 1024, 132, .hopper = true, .dependent_launch = true},
    {"sm_100", 100, 227 * 1024, 148, .dependent_launch = true},
    {"sm_120", 120, 99 * 1024, 170, .dependent_launch = true},
};

pc_status pc_target_find(const char *name, bool ptx, pc_target *target) {
    const char *wanted = strcmp(name, "sm_90") == 0 ? "sm_90a" : name;
    for (int i = 0; i < PC_COUNT(targets); i++) {
        if (strcmp(wanted, targets[i].name) == 0) {
            *target = targets[i];
            target->ptx = ptx;
            return NULL;
        }
    }
    return pc_error(PRECAST_INVALID_ARGUMENT,
                    "unknown target \"%s\": the targets are sm_80, sm_86, sm_87, sm_89, sm_90a, sm_100 and sm_120",
                    name);
}

#pragma weak pc_offer_attention
#define IF_PRESENT(family) (family ? family(offer) : (void)0)

static void offer_families(pc_offer *offer) {
    switch (offer->step->kind) {
    case PC_STEP_MAP:
        pc_offer_map(offer, offer->step, false);
        break;
    case PC_STEP_MATMUL:
    case PC_STEP_CONV:
        if (offer->step->kind == PC_STEP_MATMUL)
            pc_offer_matvec(offer);
        pc_offer_gemm(offer);
        break;
    case PC_STEP_ATTENTION:
        pc_offer_decode(offer);
        IF_PRESENT(pc_offer_attention);
        break;
    case PC_STEP_SCATTER:
        pc_offer_scatter(offer);
        break;
    case PC_STEP_SCAN:
        pc_offer_scan(offer);
        break;
    case PC_STEP_SORT:
        pc_offer_sort(offer);
        break;
    case PC_STEP_COMPACT:
        pc_offer_compact(offer);
        break;
    case PC_STEP_NMS:
        pc_offer_nms(offer);
        break;
    default:
        pc_fail(PRECAST_INTERNAL, "a %s step has no kernel", pc_step_kind_name(offer->step->kind));
    }
}

static bool is_general(const pc_tactic *tactic) {
    return pc_is_int(tactic->guard, 1) && !tactic->absorbs;
}

void pc_offer_tactics(pc_offer *offer) {
    offer_families(offer);
    pc_tactics all = offer->tactics;
    pc_tactic *general = NULL;
    for (int i = 0; i < all.count; i++)
        general = is_general(all.items[i]) ? all.items[i] : general;
    offer->tactics.count = 0;
    for (int i = 0; i < all.count; i++)
        if (all.items[i] != general && !pc_is_int(all.items[i]->guard, 0))
            offer->tactics.items[offer->tactics.count++] = all.items[i];
    if (general)
        offer->tactics.items[offer->tactics.count++] = general;
    else
        pc_offer_map(offer, pc_step_as_map(offer->plan, offer->step), offer->tactics.count > 0);
}
