/* The report as one page that needs nothing else. It has no script, and its policy forbids any. */
#include <string.h>

#include "explain/report.h"

static const char HEAD[] =
    "<!doctype html>\n<html lang=\"en\"><head><meta charset=\"utf-8\">\n"
    "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">\n"
    "<meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n<title>Precast engine</title>\n<style>\n"
    ":root { color-scheme: light dark; --graph: #2f9e63; --direct: #3b82d6; --cpu: #e08a1e; --host: #9468d1;\n"
    "  --line: #8884; --soft: #888; }\n"
    "body { font: 14px/1.45 system-ui, sans-serif; max-width: 76rem; margin: 2rem auto; padding: 0 1rem; }\n"
    "h1 { font-size: 1.5rem; margin: 0; overflow-wrap: anywhere; } h2 { font-size: 1.15rem; margin: 2rem 0 .3rem; }\n"
    ".graph { --c: var(--graph); } .direct { --c: var(--direct); } .cpu { --c: var(--cpu); } .host { --c: var(--host); "
    "}\n"
    ".key span { border-left: 12px solid var(--c); padding: 0 1rem 0 .4rem; }\n"
    ".strip { display: flex; gap: 2px; height: 2rem; margin: .6rem 0 1rem; }\n"
    ".strip a { background: var(--c); min-width: 3px; flex-basis: 0; border-radius: 2px; }\n"
    "details { border-left: 4px solid var(--c); margin: .3rem 0; padding: .15rem 0 .15rem .7rem; }\n"
    "summary { cursor: pointer; } small, .soft { color: var(--soft); }\n"
    "table { border-collapse: collapse; width: 100%; table-layout: fixed; margin: .4rem 0; }\n"
    "th { text-align: left; color: var(--soft); font-weight: 500; } th:first-child { width: 7rem; }\n"
    "th:last-child { width: 8rem; }\n"
    "td, th { border-bottom: 1px solid var(--line); padding: .25rem .5rem; vertical-align: top; overflow-wrap: "
    "anywhere; }\n"
    ".bar { height: 4px; background: var(--c); border-radius: 2px; }\n"
    ".charts { display: flex; flex-wrap: wrap; gap: 1.5rem; } figure { margin: 0; }\n"
    ".chart { display: flex; align-items: end; gap: 3px; height: 6.5rem; }\n"
    ".chart div { min-width: 2rem; text-align: center; font-size: 11px; }\n"
    ".chart i { display: block; background: var(--direct); min-height: 1px; }\n"
    "</style></head><body>\n";

typedef struct page {
    pc_text *text;
    size_t plan;
    double longest; /* of the steps' times; 0 without a profile */
} page;

/* Everything that comes from a model passes through here. */
static const char *escaped(const page *p, const char *raw) {
    pc_text text = {.arena = p->text->arena};
    for (const char *c = raw; *c; c++) {
        if (strchr("&<>\"'", *c))
            pc_print(&text, "&#%d;", *c);
        else
            pc_append(&text, c, 1);
    }
    return pc_text_string(&text);
}

static const char *field(const page *p, const json_t *object, const char *key) {
    return escaped(p, pc_json_string(object, key));
}

static long long integer(const json_t *object, const char *key) {
    return json_integer_value(pc_member(object, key));
}

/* ---- Segments ---- */

static const char *class_of(const json_t *segment) {
    if (!json_is_true(pc_member(segment, "kernels")))
        return "host";
    if (!strcmp(pc_json_string(segment, "place"), "host"))
        return "cpu";
    return json_is_true(pc_member(segment, "graph")) ? "graph" : "direct";
}

static bool is_check(const json_t *segment) {
    return !strcmp(pc_json_string(json_array_get(pc_member(segment, "steps"), 0), "kind"), "require");
}

/* Adds up the times in a segment, nested ones included, and notes the longest. */
static double time_of(page *p, const json_t *segment) {
    const json_t *steps = pc_member(segment, "steps");
    double total = 0;
    for (size_t i = 0; i < json_array_size(steps); i++) {
        const json_t *step = json_array_get(steps, i), *blocks = pc_member(step, "blocks");
        double own = json_number_value(pc_member(step, "microseconds"));
        p->longest = PC_MAX(p->longest, own);
        total += own;
        for (size_t j = 0; j < json_array_size(blocks); j++) {
            const json_t *segments = pc_member(json_array_get(blocks, j), "segments");
            for (size_t k = 0; k < json_array_size(segments); k++)
                total += time_of(p, json_array_get(segments, k));
        }
    }
    return total;
}

static void print_segments(page *p, const json_t *segments);

static void print_step(page *p, const json_t *step) {
    pc_arena *arena = p->text->arena;
    const json_t *nodes = pc_member(step, "nodes"), *tactics = pc_member(step, "tactics");
    pc_print(p->text, "<tr><td><b>%s</b></td><td>%s<br><small>%s</small></td><td>%s</td><td>", field(p, step, "label"),
             escaped(p, pc_report_operators(arena, step)),
             field(p, json_array_get(nodes, json_array_size(nodes) - 1), "name"),
             escaped(p, pc_report_outputs(arena, step)));
    if (json_array_size(pc_member(step, "operands")))
        pc_print(p->text, "<div>%s</div>", escaped(p, pc_report_operands(arena, step)));
    for (size_t i = 0; i < json_array_size(tactics); i++)
        pc_print(p->text, "<div title=\"%s\">%s</div>", field(p, json_array_get(tactics, i), "when"),
                 field(p, json_array_get(tactics, i), "name"));
    if (!json_array_size(tactics))
        pc_print(p->text, "<span class=\"soft\">%s</span>", field(p, step, "place_reason"));
    pc_print(p->text, "</td><td>");
    double time = json_number_value(pc_member(step, "microseconds"));
    if (time > 0)
        pc_print(p->text, "%.1f &micro;s<div class=\"bar\" style=\"width: %.0f%%\"></div>", time,
                 100 * time / p->longest);
    pc_print(p->text, "</td></tr>\n");
    const json_t *blocks = pc_member(step, "blocks");
    for (size_t i = 0; i < json_array_size(blocks); i++) {
        pc_print(p->text, "<tr><td>%s</td><td colspan=\"4\">\n", field(p, json_array_get(blocks, i), "name"));
        print_segments(p, pc_member(json_array_get(blocks, i), "segments"));
        pc_print(p->text, "</td></tr>\n");
    }
}

static void print_segments(page *p, const json_t *segments) {
    for (size_t i = 0; i < json_array_size(segments); i++) {
        const json_t *segment = json_array_get(segments, i), *steps = pc_member(segment, "steps");
        if (is_check(segment))
            continue;
        bool kernels = json_is_true(pc_member(segment, "kernels"));
        pc_print(p->text, "<details class=\"%s\" id=\"s%zu-%lld\"%s><summary><b>Segment %lld</b>: %s",
                 class_of(segment), p->plan, integer(segment, "number"), kernels && !p->plan ? " open" : "",
                 integer(segment, "number"), field(p, segment, "cause"));
        if (kernels)
            pc_print(p->text, " <small>&middot; %zu step%s &middot; %s</small>", json_array_size(steps),
                     json_array_size(steps) == 1 ? "" : "s",
                     pc_format_bytes(p->text->arena, json_number_value(pc_member(segment, "working_bytes"))));
        pc_print(p->text,
                 "</summary>\n<table><tr><th>step</th><th>nodes</th><th>writes</th><th>tactics or placement</th>"
                 "<th>time</th></tr>\n");
        for (size_t j = 0; j < json_array_size(steps); j++)
            print_step(p, json_array_get(steps, j));
        pc_print(p->text, "</table></details>\n");
    }
}

/* The segments side by side, as wide as their times, or without a profile as their counts of steps. */
static void print_strip(page *p, const json_t *segments) {
    p->longest = 0;
    for (size_t i = 0; i < json_array_size(segments); i++)
        time_of(p, json_array_get(segments, i));
    pc_print(p->text, "<div class=\"strip\">");
    for (size_t i = 0; i < json_array_size(segments); i++) {
        const json_t *segment = json_array_get(segments, i);
        double width = p->longest > 0 ? time_of(p, segment) : (double)json_array_size(pc_member(segment, "steps"));
        if (!is_check(segment))
            pc_print(p->text, "<a class=\"%s\" style=\"flex-grow: %.0f\" href=\"#s%zu-%lld\" title=\"%s\"></a>",
                     class_of(segment), 10 * width + 1, p->plan, integer(segment, "number"),
                     field(p, segment, "cause"));
    }
    pc_print(p->text, "</div>\n");
}

/* ---- Shapes ---- */

static void print_histogram(const page *p, const char *caption, const json_t *histogram) {
    const json_t *up_to = pc_member(histogram, "up_to"), *seen = pc_member(histogram, "seen");
    double most = 1;
    for (size_t i = 0; i < json_array_size(seen); i++)
        most = PC_MAX(most, json_number_value(json_array_get(seen, i)));
    pc_print(p->text, "<figure><div class=\"chart\">");
    for (size_t i = 0; i < json_array_size(seen); i++) {
        double runs = json_number_value(json_array_get(seen, i));
        pc_print(p->text, "<div>%.0f<i style=\"height: %.0fpx\"></i>&le;%.0f</div>", runs, 64 * runs / most,
                 json_number_value(json_array_get(up_to, i)));
    }
    pc_print(p->text, "</div><figcaption>%s</figcaption></figure>\n", caption);
}

static void print_ranges(const page *p, const json_t *ranges) {
    if (!integer(ranges, "runs"))
        return;
    pc_print(p->text, "<h2>Sizes in %lld recorded runs</h2>\n<div class=\"charts\">\n", integer(ranges, "runs"));
    const json_t *tensors = pc_member(ranges, "tensors"), *counts = pc_member(ranges, "counts");
    for (size_t i = 0; i < json_array_size(tensors); i++) {
        const json_t *tensor = json_array_get(tensors, i), *axes = pc_member(tensor, "histograms");
        const json_t *least = pc_member(pc_member(tensor, "shape"), "min"),
                     *most = pc_member(pc_member(tensor, "shape"), "max");
        for (size_t axis = 0; axis < json_array_size(axes); axis++)
            if (!json_equal(json_array_get(least, axis), json_array_get(most, axis)))
                print_histogram(p, pc_format(p->text->arena, "%s, axis %zu", field(p, tensor, "name"), axis),
                                json_array_get(axes, axis));
    }
    for (size_t i = 0; i < json_array_size(counts); i++)
        print_histogram(p, field(p, json_array_get(counts, i), "name"),
                        pc_member(json_array_get(counts, i), "histogram"));
    pc_print(p->text, "</div>\n");
}

void pc_report_html(pc_text *text, const json_t *report) {
    page p = {.text = text};
    const char *model = field(&p, report, "model");
    pc_print(text, "%s<h1>%s</h1>\n<p>An engine for %s: %lld nodes, %s of weights, %lld compiled kernels.", HEAD,
             *model ? model : "Precast engine", field(&p, report, "target"), integer(report, "nodes"),
             pc_format_bytes(text->arena, json_number_value(pc_member(report, "weight_bytes"))),
             integer(report, "kernels"));
    if (json_is_number(pc_member(report, "microseconds")))
        pc_print(text, " Its steps took %.0f &micro;s in all.", json_number_value(pc_member(report, "microseconds")));
    if (json_is_false(pc_member(report, "loads")))
        pc_print(text, " <b>It will not load on this machine:</b> %s", field(&p, report, "reason"));
    pc_print(text,
             "</p>\n<p class=\"key\"><span class=\"graph\">device, as a graph</span><span class=\"direct\">device, "
             "launched directly</span><span class=\"cpu\">CPU</span><span class=\"host\">the host acts</span></p>\n");
    print_ranges(&p, pc_member(report, "ranges"));
    const json_t *plans = pc_member(report, "plans");
    for (; p.plan < json_array_size(plans); p.plan++) {
        const json_t *plan = json_array_get(plans, p.plan);
        const json_t *next = json_array_get(plans, p.plan + 1);
        const char *serves = json_is_true(pc_member(plan, "wide")) ? "any request once float16 has overflowed"
                             : next && !json_is_true(pc_member(next, "wide")) ? "likely requests"
                             : p.plan                                         ? "any other request"
                                                                              : "any request";
        pc_print(text, "<h2>Plan %zu, for %s</h2>\n<div class=\"soft\">%s</div><div>%s</div>\n", p.plan + 1, serves,
                 field(&p, plan, "assumption"), escaped(&p, pc_report_totals(text->arena, plan)));
        print_strip(&p, pc_member(plan, "segments"));
        print_segments(&p, pc_member(plan, "segments"));
    }
    pc_print(text, "</body></html>\n");
}
