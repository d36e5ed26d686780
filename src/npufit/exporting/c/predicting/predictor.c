#include "predictor.h"

#include <string.h>

#define NO_COLOUR 128

static int depth_of(npufit_format format) {
    return format == NPUFIT_RGB8 || format == NPUFIT_BGR8 ? 3 : 1;
}

static bool is_nv12(npufit_format format) {
    return format == NPUFIT_NV12 || format == NPUFIT_NV12_VIDEO;
}

/* The input itself, if it is a frame. Else a frame from which it is made. */
static npufit_buffer buffer_for(npufit_session *session, const npufit_predictor *own) {
    const npufit_camera *camera = &own->pipeline->camera;
    const npufit_array *input = &own->canvas.input;
    npufit_buffer buffer = {.format = camera->format, .width = camera->width, .height = camera->height};
    int depth = depth_of(camera->format);
    if (camera->takes_bytes && input->type == NPUFIT_UINT8 && input->strides[camera->axes[1]] == depth) {
        buffer.data = input->data;
        buffer.stride = (size_t)input->strides[camera->axes[0]];
        buffer.is_direct = !own->values;
        return buffer;
    }
    buffer.stride = (size_t)(camera->width * depth);
    buffer.data = npufit_allocate(session, buffer.stride, (size_t)camera->height * (depth > 1 ? 1 : 2));
    return buffer;
}

static void allocate_results(npufit_session *session, npufit_predictor *own) {
    const npufit_pipeline *pipeline = own->pipeline;
    const npufit_level *level = pipeline->levels;
    bool detects = pipeline->kind == NPUFIT_DETECTIONS;
    size_t rows = (size_t)pipeline->rows, cells = (size_t)(pipeline->map_height * pipeline->map_width);
    size_t depth = (size_t)(detects ? level->coefficients.width : level->scores.width);
    size_t items = detects ? NPUFIT_MOST_ITEMS : 0;
    own->batch.values = npufit_allocate(session, (size_t)pipeline->batch_values, sizeof(float));
    own->items = npufit_allocate(session, NPUFIT_MOST_ITEMS, sizeof(npufit_item));
    own->flags = npufit_allocate(session, detects ? rows : depth, 1);
    own->candidates = npufit_allocate(session, detects * rows, sizeof(npufit_candidate));
    own->keypoints = npufit_allocate(session, items * (size_t)level->keypoints.width, sizeof(float));
    own->coefficients = npufit_allocate(session, items * depth, sizeof(float));
    own->scores = npufit_allocate(session, (detects ? cells : rows) * depth, sizeof(float));
    own->logits = npufit_allocate(session, detects * cells, sizeof(float));
    own->mask_row = npufit_allocate(session, (size_t)pipeline->map_width * depth, sizeof(float));
    own->text = npufit_allocate(session, (size_t)pipeline->longest_text + 1, 1);
}

static int allocate(npufit_session *session, npufit_predictor *own, const npufit_pipeline *pipeline) {
    const npufit_tensor *tensor = &session->tensors[pipeline->input];
    npufit_array input = {0};
    if (pipeline->part != NPUFIT_NONE) input = session->tasks[pipeline->part].shared[pipeline->port];
    if (!input.data) {
        size_t count = npufit_count(tensor->rank, pipeline->shape);
        own->values = npufit_allocate(session, count, npufit_type_size(tensor->type));
        input = npufit_dense(tensor->type, own->values, tensor->rank, pipeline->shape);
    }
    own->pipeline = pipeline;
    own->batch.tensors = session->tensors;
    allocate_results(session, own);
    if (npufit_canvas_open(&own->canvas, session, &pipeline->camera, input)) return -1;
    own->buffer = buffer_for(session, own);
    return session->lacks_memory ? -1 : 0;
}

int npufit_prepare(npufit_session *session, const npufit_pipeline *pipeline) {
    session->predictor = npufit_allocate(session, 1, sizeof(npufit_predictor));
    session->is_open = session->predictor && !allocate(session, session->predictor, pipeline);
    return session->is_open ? 0 : -1;
}

/* Null: the model is not open, and its error is still that of `open`. */
static npufit_predictor *start_call(npufit_session *session) {
    if (!session || !session->is_open) return NULL;
    session->predictor->result = (npufit_result){0};
    return session->predictor;
}

static int place_picture(npufit_session *session, int width, int height) {
    npufit_predictor *own = session->predictor;
    own->is_lent = false;
    if (width < 1 || height < 1 || width > NPUFIT_MAX_SIDE || height > NPUFIT_MAX_SIDE)
        return npufit_fail(session->error, "the picture is %d x %d. Give sides from 1 to %d pixels.",
                           width, height, NPUFIT_MAX_SIDE);
    own->place = npufit_place(&own->pipeline->camera, width, height);
    return 0;
}

/* Fills in what the caller may leave out. */
static int complete(npufit_session *session, npufit_frame *frame) {
    size_t row = (size_t)frame->width * (size_t)depth_of(frame->format);
    if (!frame->data || (unsigned)frame->format > NPUFIT_NV12_VIDEO)
        return npufit_fail(session->error, "the frame lacks its data or its format. Give both.");
    if (!frame->stride) frame->stride = row;
    if (frame->stride < row || frame->stride > PTRDIFF_MAX / (size_t)frame->height)
        return npufit_fail(session->error,
                           "the frame's stride is %zu, and a row has %zu bytes. Give the bytes from "
                           "one row to the next.", frame->stride, row);
    if (!is_nv12(frame->format)) frame->chroma = NULL;
    else if (frame->width % 2 || frame->height % 2)
        return npufit_fail(session->error, "the frame is %d x %d, and NV12 has an even width and "
                           "height. Check its format and its size.", frame->width, frame->height);
    else if (!frame->chroma) frame->chroma = frame->data + frame->stride * (size_t)frame->height;
    return 0;
}

/* The input is written. */
static int find_result(npufit_session *session, const npufit_thresholds *given, npufit_result *result) {
    npufit_predictor *own = session->predictor;
    const npufit_pipeline *pipeline = own->pipeline;
    npufit_thresholds limits = own->thresholds = given ? *given : pipeline->thresholds;
    if (!(limits.threshold >= 0 && limits.threshold <= 1 && limits.overlap >= 0 && limits.overlap <= 1))
        return npufit_fail(session->error, "the threshold is %g and the overlap %g. Give numbers "
                           "from 0 to 1.", limits.threshold, limits.overlap);
    session->tensors[pipeline->input].data = own->values;
    memcpy(session->tensors[pipeline->input].shape, pipeline->shape, sizeof pipeline->shape);
    if (npufit_run_steps(session, pipeline->entry, pipeline->entry->step_count)) return -1;

    own->result = (npufit_result){.kind = pipeline->kind, .items = own->items, .text = own->text,
                                  .width = own->place.width, .height = own->place.height};
    if (pipeline->kind != NPUFIT_DETECTIONS)
        npufit_all_scores(&own->batch, pipeline->levels, pipeline->level_count, own->scores);
    switch (pipeline->kind) {
    case NPUFIT_DETECTIONS: npufit_find_detections(own); break;
    case NPUFIT_TEXT: npufit_find_text(own); break;
    case NPUFIT_MASK: own->result.mask_count = 1; break;
    default: npufit_find_classes(own);
    }
    *result = own->result;
    return 0;
}

int npufit_predict(npufit_session *session, const npufit_frame *given,
                   const npufit_thresholds *thresholds, npufit_result *result) {
    npufit_predictor *own = start_call(session);
    npufit_frame frame = *given;
    *result = (npufit_result){0};
    if (!own || place_picture(session, frame.width, frame.height) || complete(session, &frame))
        return -1;
    npufit_paint(&own->canvas, &frame, &own->place);
    return find_result(session, thresholds, result);
}

int npufit_input_buffer(npufit_session *session, int width, int height, npufit_buffer *buffer) {
    npufit_predictor *own = start_call(session);
    if (!own || place_picture(session, width, height)) return -1;
    *buffer = own->buffer;
    buffer->source = own->place.source;
    buffer->target = own->place.target;
    size_t size = buffer->stride * (size_t)buffer->height;
    memset(buffer->data, own->pipeline->camera.fill, size);
    if (is_nv12(buffer->format)) memset(buffer->data + size, NO_COLOUR, size / 2);
    own->is_lent = true;
    return 0;
}

int npufit_predict_buffer(npufit_session *session, const npufit_thresholds *thresholds,
                          npufit_result *result) {
    npufit_predictor *own = start_call(session);
    *result = (npufit_result){0};
    if (!own) return -1;
    if (!own->is_lent)
        return npufit_fail(session->error, "there is no buffer to read. Call input_buffer first, "
                           "and again after each call of predict.");
    const npufit_buffer *buffer = &own->buffer;
    if (buffer->data != own->canvas.input.data) {
        npufit_frame frame = {buffer->format, buffer->width, buffer->height, buffer->data,
                              buffer->stride, NULL};
        npufit_rectangle whole = {0, 0, frame.width, frame.height};
        if (complete(session, &frame)) return -1;
        npufit_paint(&own->canvas, &frame, &(npufit_placement){frame.width, frame.height, whole, whole});
    }
    return find_result(session, thresholds, result);
}
