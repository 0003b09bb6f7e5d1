/* Where a model is built for and where an engine runs, from the options and the machine. */
#ifndef PC_RESOLVE_DESTINATION_H
#define PC_RESOLVE_DESTINATION_H

#include "backend/backend.h"
#include "options/options.h"

typedef struct pc_destination {
    const char *target; /* "cpu", "mirror" or an architecture */
    pc_device *device;  /* NULL for the CPU, and for a target that is not here */
    bool can_time;      /* `device` is a GPU, and the options leave time for tuning */
} pc_destination;

bool pc_is_gpu_target(const char *target);
/* With `must_run`, a target that this machine cannot run is an error. */
PC_MUST_USE pc_status pc_choose_destination(const precast_options *options, bool must_run, pc_destination *destination);
/* The device that runs an engine for `target`; NULL for the CPU. The error says why none here does. */
PC_MUST_USE pc_status pc_device_for(const precast_options *options, const char *target, bool ptx, pc_device **device);

#endif
