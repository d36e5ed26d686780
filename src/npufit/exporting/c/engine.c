#include "engine.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define OTHER_FILE "%s is not the file that was exported: "
#define COPY_AGAIN ". Copy the whole folder again."

int npufit_fail(char *error, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error, NPUFIT_MESSAGE_SIZE, format, arguments);
    va_end(arguments);
    return -1;
}

int npufit_check_options(npufit_task *task, int cores, bool has_cards) {
    if (task->options.cores >> cores)
        return npufit_fail(task->error, "cores is %u, and this NPU has %d. Give each core one bit.",
                           task->options.cores, cores);
    if (task->options.device && !has_cards)
        return npufit_fail(task->error, "device is %d, and this chip has one NPU. Leave it 0.",
                           task->options.device);
    return 0;
}

int npufit_make_state(npufit_task *task, size_t size, size_t port_size) {
    task->state = calloc(1, size + port_size * (size_t)npufit_port_count(task));
    return task->state ? 0 : npufit_fail(task->error, "there is too little memory");
}

int npufit_find_port(npufit_task *task, bool output, int index, int count, const char *name) {
    const npufit_part *part = task->part;
    int first = output ? part->input_count : 0;
    int wanted = output ? part->output_count : part->input_count;
    if (count != wanted)
        return npufit_fail(task->error, OTHER_FILE "it has %d %s, not %d" COPY_AGAIN, task->path,
                           count, output ? "outputs" : "inputs", wanted);
    for (int port = first; port < first + wanted; port++)
        if (name && !strcmp(name, part->ports[port].name)) return port;
    return first + index;
}

void npufit_share_input(npufit_task *task, int port, const npufit_array *array, int rank,
                        const int64_t *shape) {
    const npufit_tensor *tensor = npufit_port_tensor(task, port);
    if (port >= task->part->input_count) return;
    if (rank == tensor->rank && !memcmp(shape, tensor->shape, (size_t)rank * sizeof *shape)) {
        task->shared[port] = *array;
    } else if (rank == 1 && !array->scale) {
        task->shared[port] = npufit_dense(array->type, array->data, tensor->rank, tensor->shape);
    }
}

int npufit_foreign(npufit_task *task, int port) {
    return npufit_fail(task->error, OTHER_FILE "its \"%s\" has another type or shape" COPY_AGAIN,
                       task->path, task->part->ports[port].name);
}

/* The first three numbers in the text as one, or 0. */
static long version_number(const char *text) {
    int major, minor, patch;
    if (sscanf(text + strcspn(text, "0123456789"), "%3d.%3d.%3d", &major, &minor, &patch) != 3)
        return 0;
    return (major * 1000L + minor) * 1000 + patch;
}

void npufit_check_version(npufit_task *task, const char *library, const char *version) {
    if (version_number(version) < version_number(task->toolkit))
        snprintf(task->warning, NPUFIT_MESSAGE_SIZE,
                 "the board's runtime (%s) is older than the toolkit that built the model (%s), "
                 "which can give wrong answers: update %s",
                 version, task->toolkit, library);
}
