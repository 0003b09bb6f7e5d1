/* Runs a grid one cluster at a time, with a fiber for each thread. A warp runs as far ahead of the
 * others as the barriers let it, and shared memory starts as NaNs, so that missing barriers show.
 *
 * On a GPU a kernel starts while the one before still runs. So a *rehearsal* first runs its first and last
 * cluster as far as their wait for that kernel, with the arenas out of reach. */
#include <setjmp.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "emulator.h"

enum { MOST_THREADS = 1024, MOST_BLOCKS = 16, WARPS = MOST_THREADS / 32, STACK_BYTES = 96 << 10 };
/* Rounds without progress that make a deadlock, or end a rehearsal. */
enum { PATIENCE = 20000, REHEARSAL_PATIENCE = 3 };

typedef struct barrier {
    int arrived, expected; /* `expected` is 0 where all live threads of the group take part */
    int votes, result;
    unsigned phase;
} barrier;

typedef struct fiber {
    emulator_thread thread;
    void *stack_pointer, *state;
    const barrier *waits_on;
    unsigned waits_in_phase, cluster_phase;
    int exchanges[2]; /* in its warp and its warpgroup */
    bool ended;
} fiber;

typedef struct block {
    barrier whole, warpgroups[WARPS / 4];
    barrier warps[WARPS][32]; /* by the first lane that takes part */
    unsigned live_lanes[WARPS];
    int live, signals;
    bool has_waited;
} block;

emulator_thread *emulator_current;

static struct {
    const grid *launch;
    fiber *running;
    void *scheduler;
    sigjmp_buf on_fault;
    const char *fault;
    bool rehearsing;
    uint64_t progress;
    int live;
    barrier cluster;
    block blocks[MOST_BLOCKS];
    fiber fibers[MOST_BLOCKS * MOST_THREADS];
    unsigned char *stacks, *shared, *slots;
} machine;

/* Saves the callee-saved registers on this stack, and takes them from the other. */
void switch_stack(void **from, void *to);
__asm__(".text\n.hidden switch_stack\n.globl switch_stack\nswitch_stack:\n"
        "push %rbp\npush %rbx\npush %r12\npush %r13\npush %r14\npush %r15\n"
        "mov %rsp, (%rdi)\nmov %rsi, %rsp\n"
        "pop %r15\npop %r14\npop %r13\npop %r12\npop %rbx\npop %rbp\nret\n");

void emulator_yield(void) {
    switch_stack(&machine.running->stack_pointer, machine.scheduler);
}

void emulator_fail(const char *message) {
    machine.fault = message;
    siglongjmp(machine.on_fault, 1);
}

void *emulator_thread_state(unsigned long size) {
    if (!machine.running->state)
        machine.running->state = calloc(1, size);
    return machine.running->state;
}

/* ---- Barriers ---- */

static block *own_block(void) {
    return &machine.blocks[emulator_current->rank];
}

static void release_if_complete(barrier *b, int live) {
    if (b->arrived && b->arrived >= (b->expected ? b->expected : live))
        *b = (barrier){.result = b->votes, .phase = b->phase + 1};
}

static unsigned arrive(barrier *b, int expected, int live) {
    unsigned phase = b->phase;
    machine.progress++;
    b->arrived++;
    b->expected = expected;
    release_if_complete(b, live);
    return phase;
}

static void wait_for(const barrier *b, unsigned phase) {
    machine.running->waits_on = b;
    machine.running->waits_in_phase = phase;
    if (b->phase == phase)
        emulator_yield();
    machine.running->waits_on = NULL;
}

void emulator_warp_sync(unsigned lanes) {
    int warp = emulator_current->index / 32;
    if (!(lanes >> emulator_current->index % 32 & 1))
        emulator_fail("a lane is missing from its own mask");
    barrier *b = &own_block()->warps[warp][__builtin_ctz(lanes)];
    wait_for(
        b, arrive(b, lanes == ~0u ? 0 : __builtin_popcount(lanes), __builtin_popcount(own_block()->live_lanes[warp])));
}

int emulator_barrier(int vote) {
    barrier *b = &own_block()->whole;
    b->votes += vote;
    wait_for(b, arrive(b, 0, own_block()->live));
    return b->result;
}

void emulator_cluster_arrive(void) {
    machine.running->cluster_phase = arrive(&machine.cluster, 0, machine.live);
}

void emulator_cluster_wait(void) {
    wait_for(&machine.cluster, machine.running->cluster_phase);
}

void emulator_count_signals(int rank, int change) {
    if (!machine.blocks[rank].live)
        emulator_fail("a signal to a block that has ended");
    machine.blocks[rank].signals += change;
}

void emulator_wait_for_previous(void) {
    static const barrier never;
    own_block()->has_waited = true;
    if (machine.rehearsing)
        wait_for(&never, 0);
}

/* Successive exchanges alternate between two sets of slots, so that one barrier is enough. Those among
 * some of a warp's lanes have a third set, and a second barrier. */
const unsigned char *emulator_exchange(int threads, unsigned lanes, const void *mine, unsigned long size) {
    int index = emulator_current->index, wide = threads > 32;
    int set = lanes == ~0u ? 2 * wide + machine.running->exchanges[wide]++ % 2 : 4;
    size_t first =
        ((size_t)emulator_current->rank * 5 + (size_t)set) * MOST_THREADS + (size_t)(index - index % threads);
    unsigned char *slots = machine.slots + first * EMULATOR_SLOT_BYTES;
    if (lanes != ~0u)
        emulator_warp_sync(lanes);
    memcpy(slots + (size_t)(index % threads) * EMULATOR_SLOT_BYTES, mine, size);
    barrier *group = &own_block()->warpgroups[index / 128];
    if (wide)
        wait_for(group, arrive(group, 128, 0));
    else
        emulator_warp_sync(lanes);
    return slots;
}

/* ---- Scheduling ---- */

static void run_thread(void) {
    machine.launch->entry(machine.launch->arguments);
    block *own = own_block();
    int warp = emulator_current->index / 32;
    own->live_lanes[warp] &= ~(1u << emulator_current->index % 32);
    release_if_complete(&own->warps[warp][0], __builtin_popcount(own->live_lanes[warp]));
    release_if_complete(&own->whole, --own->live);
    release_if_complete(&machine.cluster, --machine.live);
    if (!own->live && !own->has_waited && machine.launch->waits)
        emulator_fail("a block that never waits for the previous kernel");
    if (!own->live && own->signals)
        emulator_fail("a block that ends without waiting for another's signal");
    machine.running->ended = true;
    machine.progress++;
    emulator_yield();
}

static unsigned volume(emulator_index size) {
    return size.x * size.y * size.z;
}

static emulator_index position(unsigned index, emulator_index size) {
    return (emulator_index){index % size.x, index / size.x % size.y, index / size.x / size.y};
}

static void start_block(int rank, emulator_index at) {
    const grid *launch = machine.launch;
    int threads = (int)volume(launch->threads);
    block *own = &machine.blocks[rank];
    memset(own, 0, sizeof *own);
    own->live = threads;
    machine.live += threads;
    /* The memory ends where the block's part does, give or take its alignment, before a page that faults. */
    size_t span = ((size_t)launch->shared_bytes + 1023) / 1024 * 1024;
    unsigned char *shared = machine.shared + (size_t)(rank + 1) * EMULATOR_SHARED_BYTES - 4096 - span;
    memset(shared, 0xff, span);
    for (int i = 0; i < threads; i++) {
        size_t number = (size_t)rank * MOST_THREADS + (size_t)i;
        /* Stacks end at different offsets, or all would compete for the same cache sets. */
        void **top = (void **)(machine.stacks + (number + 1) * STACK_BYTES - number % 64 * 192);
        top[-1] = NULL;
        top[-2] = (void *)run_thread;
        free(machine.fibers[number].state);
        machine.fibers[number] = (fiber){.thread = {position((unsigned)i, launch->threads), at, launch->threads,
                                                    launch->blocks, i, rank, shared, launch->shared_bytes},
                                         .stack_pointer = top - 8};
        own->live_lanes[i / 32] |= 1u << i % 32;
    }
}

static void run_warp(fiber *lanes, int count) {
    for (uint64_t before = machine.progress - 1; before != machine.progress;) {
        before = machine.progress;
        for (fiber *f = lanes; f < lanes + count; f++) {
            if (f->ended || (f->waits_on && f->waits_on->phase == f->waits_in_phase))
                continue;
            machine.running = f;
            emulator_current = &f->thread;
            switch_stack(&machine.scheduler, f->stack_pointer);
        }
    }
}

static void run_cluster(emulator_index at) {
    const grid *launch = machine.launch;
    int blocks = (int)volume(launch->cluster), threads = (int)volume(launch->threads);
    machine.live = 0;
    machine.cluster = (barrier){0};
    for (int rank = 0; rank < blocks; rank++) {
        emulator_index inner = position((unsigned)rank, launch->cluster), size = launch->cluster;
        start_block(rank, (emulator_index){at.x * size.x + inner.x, at.y * size.y + inner.y, at.z * size.z + inner.z});
    }
    for (int idle = 0; machine.live;) {
        uint64_t before = machine.progress;
        for (int rank = 0; rank < blocks; rank++)
            for (int first = 0; first < threads; first += 32)
                run_warp(&machine.fibers[rank * MOST_THREADS + first], threads - first < 32 ? threads - first : 32);
        idle = before == machine.progress ? idle + 1 : 0;
        if (machine.rehearsing && idle == REHEARSAL_PATIENCE)
            return;
        if (idle == PATIENCE)
            emulator_fail("deadlock");
    }
}

static unsigned char *reserve(size_t size) {
    return mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

static void power_on(void) {
    machine.stacks = reserve((size_t)MOST_BLOCKS * MOST_THREADS * STACK_BYTES);
    machine.slots = reserve((size_t)MOST_BLOCKS * 5 * MOST_THREADS * EMULATOR_SLOT_BYTES);
    machine.shared = reserve((size_t)MOST_BLOCKS * EMULATOR_SHARED_BYTES);
    for (size_t i = 1; i <= MOST_BLOCKS; i++)
        mprotect(machine.shared + i * EMULATOR_SHARED_BYTES - 4096, 4096, PROT_NONE);
}

static void on_signal(int number) {
    emulator_fail(number == SIGILL   ? "a misaligned access, or a trap"
                  : number == SIGFPE ? "a division by zero"
                  : machine.rehearsing
                      ? "an illegal address, or working memory, before the wait for the previous kernel"
                      : "an illegal address");
}

static void set_rehearsing(bool rehearsing) {
    if (machine.rehearsing != rehearsing)
        hide_arenas(rehearsing);
    machine.rehearsing = rehearsing;
}

static void run_clusters(const grid *launch) {
    emulator_index size = launch->cluster;
    emulator_index clusters = {launch->blocks.x / size.x, launch->blocks.y / size.y, launch->blocks.z / size.z};
    if (launch->waits) {
        set_rehearsing(true);
        run_cluster(position(0, clusters));
        if (volume(clusters) > 1)
            run_cluster(position(volume(clusters) - 1, clusters));
        set_rehearsing(false);
    }
    for (unsigned i = 0; i < volume(clusters); i++)
        run_cluster(position(i, clusters));
}

bool run_grid(const grid *launch) {
    static const int signals[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE};
    static struct sigaction old[4];
    if (!machine.stacks)
        power_on();
    machine.launch = launch;
    machine.fault = NULL;
    for (int i = 0; i < 4; i++)
        sigaction(signals[i], &(struct sigaction){.sa_handler = on_signal}, &old[i]);
    if (!sigsetjmp(machine.on_fault, 1))
        run_clusters(launch);
    set_rehearsing(false);
    for (int i = 0; i < 4; i++)
        sigaction(signals[i], &old[i], NULL);
    const char *fault = machine.fault;
    if (fault)
        (void)fprintf(stderr, "emulator: %s in %s, block (%u,%u,%u), thread %d\n", fault, machine.launch->name,
                      emulator_current->block.x, emulator_current->block.y, emulator_current->block.z,
                      emulator_current->index);
    return !fault;
}
