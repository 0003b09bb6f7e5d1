/* docs/operators.md ends with tables made from the operator table. `test_operator_docs --write`, run in tests/,
 * brings them up to date. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ops/table.h"

static const char page_path[] = "../docs/operators.md";
static const char marker[] = "<!-- The rest is made from the operator table by tests/c/test_operator_docs.c. -->\n";

static const char *domain_of(const pc_operator *entry) {
    return entry->domain ? entry->domain : "ai.onnx";
}

static int by_domain_and_name(const void *a, const void *b) {
    int order = strcmp(domain_of(a), domain_of(b));
    return order ? order : strcmp(((const pc_operator *)a)->name, ((const pc_operator *)b)->name);
}

static void print_domain(pc_text *page, const pc_operator *entries, int count) {
    pc_print(page, "\n## `%s`\n\n", domain_of(entries));
    int column = 0, notes = 0;
    for (int i = 0; i < count; i++) {
        int width = (int)strlen(entries[i].name) + 2;
        bool wraps = column + width > 110;
        pc_print(page, "%s%s%s", i == 0 ? "" : wraps ? "\n" : " ", entries[i].name, i + 1 < count ? "," : ".\n");
        column = wraps ? width : column + width;
    }
    for (int i = 0; i < count; i++)
        if (entries[i].note)
            pc_print(page, "%s| %s | %s |\n", notes++ ? "" : "\n| operator | note |\n|---|---|\n", entries[i].name,
                     entries[i].note);
}

static const char *stored_page(pc_arena *arena) {
    FILE *file = fopen(page_path, "rb");
    assert_non_null(file);
    pc_text page = {.arena = arena};
    char buffer[4096];
    for (size_t size; (size = fread(buffer, 1, sizeof buffer, file)) > 0;)
        pc_append(&page, buffer, size);
    assert_int_equal(fclose(file), 0);
    return pc_text_string(&page);
}

static const char *current_page(pc_arena *arena) {
    const char *stored = stored_page(arena), *rest = strstr(stored, marker);
    assert_non_null(rest);
    pc_text page = {.arena = arena};
    pc_append(&page, stored, (size_t)(rest - stored) + strlen(marker));
    int count = 0;
    while (pc_operator_at(count))
        count++;
    pc_operator *entries = PC_ARRAY(arena, pc_operator, count);
    for (int i = 0; i < count; i++)
        entries[i] = *pc_operator_at(i);
    qsort(entries, (size_t)count, sizeof *entries, by_domain_and_name);
    for (int first = 0, end = 0; first < count; first = end) {
        while (end < count && strcmp(domain_of(&entries[end]), domain_of(&entries[first])) == 0)
            end++;
        print_domain(&page, entries + first, end - first);
    }
    return pc_text_string(&page);
}

static void the_page_is_current(void **state) {
    (void)state;
    pc_arena arena = {0};
    bool current = strcmp(stored_page(&arena), current_page(&arena)) == 0;
    pc_arena_free(&arena);
    if (!current)
        fail_msg("%s is out of date: run this program with --write in tests/", page_path);
}

static void no_operator_hides_another(void **state) {
    (void)state;
    for (int i = 0; pc_operator_at(i); i++)
        assert_ptr_equal(pc_find_operator(pc_operator_at(i)->domain, pc_operator_at(i)->name), pc_operator_at(i));
    assert_null(pc_find_operator("com.microsoft", "Relu"));
}

static int write_page(void) {
    pc_arena arena = {0};
    const char *page = current_page(&arena);
    FILE *file = fopen(page_path, "wb");
    bool written = file && fputs(page, file) >= 0;
    written = file && fclose(file) == 0 && written;
    pc_arena_free(&arena);
    return written ? EXIT_SUCCESS : EXIT_FAILURE;
}

int main(int argc, char **argv) {
    if (argc == 2 && strcmp(argv[1], "--write") == 0)
        return write_page();
    const struct CMUnitTest tests[] = {cmocka_unit_test(the_page_is_current),
                                       cmocka_unit_test(no_operator_hides_another)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
