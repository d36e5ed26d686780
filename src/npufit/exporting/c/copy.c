#include "copy.h"

#include <string.h>

static size_t padded_count(const npufit_task *task) {
    const npufit_copy_part *plan = task->part->settings;
    return npufit_count(npufit_port_tensor(task, 0)->rank, plan->padded);
}

static int open_part(npufit_task *task) {
    size_t size = npufit_type_size(npufit_port_tensor(task, 0)->type);
    return npufit_make_state(task, padded_count(task) * size, 0);
}

static int run_part(npufit_task *task) {
    const npufit_copy_part *plan = task->part->settings;
    const npufit_tensor *input = npufit_port_tensor(task, 0);
    int64_t size = (int64_t)npufit_type_size(input->type);
    char *values = input->data;
    if (padded_count(task) != npufit_count(input->rank, input->shape)) {
        values = task->state;
        npufit_array inner = npufit_dense(input->type, NULL, input->rank, plan->padded);
        inner.data = values + npufit_offset(input->rank, plan->before, inner.strides) * size;
        npufit_send(&inner, input, input->rank, input->shape);
    }
    npufit_array picked = {.type = input->type, .data = values + plan->view.offset * size};
    memcpy(picked.strides, plan->view.strides, sizeof picked.strides);
    npufit_fetch(npufit_port_tensor(task, 1), &picked, plan->view.rank, plan->view.shape);
    return 0;
}

static void close_part(npufit_task *task) { (void)task; }

const npufit_engine npufit_strided_copy = {open_part, run_part, close_part};
