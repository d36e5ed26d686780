#include "plain.h"

#include "engine.h"

static int open_part(npufit_task *task) {
    const npufit_plain_part *code = task->part->settings;
    return npufit_make_state(task, code->room + 1, 0);
}

static int run_part(npufit_task *task) {
    const npufit_plain_part *code = task->part->settings;
    void *ports[npufit_port_count(task)];
    for (int port = 0; port < npufit_port_count(task); port++)
        ports[port] = npufit_port_tensor(task, port)->data;
    code->run(ports, task->state);
    return 0;
}

static void close_part(npufit_task *task) { (void)task; }

const npufit_engine npufit_plain = {open_part, run_part, close_part};
