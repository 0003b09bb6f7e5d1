/* The public functions that start and stop the capture of a process. */
#include "capture/capture.h"

precast_status *precast_capture_start(const precast_options *options) {
    if (!options || !options->capture)
        return pc_error(PRECAST_INVALID_ARGUMENT, "the capture option must name a folder");
    return pc_capture_set_session(options);
}

void precast_capture_stop(void) {
    precast_status_free(pc_capture_set_session(NULL));
}
