#ifndef PC_BACKEND_CUDA_TACTICS_RECURRENT_H
#define PC_BACKEND_CUDA_TACTICS_RECURRENT_H

#include "backend/cuda/codegen/writer.h"

/* The last of its tactics is general. */
void pc_offer_recurrent(pc_offer *offer);

#endif
