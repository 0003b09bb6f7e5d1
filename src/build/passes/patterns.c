/* Finds the slips in the options that take patterns: one that matches nothing would be ignored in silence. */
#include "base/log.h"
#include "build/passes/pass.h"
#include "ops/table.h"

static const char *const STEP_NAMES = "operator type, node name or fused kind in the model";

/* NULL if the pattern matches one of `names`. */
static const char *complaint(pc_pass *pass, const char *pattern, const pc_strings *names, const char *what) {
    for (int i = 0; i < names->count; i++)
        if (pc_matches(pattern, names->items[i]))
            return NULL;
    const char *meant = pc_suggest(pattern, names->items, names->count);
    return pc_format(pass->arena, "'%s' matches no %s%s", pattern, what,
                     meant ? pc_format(pass->arena, "; did you mean '%s'?", meant) : "");
}

static void warn(const pc_pass *pass, const char *option, const char *text) {
    if (text)
        pc_log(pass->options->log_level, PRECAST_LOG_WARNING, "%s: %s", option, text);
}

static void add_label(pc_pass *pass, pc_step *step, void *user) {
    pc_strings *names = user;
    if (step->label)
        PC_PUSH(pass->arena, *names, step->label);
}

static pc_strings step_names(pc_pass *pass) {
    const pc_plan *plan = pass->plan;
    pc_strings names = {0};
    for (int i = 0; i < plan->nodes.count; i++)
        PC_PUSH(pass->arena, names, plan->nodes.items[i].op_type);
    pc_each_step(pass, add_label, &names);
    for (int i = 0; i < plan->nodes.count; i++)
        PC_PUSH(pass->arena, names, plan->nodes.items[i].name);
    return names;
}

/* One list of operator types may serve many models, so a type that this one lacks is no slip. */
static void check_step_patterns(pc_pass *pass, const char *option, const pc_strings *patterns,
                                const pc_strings *names) {
    for (int i = 0; i < patterns->count; i++)
        if (!pc_find_operator("", patterns->items[i]) && !pc_find_operator("com.microsoft", patterns->items[i]))
            warn(pass, option, complaint(pass, patterns->items[i], names, STEP_NAMES));
}

static void check_pass_patterns(pc_pass *pass, const pc_strings *patterns) {
    pc_strings names = {0};
    while (pc_pass_name(names.count)) {
        const char *name = pc_pass_name(names.count);
        PC_PUSH(pass->arena, names, name);
    }
    for (int i = 0; i < patterns->count; i++)
        warn(pass, "disable_passes", complaint(pass, patterns->items[i], &names, "pass that can be switched off"));
}

void pc_check_patterns(pc_pass *pass) {
    /* A later plan assumes less, and so may lack a fused kind that the first one has. */
    if (!pass->setup->is_first)
        return;
    const precast_options *options = pass->options;
    pc_strings names = step_names(pass);
    for (int i = 0; i < options->split_ops.count; i++) {
        const char *text = complaint(pass, options->split_ops.items[i], &names, STEP_NAMES);
        if (text)
            pc_fail(PRECAST_INVALID_ARGUMENT, "split_ops: %s", text);
    }
    check_pass_patterns(pass, &options->disable_passes);
    if (pass->setup->is_part)
        return;
    check_step_patterns(pass, "exclude_ops", &options->exclude_ops, &names);
    check_step_patterns(pass, "keep_fp32", &options->keep_fp32, &names);
    check_step_patterns(pass, "no_tf32", &options->no_tf32, &names);
}
