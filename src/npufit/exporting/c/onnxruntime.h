/* onnxruntime's engine, also for a vendor whose NPU is one of its providers. */
#ifndef NPUFIT_ONNXRUNTIME_H
#define NPUFIT_ONNXRUNTIME_H

#include <onnxruntime_c_api.h>

#include "engine.h"

typedef int npufit_add_provider(npufit_task *, const OrtApi *, OrtEnv *, OrtSessionOptions *);

#define NPUFIT_MOST_PATH 4096

/* The path as onnxruntime takes it. Windows has wide letters, and needs the room. */
const ORTCHAR_T *npufit_onnxruntime_path(const char *path, ORTCHAR_T room[NPUFIT_MOST_PATH]);

int npufit_onnxruntime_open(npufit_task *task, npufit_add_provider *add_provider);
int npufit_onnxruntime_run(npufit_task *task);
void npufit_onnxruntime_close(npufit_task *task);

/* 0 for no status. Else it releases the status, and fails with its message. */
int npufit_onnxruntime_check(npufit_task *task, OrtStatus *status);

#endif
