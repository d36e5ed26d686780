/* What runs one part of a model: a vendor's library, onnxruntime, or plain C. */
#ifndef NPUFIT_ENGINE_H
#define NPUFIT_ENGINE_H

#include "tensor.h"

#define NPUFIT_MESSAGE_SIZE 1024

typedef struct npufit_task npufit_task;

/* Each function returns 0, or the result of npufit_fail. `close` also follows a failed `open`. */
typedef struct {
    int (*open)(npufit_task *task);
    int (*run)(npufit_task *task);
    void (*close)(npufit_task *task);
} npufit_engine;

/* An input or output of a part. */
typedef struct {
    int tensor;
    /* In the part's file. */
    const char *name;
    /* Whether it holds a camera's bytes, with the channels last. */
    bool frame;
} npufit_port;

typedef struct {
    const npufit_engine *engine;
    const char *file;
    int input_count, output_count;
    /* The inputs, and then the outputs. */
    const npufit_port *ports;
    /* Each engine says what it takes here. */
    const void *settings;
} npufit_part;

/* A part that is open. */
struct npufit_task {
    const npufit_part *part;
    char *path;
    npufit_options options;
    const char *chip, *toolkit;
    /* All of the model's. One that has data when the part opens keeps that address. */
    npufit_tensor *tensors;
    /* For each input: what npufit_share_input has said, or no data. */
    npufit_array *shared;
    /* The engine's own. It is freed after `close`. */
    void *state;
    /* While a clone opens: the state of the same part in the model that it shares weights with. */
    void *original;
    char *error, *warning;
};

/* Writes the message, and returns -1. */
int npufit_fail(char *error, const char *format, ...) __attribute__((format(printf, 2, 3)));

static inline int npufit_port_count(const npufit_task *task) {
    return task->part->input_count + task->part->output_count;
}

static inline npufit_tensor *npufit_port_tensor(const npufit_task *task, int port) {
    return &task->tensors[task->part->ports[port].tensor];
}

/* Fails if the options ask for a core that the chip lacks, or for a card where there is no choice. */
int npufit_check_options(npufit_task *task, int cores, bool has_cards);

/* Gives the task a state of zeros: `size` bytes, and `port_size` more for each port. */
int npufit_make_state(npufit_task *task, size_t size, size_t port_size);

/* The port of the file's input or output of this name and index, or -1 after npufit_fail.
 * Compilers reorder inputs and rename outputs. So the name decides, and else the index. */
int npufit_find_port(npufit_task *task, bool output, int index, int count, const char *name);

/* Optional: lets `predict` write this input straight into the engine's memory. The input's tensor
 * has no data in such a run, and npufit_send then leaves that memory as it is. */
void npufit_share_input(npufit_task *task, int port, const npufit_array *array, int rank,
                        const int64_t *shape);

/* Fails, as the file does not have this port's tensor. */
int npufit_foreign(npufit_task *task, int port);

/* Leaves a warning if this version of the board's library is older than the toolkit. */
void npufit_check_version(npufit_task *task, const char *library, const char *version);

#endif
