/* Turns expressions into the statements of one member function of `struct Step`. writer.h builds the
 * usual functions on this; a family whose threads cooperate builds its own.
 *
 * Each value is computed once, in the outermost loop that has its variables. Reductions over one
 * extent share a loop. Accesses whose offsets are neighbours, and provably aligned, become one vector
 * access: so code is vectorised by giving the expressions of several lanes together. */
#ifndef PC_BACKEND_CUDA_CODEGEN_CODE_H
#define PC_BACKEND_CUDA_CODEGEN_CODE_H

#include "backend/cuda/codegen/writer.h"

/* ---- The kernel around the function ---- */

struct pc_writer {
    pc_offer *offer;
    pc_arena *arena;           /* the offer's scratch */
    const pc_writer *original; /* if this is a copy: it has the names that came before */
    pc_pool *pool;
    bool wide;
    bool approximate; /* see pc_may_approximate */
    bool has_scales;  /* of codes, which differ from layer to layer */
    pc_text definitions, members, functions, parameters, setup;
    PC_VEC(pc_arg) args;
    pc_table names;   /* of the members that stand for tensors and host values */
    pc_table origins; /* by tensor id; see code.c */
    pc_tensors scratch;
    pc_table magnitudes;
    const struct pc_magnitude *largest; /* of all that the code holds in 32 bits without proof; may be NULL */
    pc_expr assumed;                    /* what else the tactic's guard must hold */
};

const char *pc_storage_type(precast_dtype dtype);
const char *pc_class_type(pc_class type);

/* A tensor of no plan, for shared memory or a part of the workspace. `number` tells those of one kernel
 * apart. A writer can access it once it has been told which pointer stands for it. */
pc_tensor *pc_scratch_tensor(pc_arena *arena, int number, precast_dtype dtype);
void pc_writer_lend(pc_writer *w, pc_tensor *scratch, const char *pointer);
const pc_tensor *pc_writer_tensor(const pc_writer *w, pc_expr load);

/* Each gives a member, which it adds on first need. */
const char *pc_tensor_member(pc_writer *w, const pc_tensor *tensor);
const char *pc_host_member(pc_writer *w, pc_expr host);
const char *pc_fault_member(pc_writer *w);
const char *pc_blame_member(pc_writer *w, int64_t node);

/* Whether an integer is held in an `int`. Asking may add to the assumptions. */
bool pc_held_in_32_bits(pc_writer *w, pc_expr x);
void pc_assume_not_negative(pc_writer *w, pc_expr host);
/* The host condition under which the code written so far is right. */
pc_expr pc_assumptions(const pc_writer *w);

/* ---- The function ---- */

typedef struct pc_function pc_function;
typedef PC_VEC(pc_store) pc_stores;

pc_function *pc_function_create(pc_writer *w);
/* Gives the variable with this id the value of some C++ text. */
void pc_function_bind(pc_function *code, int id, const char *text);
/* An expression that stands for some C++ text. Like PC_ACC, it is not known when loads are fetched. */
pc_expr pc_function_given(pc_function *code, pc_class type, const char *text);
/* Replaces each value by its reduction over the threads of `team`, which kernels/team.cuh defines. */
void pc_function_join(pc_function *code, pc_op op, pc_expr *values, int count);

/* Announces all that the function, or the loop just opened, will compute. */
void pc_function_expect(pc_function *code, const pc_expr *values, int value_count, const pc_store *stores,
                        int store_count);
/* Issues the expected loads that can go before the wait (`early`), or before any given value is known.
 * With `members` they go to a struct called `in`, whose declarations are added there. */
void pc_function_fetch(pc_function *code, bool early, pc_text *members);
/* C++ text for a value. An integer is an `int` or an `i64`. */
const char *pc_function_value(pc_function *code, pc_expr x);
/* C++ text for an integer that fits index_t. */
const char *pc_function_index(pc_function *code, pc_expr x);
/* The same for where a slice starts, which it makes an argument. */
const char *pc_function_offset(pc_function *code, pc_expr x);
void pc_function_store(pc_function *code, const pc_store *stores, int count);
void pc_function_line(pc_function *code, const char *format, ...) PC_PRINTF(2, 3);
void pc_function_open_loop(pc_function *code, pc_expr var);
void pc_function_close_loop(pc_function *code);
/* Adds `INLINE declaration const { the statements so far }` to the kernel. What follows starts a new
 * function, which shares nothing with this one but `in`. */
void pc_function_end_function(pc_function *code, const char *format, ...) PC_PRINTF(2, 3);

/* The store with `rule` applied to its offset, value and guard. */
pc_store pc_store_rewritten(const pc_store *store, pc_expr (*rule)(void *user, pc_expr x), void *user);
pc_store pc_store_substituted(const pc_store *store, const pc_expr *values, int count);

/* ---- quantised.c ---- */

/* The 8-bit types that tensor cores multiply. */
bool pc_is_code(precast_dtype dtype);
/* Whether the offer's step reads or writes them, or rounds its scores to them. */
bool pc_handles_codes(const pc_offer *offer);
/* Whether a store rounds to such codes what a sum or a transcendental function has made inexact already. */
bool pc_stores_inexact_codes(const pc_store *store);
/* Whether all that a step stores is so coarse that fast maths loses nothing. */
bool pc_may_approximate(const pc_step *step);
/* A value of such a store, with its roundings to codes done by sums. They no longer make what they round exact. */
pc_expr pc_with_cheap_rounding(pc_expr value);
/* The float from which pack_saturated makes what the store does, or NULL. */
pc_expr pc_before_saturation(const pc_store *store);

/* ---- Between code.c and formula.c ---- */

/* C++ text for `value`, which a formula has derived from the constant `size`: an argument wherever that would be one.
 */
const char *pc_stand_in(pc_writer *w, int64_t size, int64_t value);
const char *pc_literal(pc_arena *arena, pc_class type, pc_scalar value);
/* The type of kernels/prelude.cuh that joins the values of a reduction. */
const char *pc_joiner(pc_op op);
/* The right-hand side for a check, a select or an operation. With `exact` a float must be rounded as
 * the CPU rounds it, since a comparison or an index depends on it. */
const char *pc_formula(pc_function *code, pc_writer *w, pc_expr x, bool exact);

#endif
