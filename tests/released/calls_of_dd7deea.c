/* A user's program, written from docs/c.md of commit dd7deea. It prints one value of each result. */
#include <stdio.h>

#include "cell_model.h"
#include "decoder_model.h"
#include "noisy_model.h"
#include "wide_model.h"

static float x[3 * 8 * 10];

static int state(const char *folder) {
    cell_model *model, *clone;
    npufit_options options = {.threads = 1, .cores = 0};
    cell_model_inputs inputs = {.x = x};
    cell_model_outputs outputs;
    if (cell_model_open(&model, folder, &options) || cell_model_warning(model)) return 1;
    if (cell_model_clone(&clone, model, NULL)) return 1;
    for (int step = 0; step < 5; step++) {
        if (step == 2) cell_model_reset(model);
        if (step == 4) inputs.h = x;
        if (cell_model_run(step == 3 ? clone : model, &inputs, &outputs)) return 1;
        printf("%.9g\n", outputs.y[7]);
    }
    cell_model_close(clone);
    cell_model_close(model);
    return 0;
}

static int shapes(const char *folder) {
    wide_model *model;
    wide_model_outputs outputs;
    if (wide_model_open(&model, folder, NULL)) return 1;
    for (int width = 4; width <= 10; width += 6) {
        wide_model_inputs inputs = {.x = x, .x_shape = {1, 3, 8, width}};
        if (wide_model_run(model, &inputs, &outputs)) return 1;
        printf("%.9g\n", outputs.y[8 * 8 * outputs.y_shape[3] - 1]);
    }
    wide_model_close(model);
    return 0;
}

static int decoder(const char *folder) {
    decoder_model *model;
    int64_t token, position, mask[8] = {0};
    decoder_model_inputs inputs = {
        .input_ids = &token, .attention_mask = mask, .position_ids = &position};
    decoder_model_outputs outputs;
    if (decoder_model_open(&model, folder, NULL)) return 1;
    for (position = 0; position < 3; position++) {
        token = 5 + position;
        mask[position] = 1;
        if (decoder_model_run(model, &inputs, &outputs)) return 1;
        printf("%.9g\n", outputs.logits[0]);
    }
    decoder_model_close(model);
    return 0;
}

static int noise(const char *folder) {
    noisy_model *model;
    noisy_model_inputs inputs = {.x = x, .noise = x + 1};
    noisy_model_outputs outputs;
    if (noisy_model_open(&model, folder, NULL) || noisy_model_run(model, &inputs, &outputs)) return 1;
    printf("%.9g\n", outputs.y[0]);
    noisy_model_close(model);
    return 0;
}

static int failed_open(void) {
    cell_model *model;
    if (!cell_model_open(&model, "absent", NULL)) return 1;
    fprintf(stderr, "%s\n", cell_model_error(model));
    cell_model_close(model);
    return 0;
}

int main(int count, char **folders) {
    for (int i = 0; i < 3 * 8 * 10; i++) x[i] = (float)(i % 7 - 3) / 4;
    return count != 5 || state(folders[1]) || shapes(folders[2]) || decoder(folders[3]) ||
           noise(folders[4]) || failed_open();
}

const char *__lsan_default_suppressions(void) { return "leak:cpuinfo_"; }
