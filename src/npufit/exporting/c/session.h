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
    bool is_open;
    char error[NPUFIT_MESSAGE_SIZE], warning[NPUFIT_MESSAGE_SIZE];
};

static inline int npufit_state_index(const npufit_program *program, int state) {
    return program->entries[0].inputs[program->state[state].input];
}

#endif
