/* Opening, resetting and closing a model. All of its memory is allocated here. */
#include "session.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define NO_MEMORY "there is too little memory for the model"

/* calloc may give null for a size of zero. */
static void *zeros(size_t count, size_t size) { return calloc(count + 1, size); }

static char *joined(const char *start, const char *middle, const char *end) {
    char *text = zeros(strlen(start) + strlen(middle) + strlen(end), 1);
    return text ? strcat(strcat(strcpy(text, start), middle), end) : NULL;
}

static FILE *open_file(npufit_session *session, const char *path) {
    FILE *file = fopen(path, "rb");
    if (!file)
        npufit_fail(session->error, "cannot read %s (%s). Name the folder `model` of the export.",
                    path, strerror(errno));
    return file;
}

static int read_values(npufit_session *session, const char *name, npufit_tensor *tensor) {
    char *path = joined(session->folder, "/", name);
    if (!path) return npufit_fail(session->error, NO_MEMORY);
    FILE *file = open_file(session, path);
    size_t size = npufit_bytes(tensor);
    bool whole = file && fread(tensor->data, 1, size, file) == size && fgetc(file) == EOF;
    if (file && !whole)
        npufit_fail(session->error, "%s is damaged. Copy the whole folder again.", path);
    if (file) fclose(file);
    free(path);
    return whole ? 0 : -1;
}

static int make_tensors(npufit_session *session) {
    const npufit_program *program = session->program;
    for (int i = 0; i < program->tensor_count; i++) {
        const npufit_declaration *declared = &program->tensors[i];
        npufit_tensor *tensor = &session->tensors[i];
        *tensor = declared->form;
        if (declared->borrowed) continue;
        tensor->data = zeros(npufit_bytes(tensor), 1);
        if (!tensor->data) return npufit_fail(session->error, NO_MEMORY);
        if (declared->file && read_values(session, declared->file, tensor)) return -1;
    }
    for (int i = 0; i < program->state_count; i++) {
        int index = npufit_state_index(program, i);
        const npufit_tensor *tensor = &session->tensors[index];
        session->filled[i] = !program->state[i].starts_empty;
        if (!program->tensors[index].file) continue;
        session->first[i] = zeros(npufit_bytes(tensor), 1);
        if (!session->first[i]) return npufit_fail(session->error, NO_MEMORY);
        memcpy(session->first[i], tensor->data, npufit_bytes(tensor));
    }
    return 0;
}

static int open_part(npufit_session *session, int index, npufit_session *original) {
    const npufit_program *program = session->program;
    npufit_task *task = &session->tasks[index];
    *task = (npufit_task){
        .part = &program->parts[index],
        .options = session->options,
        .chip = program->chip,
        .toolkit = program->toolkit,
        .tensors = session->tensors,
        .original = original ? original->tasks[index].state : NULL,
        .error = session->error,
        .warning = session->warning,
    };
    if (task->part->file) {
        task->path = joined(session->folder, "/", task->part->file);
        if (!task->path) return npufit_fail(session->error, NO_MEMORY);
        /* The engines' own messages do not say that a file is missing. */
        FILE *file = open_file(session, task->path);
        if (!file) return -1;
        fclose(file);
    }
    return task->part->engine->open(task);
}

int npufit_open(npufit_session **opened, const npufit_program *program, const char *folder,
                const npufit_options *options, npufit_session *original) {
    npufit_session *session = *opened = calloc(1, sizeof *session);
    if (!session) return -1;
    session->program = program;
    if (original ? !original->is_open : !folder)
        return npufit_fail(session->error, "give the model's folder, or an open model to clone");
    if (options) session->options = *options;
    if (session->options.threads <= 0) session->options.threads = program->threads;

    session->folder = joined(original ? original->folder : folder, "", "");
    session->tensors = zeros((size_t)program->tensor_count, sizeof *session->tensors);
    session->tasks = zeros((size_t)program->part_count, sizeof *session->tasks);
    session->first = zeros((size_t)program->state_count, sizeof *session->first);
    session->filled = zeros((size_t)program->state_count, sizeof *session->filled);
    if (!session->folder || !session->tensors || !session->tasks || !session->first ||
        !session->filled)
        return npufit_fail(session->error, NO_MEMORY);

    if (make_tensors(session)) return -1;
    for (int i = 0; i < program->part_count; i++)
        if (open_part(session, i, original)) return -1;
    session->is_open = true;
    return 0;
}

void npufit_reset(npufit_session *session) {
    if (!session || !session->is_open) return;
    const npufit_program *program = session->program;
    for (int i = 0; i < program->state_count; i++) {
        npufit_tensor *tensor = &session->tensors[npufit_state_index(program, i)];
        if (session->first[i]) memcpy(tensor->data, session->first[i], npufit_bytes(tensor));
        else memset(tensor->data, 0, npufit_bytes(tensor));
        session->filled[i] = !program->state[i].starts_empty;
    }
}

void npufit_close(npufit_session *session) {
    if (!session) return;
    const npufit_program *program = session->program;
    for (int i = program->part_count - 1; session->tasks && i >= 0; i--) {
        npufit_task *task = &session->tasks[i];
        if (task->state) task->part->engine->close(task);
        free(task->state);
        free(task->path);
    }
    for (int i = 0; session->tensors && i < program->tensor_count; i++)
        if (!program->tensors[i].borrowed) free(session->tensors[i].data);
    for (int i = 0; session->first && i < program->state_count; i++) free(session->first[i]);
    free(session->filled);
    free(session->first);
    free(session->tasks);
    free(session->tensors);
    free(session->folder);
    free(session);
}

const char *npufit_error(const npufit_session *session) {
    return session ? session->error : NO_MEMORY;
}

const char *npufit_warning(const npufit_session *session) {
    return session && session->warning[0] ? session->warning : NULL;
}
