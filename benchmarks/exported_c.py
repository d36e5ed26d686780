"""A call of the exported C library against onnxruntime's own C call, in turns in one process.

    python benchmarks/exported_c.py MODEL.onnx PREFIX

The model has one float input and one output of fixed shape. PREFIX holds onnxruntime's C library.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import npufit

PROGRAM = r"""
#include <onnxruntime_c_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include "program.h"

extern const npufit_program PROGRAM;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

static int by_size(const void *a, const void *b) { return *(double *)a > *(double *)b ? 1 : -1; }

int main(void) {
    const OrtApi *ort = OrtGetApiBase()->GetApi(ORT_API_VERSION);
    const npufit_port *ports = PROGRAM.parts[0].ports;
    npufit_tensor x = PROGRAM.tensors[ports[0].tensor].form, y;
    x.data = malloc(npufit_bytes(&x));
    for (size_t i = 0; i < npufit_bytes(&x) / 4; i++) ((float *)x.data)[i] = rand() / 1e9f - 1;

    enum { SESSIONS = 6, TURNS = 40 };
    double ratios[SESSIONS * TURNS];
    OrtEnv *environment;
    if (ort->CreateEnv(ORT_LOGGING_LEVEL_FATAL, "", &environment)) return 1;
    /* Where a session's weights happen to lie changes its speed, so both are opened many times. */
    for (int number = 0; number < SESSIONS; number++) {
        npufit_session *ours;
        npufit_options one_thread = {.threads = 1};
        OrtSessionOptions *options;
        OrtSession *bare;
        OrtMemoryInfo *memory;
        OrtValue *input, *output = NULL;
        if ((number % 2 && npufit_open(&ours, &PROGRAM, "model", &one_thread, NULL)) ||
            ort->CreateSessionOptions(&options) || ort->SetIntraOpNumThreads(options, 1) ||
            ort->CreateSession(environment, "model/model.onnx", options, &bare) ||
            (number % 2 == 0 && npufit_open(&ours, &PROGRAM, "model", &one_thread, NULL)) ||
            ort->CreateCpuMemoryInfo(OrtDeviceAllocator, OrtMemTypeDefault, &memory) ||
            ort->CreateTensorWithDataAsOrtValue(memory, x.data, npufit_bytes(&x), x.shape, x.rank,
                                                1, &input))
            return 1;
        for (int turn = 0; turn < TURNS; turn++) {
            double start = now();
            if (npufit_run(ours, &x, &y, false)) return 1;
            double middle = now();
            if (ort->Run(bare, NULL, &ports[0].name, (const OrtValue *const *)&input, 1,
                         &ports[1].name, 1, &output))
                return 1;
            ratios[number * TURNS + turn] = (middle - start) / (now() - middle);
        }
        ort->ReleaseSession(bare);
        npufit_close(ours);
    }
    qsort(ratios, SESSIONS * TURNS, sizeof *ratios, by_size);
    printf("a call takes %.3f times the bare engine's (the median of %d turns)\n",
           ratios[SESSIONS * TURNS / 2], SESSIONS * TURNS);
}
"""

with tempfile.TemporaryDirectory() as scratch:
    bundle = npufit.build(sys.argv[1], "cpu", Path(scratch) / "bundle").bundle
    npufit.export(bundle, folder := Path(scratch) / "c")
    (folder / "turns.c").write_text(PROGRAM)
    with (folder / "CMakeLists.txt").open("a") as lists:
        lists.write(
            "add_executable(turns turns.c)\ntarget_link_libraries(turns ${MODEL})\n"
            "target_include_directories(turns PRIVATE runtime ${ONNXRUNTIME_INCLUDE_DIR})\n"
            "target_compile_definitions(turns PRIVATE _GNU_SOURCE PROGRAM=${MODEL}_program)\n"
        )
    prefix = f"-DCMAKE_PREFIX_PATH={Path(sys.argv[2]).absolute()}"
    for words in (["-B", "build", prefix], ["--build", "build"]):
        subprocess.run(["cmake", *words], cwd=folder, check=True, stdout=subprocess.DEVNULL)
    subprocess.run(["build/turns"], cwd=folder, check=True)
