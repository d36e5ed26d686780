/* One call of a model. Nothing here allocates memory. */
#include "session.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

static int state_of(const npufit_program *program, int input) {
    for (int i = 0; i < program->state_count; i++)
        if (program->state[i].input == input) return i;
    return NPUFIT_NONE;
}

static bool takes(const npufit_tensor *form, const npufit_tensor *given) {
    if (given->rank == NPUFIT_ANY) return true;
    for (int axis = 0; axis < given->rank; axis++) {
        bool is_open = form->shape[axis] == NPUFIT_ANY && given->shape[axis] >= 0;
        if (!is_open && form->shape[axis] != given->shape[axis]) return false;
    }
    return given->rank == form->rank;
}

static const npufit_entry *choose_entry(npufit_session *session, const npufit_tensor *inputs) {
    const npufit_program *program = session->program;
    int unfit = 0;
    for (int e = 0; e < program->entry_count; e++) {
        const int *own = program->entries[e].inputs;
        int i = 0;
        while (i < program->input_count &&
               (own[i] == NPUFIT_NONE || takes(&program->tensors[own[i]].form, &inputs[i])))
            i++;
        if (i == program->input_count) return &program->entries[e];
        if (i > unfit) unfit = i;
    }
    char shape[24 * NPUFIT_MAX_RANK] = "";
    for (int axis = 0; axis < inputs[unfit].rank; axis++)
        sprintf(shape + strlen(shape), "%s%lld", axis ? ", " : "",
                (long long)inputs[unfit].shape[axis]);
    npufit_fail(session->error,
                "input \"%s\" has the shape [%s], and the model is not built for that. Its header "
                "lists the shapes.",
                program->tensors[program->entries[0].inputs[unfit]].form.name, shape);
    return NULL;
}

static int take_inputs(npufit_session *session, const npufit_entry *entry,
                       const npufit_tensor *inputs) {
    const npufit_program *program = session->program;
    for (int i = 0; i < program->input_count; i++) {
        if (entry->inputs[i] == NPUFIT_NONE) continue;
        npufit_tensor *tensor = &session->tensors[entry->inputs[i]];
        int state = state_of(program, i);
        if (!inputs[i].data && (state == NPUFIT_NONE || !session->filled[state]))
            return npufit_fail(session->error, "input \"%s\" is null. Give its values.",
                               tensor->name);
        if (state != NPUFIT_NONE) continue;
        tensor->data = inputs[i].data;
        if (inputs[i].rank != NPUFIT_ANY)
            memcpy(tensor->shape, inputs[i].shape, sizeof tensor->shape);
    }
    return 0;
}

static void dequantize(npufit_tensor *to, const npufit_tensor *from, const npufit_scales *by) {
    /* Each block of trailing axes has one scale and one zero point. */
    int outer = from->rank;
    while (outer && !by->scale_strides[outer - 1] && !by->zero_point_strides[outer - 1]) outer--;
    int64_t index[NPUFIT_MAX_RANK] = {0};
    int64_t length = (int64_t)npufit_count(from->rank - outer, from->shape + outer);
    npufit_array source = npufit_dense(from->type, from->data, 1, &length);
    npufit_array target = npufit_dense(to->type, to->data, 1, &length);
    do {
        source.scale = by->scales[npufit_offset(outer, index, by->scale_strides)];
        source.zero_point = by->zero_points[npufit_offset(outer, index, by->zero_point_strides)];
        if (source.scale) npufit_copy(&target, &source, 1, &length);
        source.data = npufit_at(&source, length);
        target.data = npufit_at(&target, length);
    } while (npufit_next(outer, from->shape, index));
}

static void pick(npufit_tensor *to, const npufit_tensor *from, const npufit_view *view) {
    char *start = (char *)from->data + (size_t)view->offset * npufit_type_size(from->type);
    npufit_array source = {.type = from->type, .data = start};
    memcpy(source.strides, view->strides, sizeof source.strides);
    npufit_fetch(to, &source, view->rank, view->shape);
}

static int cast(npufit_session *session, npufit_tensor *to, const npufit_tensor *from) {
    int64_t count = (int64_t)npufit_count(from->rank, from->shape);
    if ((size_t)count != npufit_count(to->rank, to->shape))
        return npufit_fail(session->error, "\"%s\" has %lld values on these inputs, not %lld",
                           from->name, (long long)count,
                           (long long)npufit_count(to->rank, to->shape));
    npufit_array source = npufit_dense(from->type, from->data, 1, &count);
    npufit_fetch(to, &source, 1, &count);
    return 0;
}

static int check_bounds(npufit_session *session, const char *kind, const npufit_tensor *input,
                        const npufit_bounds *bounds) {
    npufit_extremes found = npufit_extremes_of(input);
    double peak = fmax(fabs(found.least), fabs(found.most));
    int digits = npufit_is_float(input->type) ? 7 : 20;
    if (found.least < bounds->least || found.most > bounds->most)
        return npufit_fail(session->error, "%s \"%s\" holds %.*g, %s", kind, input->name, digits,
                           found.least < bounds->least ? found.least : found.most, bounds->refusal);
    if (peak < bounds->least_peak && !(bounds->or_zeros && peak == 0))
        return npufit_fail(session->error, "input \"%s\" has a largest magnitude of %.*g, %s",
                           input->name, digits, peak, bounds->refusal);
    return 0;
}

/* A NaN or an infinity that came in with the inputs is the caller's own. */
static int check_finite(npufit_session *session, const npufit_entry *entry,
                        const npufit_tensor *output) {
    if (npufit_is_finite(output)) return 0;
    for (int i = 0; i < session->program->input_count; i++)
        if (entry->inputs[i] != NPUFIT_NONE && !npufit_is_finite(&session->tensors[entry->inputs[i]]))
            return 0;
    return npufit_fail(session->error, "output \"%s\" %s", output->name,
                       session->program->not_finite);
}

static int run_step(npufit_session *session, const npufit_entry *entry, const npufit_step *step) {
    npufit_task *task = &session->tasks[step->part];
    npufit_tensor *to = &session->tensors[step->to], *from = &session->tensors[step->from];
    switch (step->action) {
    case NPUFIT_RUN: return task->part->engine->run(task);
    case NPUFIT_CAST: return cast(session, to, from);
    case NPUFIT_DEQUANTIZE: dequantize(to, from, step->scales); break;
    case NPUFIT_PICK: pick(to, from, step->view); break;
    case NPUFIT_CHECK_BOUNDS: return check_bounds(session, "input", from, step->bounds);
    case NPUFIT_CHECK_INDEX: return check_bounds(session, "index", from, step->bounds);
    case NPUFIT_CHECK_FINITE: return check_finite(session, entry, from);
    }
    return 0;
}

int npufit_run_steps(npufit_session *session, const npufit_entry *entry, int count) {
    for (int i = 0; i < count; i++)
        if (run_step(session, entry, &entry->steps[i])) return -1;
    return 0;
}

/* `past` counts the tokens in a decoder's cache. */
static void keep_state(npufit_session *session, const npufit_entry *entry, int64_t past) {
    const npufit_program *program = session->program;
    for (int i = 0; i < program->state_count; i++) {
        if (entry->next_state[i] == NPUFIT_NONE) continue;
        npufit_tensor *state = &session->tensors[npufit_state_index(program, i)];
        const npufit_tensor *next = &session->tensors[entry->next_state[i]];
        int axis = program->state[i].axis;
        session->filled[i] = true;
        if (axis == NPUFIT_NONE) {
            memcpy(state->data, next->data, npufit_bytes(state));
        } else if (past < state->shape[axis]) { /* no call reads the last token's place */
            npufit_array place = npufit_dense(state->type, state->data, state->rank, state->shape);
            place.data = npufit_at(&place, past * place.strides[axis]);
            npufit_send(&place, next, next->rank, next->shape);
        }
    }
}

static int run_entry(npufit_session *session, const npufit_entry *entry,
                     const npufit_tensor *inputs, bool raw, int64_t past) {
    if (take_inputs(session, entry, inputs)) return -1;
    if (npufit_run_steps(session, entry, raw ? entry->raw_step_count : entry->step_count)) return -1;
    keep_state(session, entry, past);
    return 0;
}

static bool needs_start(const npufit_session *session) {
    const npufit_program *program = session->program;
    for (int i = 0; program->start && i < program->state_count; i++)
        if (!session->filled[i] && program->start->next_state[i] != NPUFIT_NONE) return true;
    return false;
}

static void take_state(npufit_session *session, const npufit_tensor *inputs) {
    const npufit_program *program = session->program;
    for (int i = 0; i < program->state_count; i++) {
        npufit_tensor *state = &session->tensors[npufit_state_index(program, i)];
        const void *given = inputs[program->state[i].input].data;
        if (given) memmove(state->data, given, npufit_bytes(state));
        session->filled[i] = session->filled[i] || given;
    }
}

int npufit_run(npufit_session *session, const npufit_tensor *inputs, npufit_tensor *outputs,
               bool raw) {
    if (!session || !session->is_open) return -1; /* its error is still that of `open` */
    const npufit_program *program = session->program;
    const npufit_entry *entry = choose_entry(session, inputs);
    if (!entry) return -1;
    take_state(session, inputs);

    int64_t uncounted = 0, *past = &uncounted;
    if (program->max_length) {
        past = session->tensors[entry->inputs[program->counter]].data;
        if (*past < 0 || *past >= program->max_length)
            return npufit_fail(session->error,
                               "the stream holds %lld tokens, and its length is %d. Call reset, "
                               "or build with a larger --max-length.",
                               (long long)*past, program->max_length);
    }
    if (needs_start(session) && run_entry(session, program->start, inputs, false, *past)) return -1;
    if (run_entry(session, entry, inputs, raw, *past)) return -1;
    ++*past;

    for (int i = 0; i < (raw ? program->raw_output_count : program->output_count); i++)
        outputs[i] = session->tensors[(raw ? entry->raw_outputs : entry->outputs)[i]];
    return 0;
}
