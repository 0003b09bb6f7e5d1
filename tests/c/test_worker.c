/* The threads that make graphs ready. They need no GPU for this. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <pthread.h>
#include <semaphore.h>

#include "backend/cuda/driver/worker.h"

#define JOBS 200

typedef struct ticket {
    pc_driver_job job;
    int *counter, number;
    pthread_t thread;
} ticket;

static pc_status draw(void *user) {
    ticket *t = user;
    t->number = (*t->counter)++;
    t->thread = pthread_self();
    return t->number % 3 ? NULL : pc_error(PRECAST_LIMIT, "ticket %d", t->number);
}

static void jobs_run_in_turn_on_one_thread_and_report_once(void **state) {
    (void)state;
    static ticket tickets[JOBS];
    static int counter;
    for (int i = 0; i < JOBS; i++) {
        tickets[i].counter = &counter;
        assert_true(pc_driver_job_start(&tickets[i].job, 0, draw, &tickets[i]));
    }
    for (int i = JOBS - 1; i >= 0; i--) {
        pc_status status = pc_driver_job_finish(&tickets[i].job);
        assert_int_equal(tickets[i].number, i);
        assert_int_equal(status != NULL, i % 3 == 0);
        precast_status_free(status);
        assert_null(pc_driver_job_finish(&tickets[i].job));
        assert_true(pthread_equal(tickets[i].thread, tickets[JOBS - 1].thread));
    }
    assert_false(pthread_equal(tickets[0].thread, pthread_self()));
}

static pc_status wait_for(void *user) {
    while (sem_wait(user))
        continue;
    return NULL;
}

static pc_status post(void *user) {
    (void)sem_post(user);
    return NULL;
}

static void a_busy_gpu_does_not_hold_up_another(void **state) {
    (void)state;
    sem_t gate;
    assert_int_equal(sem_init(&gate, 0, 0), 0);
    pc_driver_job waiting, opening;
    assert_true(pc_driver_job_start(&waiting, 0, wait_for, &gate));
    assert_true(pc_driver_job_start(&opening, 1, post, &gate));
    assert_null(pc_driver_job_finish(&waiting));
    assert_null(pc_driver_job_finish(&opening));
    assert_int_equal(sem_destroy(&gate), 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(jobs_run_in_turn_on_one_thread_and_report_once),
        cmocka_unit_test(a_busy_gpu_does_not_hold_up_another),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
