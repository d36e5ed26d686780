/* verify [MODEL_FOLDER [SECONDS]]
 *
 * Runs the stored sample, compares the outputs with the original model's, and times the model.
 * Exit status: 0 it agrees, 1 it differs or does not run, 2 the sample cannot be read. */
#define _POSIX_C_SOURCE 200809L

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#ifdef _WIN32
#include <windows.h>
#endif

#include "judge.h"
#include "program.h"

#define MOST_RUNS 10000

extern const npufit_program NPUFIT_PROGRAM;
static const npufit_program *const program = &NPUFIT_PROGRAM;

#ifdef __SANITIZE_ADDRESS__
/* onnxruntime keeps what it has learnt of the processor until the process ends. */
const char *__lsan_default_suppressions(void) { return "leak:cpuinfo_"; }
const char *__lsan_default_options(void) { return "print_suppressions=0"; }
#endif

static bool files_are_whole(sample *stored, const char *folder) {
    bool whole = true;
    for (int64_t count = next_number(stored); count; count--) {
        const char *name = next_array(stored);
        if (has_checksum(folder, name, next_number(stored))) continue;
        printf("%s/%s is missing, or has changed since the export. Copy it again.\n", folder, name);
        whole = false;
    }
    return whole;
}

static void read_inputs(sample *stored, npufit_tensor *inputs) {
    for (int i = 0; i < program->input_count; i++) {
        inputs[i] = (npufit_tensor){.rank = (int)next_number(stored)};
        for (int axis = 0; axis < inputs[i].rank; axis++) inputs[i].shape[axis] = next_number(stored);
        inputs[i].data = next_array(stored);
    }
}

static bool failed(const npufit_session *model) {
    printf("error: %s\n", npufit_error(model));
    return false;
}

static bool report(const char *name, const char *label, const verdict *worst) {
    printf("  %s%s  ", name, label);
    if (worst->share <= 1) printf("agrees (%.0f%% of its limit)\n", 100 * worst->share);
    else printf("DIFFERS: %s (%.3g times its limit)\n", worst->where, worst->share);
    return worst->share <= 1;
}

/* A stream is a series of calls from a fresh state. */
static bool stream_agrees(npufit_session *model, sample *stored, bool *ran) {
    npufit_tensor inputs[program->input_count + 1], outputs[program->output_count];
    verdict worst[program->output_count];
    memset(worst, 0, sizeof worst);
    const char *label = next_array(stored);
    bool agrees = true;
    npufit_reset(model);
    for (int64_t calls = next_number(stored); calls; calls--) {
        read_inputs(stored, inputs);
        if (npufit_run(model, inputs, outputs, false)) return *ran = failed(model);
        for (int i = 0; i < program->output_count; i++)
            if (next_number(stored)) judge(stored, &outputs[i], &worst[i]);
        if (!next_number(stored)) continue;
#ifdef NPUFIT_PIPELINE
        verdict boxes;
        if (judge_boxes(stored, model, inputs[0].data, &boxes)) return *ran = failed(model);
        agrees = report("the detections", label, &boxes) && agrees;
#endif
    }
    for (int i = 0; i < program->output_count; i++)
        agrees = report(next_array(stored), label, &worst[i]) && agrees;
    return agrees;
}

static bool model_agrees(npufit_session *model, sample stored) {
    bool agrees = true, ran = true;
    for (int64_t streams = next_number(&stored); streams && ran; streams--)
        agrees = stream_agrees(model, &stored, &ran) && agrees;
    return agrees;
}

static bool each_core_agrees(npufit_session *model, sample stored) {
    bool agrees = true;
    for (int core = 0; NPUFIT_CORES > 1 && core < NPUFIT_CORES; core++) {
        npufit_session *clone;
        npufit_options options = {.cores = 1u << core};
        printf("on core %d:\n", core);
        if (npufit_open(&clone, program, NULL, &options, model)) agrees = failed(clone);
        else agrees = model_agrees(clone, stored) && agrees;
        npufit_close(clone);
    }
    return agrees;
}

static double now(void) {
#ifdef _WIN32
    LARGE_INTEGER ticks, rate;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&rate);
    return (double)ticks.QuadPart / (double)rate.QuadPart;
#else
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
#endif
}

static int by_size(const void *one, const void *other) {
    return (*(const double *)one > *(const double *)other) -
           (*(const double *)one < *(const double *)other);
}

/* Of the first stream's first call. */
static bool time_model(npufit_session *model, sample stored, double seconds) {
    static double times[MOST_RUNS];
    npufit_tensor inputs[program->input_count + 1], outputs[program->output_count];
    next_number(&stored);
    next_array(&stored);
    next_number(&stored);
    read_inputs(&stored, inputs);
    int64_t no_tokens = 0;
    if (program->max_length) inputs[program->counter].data = &no_tokens;

    int runs = 0;
    for (double end = now() + seconds; !runs || (runs < MOST_RUNS && now() < end); runs++) {
        double start = now();
        if (npufit_run(model, inputs, outputs, false)) return failed(model);
        times[runs] = now() - start;
    }
    qsort(times, (size_t)runs, sizeof *times, by_size);
    printf("A call takes %.4g ms (the median of %d).\n", 1e3 * times[runs / 2], runs);
    return true;
}

int main(int count, char **words) {
    const char *folder = count > 1 ? words[1] : "model";
    char *rest = NULL;
    double seconds = count > 2 ? strtod(words[2], &rest) : 1;
    if (count > 3 || folder[0] == '-' || (rest && *rest) || !(seconds >= 0)) {
        fprintf(stderr, "usage: %s [MODEL_FOLDER [SECONDS_TO_TIME]]\n", words[0]);
        return 2;
    }
    setvbuf(stdout, NULL, _IONBF, 0); /* a library may crash, or print between these lines */
    sample stored = read_sample(folder);
    if (strcmp(next_array(&stored), NPUFIT_EXPORT)) {
        fprintf(stderr, "error: %s is of another export. Build this program again.\n", folder);
        free(stored.content);
        return 2;
    }
    const char *doubt = next_array(&stored);
    bool whole = files_are_whole(&stored, folder);

    npufit_session *model;
    bool opened = !npufit_open(&model, program, folder, NULL, NULL) || failed(model);
    if (npufit_warning(model)) printf("note: %s\n", npufit_warning(model));
    bool agrees = opened && model_agrees(model, stored) && each_core_agrees(model, stored) &&
                  time_model(model, stored, seconds);
    if (doubt) printf("note: %s\n", doubt);
    puts(agrees && whole ? "The model agrees with the original."
         : agrees        ? "FAILED: these are not the files that were exported."
         : !opened       ? "FAILED: the model does not open here. The error above says why."
                         : "FAILED: the model does not give the original's answers here.");
    npufit_close(model);
    free(stored.content);
    return agrees && whole ? 0 : 1;
}
