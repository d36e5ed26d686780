/* Opening, resetting and closing a model. All of its memory is allocated here. */
#include "session.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define NO_MEMORY "there is too little memory for the model"

/* It comes before each allocation, and keeps that aligned. */
union npufit_block {
    union npufit_block *before;
    char room[16];
};

void *npufit_allocate(npufit_session *session, size_t count, size_t size) {
    bool fits = !size || count <= (SIZE_MAX - sizeof(union npufit_block)) / size;
    union npufit_block *block = fits ? calloc(1, sizeof *block + count * size) : NULL;
    if (!block) {
        session->lacks_memory = true;
        npufit_fail(session->error, NO_MEMORY);
        return NULL;
    }
    block->before = session->blocks;
    session->blocks = block;
    return block + 1;
}

static char *joined(npufit_session *session, const char *start, const char *middle, const char *end) {
    char *text = npufit_allocate(session, strlen(start) + strlen(middle) + strlen(end) + 1, 1);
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
    char *path = joined(session, session->folder, "/", name);
    if (!path) return -1;
    FILE *file = open_file(session, path);
    size_t size = npufit_bytes(tensor);
    bool whole = file && fread(tensor->data, 1, size, file) == size && fgetc(file) == EOF;
    if (file && !whole)
        npufit_fail(session->error, "%s is damaged. Copy the whole folder again.", path);
    if (file) fclose(file);
    return whole ? 0 : -1;
}

static int make_tensors(npufit_session *session) {
    const npufit_program *program = session->program;
    for (int i = 0; i < program->tensor_count; i++) {
        const npufit_declaration *declared = &program->tensors[i];
        npufit_tensor *tensor = &session->tensors[i];
        *tensor = declared->form;
        if (declared->borrowed) continue;
        tensor->data = npufit_allocate(session, npufit_bytes(tensor), 1);
        if (!tensor->data) return -1;
        if (declared->file && read_values(session, declared->file, tensor)) return -1;
    }
    for (int i = 0; i < program->state_count; i++) {
        int index = npufit_state_index(program, i);
        const npufit_tensor *tensor = &session->tensors[index];
        session->filled[i] = !program->state[i].starts_empty;
        if (!program->tensors[index].file) continue;
        session->first[i] = npufit_allocate(session, npufit_bytes(tensor), 1);
        if (!session->first[i]) return -1;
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
    task->shared = npufit_allocate(session, (size_t)task->part->input_count, sizeof *task->shared);
    if (task->part->file) task->path = joined(session, session->folder, "/", task->part->file);
    if (session->lacks_memory) return -1;
    if (task->path) {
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

    session->folder = joined(session, original ? original->folder : folder, "", "");
    session->tensors = npufit_allocate(session, (size_t)program->tensor_count, sizeof(npufit_tensor));
    session->tasks = npufit_allocate(session, (size_t)program->part_count, sizeof(npufit_task));
    session->first = npufit_allocate(session, (size_t)program->state_count, sizeof(void *));
    session->filled = npufit_allocate(session, (size_t)program->state_count, sizeof(bool));
    if (session->lacks_memory || make_tensors(session)) return -1;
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
    }
    for (union npufit_block *block; (block = session->blocks); free(block))
        session->blocks = block->before;
    free(session);
}

const char *npufit_error(const npufit_session *session) {
    return session ? session->error : NO_MEMORY;
}

const char *npufit_warning(const npufit_session *session) {
    return session && session->warning[0] ? session->warning : NULL;
}
