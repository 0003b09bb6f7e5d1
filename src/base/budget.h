/* A bound on the bytes that some work holds at one time. A NULL budget has no bound. */
#ifndef PC_BASE_BUDGET_H
#define PC_BASE_BUDGET_H

#include "base/status.h"

typedef struct pc_budget pc_budget;

PC_MUST_USE pc_status pc_budget_open(size_t limit, pc_budget **budget);
/* The budget lasts until all that was taken has been given back, so a result may outlive its work. */
void pc_budget_close(pc_budget *budget);

/* The new limit may be below what is held. */
void pc_budget_set_limit(pc_budget *budget, size_t limit);
size_t pc_budget_held(const pc_budget *budget);

/* False if the bytes do not fit. Only the thread that opened the budget takes from it. */
bool pc_budget_take(pc_budget *budget, size_t bytes);
/* Any thread may give back. */
void pc_budget_give(pc_budget *budget, size_t bytes);
/* The bytes that would have been held at the last refusal; 0 if there was none since the limit was set. */
size_t pc_budget_wanted(const pc_budget *budget);

#endif
