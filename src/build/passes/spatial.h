/* The passes for networks over images and volumes. docs/passes.md says what each one does. */
#ifndef PC_BUILD_PASSES_SPATIAL_H
#define PC_BUILD_PASSES_SPATIAL_H

#include "build/passes/maps.h"

void pc_fold_borders(pc_pass *pass);
void pc_find_hidden_infinities(pc_pass *pass);
void pc_separate_statistics(pc_pass *pass);
void pc_separate_resampling(pc_pass *pass);
void pc_store_shuffled(pc_pass *pass);
void pc_fold_upsampling(pc_pass *pass);
void pc_store_in_parts(pc_pass *pass);

#endif
