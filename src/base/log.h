/* The log: the only way in which the library prints. */
#ifndef PC_BASE_LOG_H
#define PC_BASE_LOG_H

#include "base/status.h"

/* A threshold that follows precast_set_log_level. */
#define PC_LOG_DEFAULT (-1)

/* `threshold` is the `log_level` option in force, or PC_LOG_DEFAULT. */
bool pc_log_enabled(int threshold, precast_log_level level);
void pc_log(int threshold, precast_log_level level, const char *format, ...) PC_PRINTF(3, 4);

#endif
