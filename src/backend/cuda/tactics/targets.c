/* The architectures. */
#include "backend/compiler.h"

#include <stdlib.h>
#include <string.h>

static const pc_target targets[] = {
    {"sm_80", 80, 163 * 1024, 108},
    {"sm_86", 86, 99 * 1024, 82},
    {"sm_87", 87, 163 * 1024, 16},
    {"sm_89", 89, 99 * 1024, 128},
    {"sm_90a", 90, 227 * 1024, 132, .hopper = true, .dependent_launch = true},
    {"sm_100", 100, 227 * 1024, 148, .dependent_launch = true},
    {"sm_103", 103, 227 * 1024, 148, .dependent_launch = true},
    {"sm_110", 110, 227 * 1024, 20, .dependent_launch = true},
    {"sm_120", 120, 99 * 1024, 170, .dependent_launch = true},
    {"sm_121", 121, 99 * 1024, 48, .dependent_launch = true},
};

/* The number in a name such as "sm_130"; 0 for any other name. */
static int architecture_in(const char *name) {
    bool fits = strlen(name) == 6 && !strncmp(name, "sm_", 3) && strspn(name + 3, "0123456789") == 3;
    return fits ? (int)strtol(name + 3, NULL, 10) : 0;
}

pc_status pc_target_find(const char *name, bool ptx, pc_target *target) {
    const char *wanted = strcmp(name, "sm_90") == 0 ? "sm_90a" : name;
    for (int i = 0; i < PC_COUNT(targets); i++) {
        if (strcmp(wanted, targets[i].name) == 0) {
            *target = targets[i];
            target->ptx = ptx;
            return NULL;
        }
    }
    int architecture = architecture_in(name);
    if (architecture < 100)
        return pc_error(
            PRECAST_INVALID_ARGUMENT,
            "unknown target \"%s\": the targets are sm_80, sm_86, sm_87, sm_89, sm_90a, and sm_100 or later", name);
    *target = (pc_target){name, architecture, 99 * 1024, 148, .dependent_launch = true, .ptx = ptx};
    return NULL;
}

/* A cluster lies within one group of multiprocessors. An H100 has groups of 16 and 18, and so uses 120 of its 132 for
 * clusters of four, and 112 for those of eight. */
int pc_cluster_room(const pc_target *target, int cluster) {
    const int usable = target->multiprocessors * (cluster > 4 ? 112 : cluster > 2 ? 120 : 132) / 132;
    return PC_MAX(usable, 1);
}

int pc_blocks_that_fit(const pc_target *target, int shared_bytes) {
    return (target->shared_bytes + PC_RESERVED_SHARED_BYTES) / (shared_bytes + PC_RESERVED_SHARED_BYTES);
}
