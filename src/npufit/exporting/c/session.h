/* An open model. */
#ifndef NPUFIT_SESSION_H
#define NPUFIT_SESSION_H

#include "program.h"

struct npufit_session {
    const npufit_program *program;
    char *folder;
    npufit_options options;
    npufit_tensor *tensors;
    npufit_task *tasks;
    /* For each state: its first values or null, and whether it holds any values now. */
    void **first;
    bool *filled;
    /* Null for a model without `predict`. */
    struct npufit_predictor *predictor;
    /* The last that npufit_allocate gave, and whether it has failed. */
    union npufit_block *blocks;
    bool is_open, lacks_memory;
    char error[NPUFIT_MESSAGE_SIZE], warning[NPUFIT_MESSAGE_SIZE];
};

/* Zeros, which last until the session closes. If it gives null, it sets the error. */
void *npufit_allocate(npufit_session *session, size_t count, size_t size);

/* The first `count` of the entry's steps. Its inputs are set. */
int npufit_run_steps(npufit_session *session, const npufit_entry *entry, int count);

static inline int npufit_state_index(const npufit_program *program, int state) {
    return program->entries[0].inputs[program->state[state].input];
}

#endif
