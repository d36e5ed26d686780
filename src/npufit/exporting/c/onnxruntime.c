/* An ONNX part in onnxruntime, on the CPU. Its settings are the session's entries, as a list of
 * keys and values that ends in null. */
#include "onnxruntime.h"

#include <string.h>

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#ifdef _WIN32
#include <windows.h>
#endif

typedef struct {
    const OrtApi *api;
    OrtEnv *environment;
    OrtSessionOptions *options;
    OrtSession *session;
    OrtMemoryInfo *memory;
    OrtAllocator *allocator;
    /* Each has one item for each port. `copies` is where an input's values must be copied to. */
    OrtValue **values;
    const char **names;
    void **copies;
    bool *is_fixed;
} state;

int npufit_onnxruntime_check(npufit_task *task, OrtStatus *status) {
    const OrtApi *api = ((state *)task->state)->api;
    if (!status) return 0;
    npufit_fail(task->error, "onnxruntime %s fails on %s: %s", OrtGetApiBase()->GetVersionString(),
                task->path, api->GetErrorMessage(status));
    api->ReleaseStatus(status);
    return -1;
}

const ORTCHAR_T *npufit_onnxruntime_path(const char *path, ORTCHAR_T room[NPUFIT_MOST_PATH]) {
#ifdef _WIN32 /* in the code page in which fopen reads it */
    return MultiByteToWideChar(CP_ACP, 0, path, -1, room, NPUFIT_MOST_PATH) ? room : L"";
#else
    (void)room;
    return path;
#endif
}

#define check npufit_onnxruntime_check
#define TRY(call) \
    do { \
        if (check(task, own->api->call)) return -1; \
    } while (0)

/* On x86 without VNNI, sums of products of bytes can saturate. A part that has such sums says so
 * in its settings, and computes in floats there. */
static bool sums_saturate(void) {
#if defined(__x86_64__)
    unsigned a = 0, b = 0, c = 0, d = 0;
    if (__get_cpuid_count(7, 0, &a, &b, &c, &d) && c & 1u << 11) return false;
    return !(__get_cpuid_count(7, 1, &a, &b, &c, &d) && a & 1u << 4);
#else
    return false;
#endif
}

/* A value that lies in the tensor's own memory. */
static int wrap(npufit_task *task, int port) {
    state *own = task->state;
    npufit_tensor *tensor = npufit_port_tensor(task, port);
    TRY(CreateTensorWithDataAsOrtValue(own->memory, tensor->data, npufit_bytes(tensor),
                                       tensor->shape, (size_t)tensor->rank,
                                       (ONNXTensorElementDataType)tensor->type,
                                       &own->values[port]));
    return 0;
}

static int bind_port(npufit_task *task, int port) {
    state *own = task->state;
    npufit_tensor *tensor = npufit_port_tensor(task, port);
    own->names[port] = task->part->ports[port].name;
    own->is_fixed[port] = npufit_is_fixed(tensor);
    if (!own->is_fixed[port]) return 0;
    if (tensor->data) return wrap(task, port);
    /* The caller's address changes from call to call, and a new value would allocate. */
    TRY(CreateTensorAsOrtValue(own->allocator, tensor->shape, (size_t)tensor->rank,
                               (ONNXTensorElementDataType)tensor->type, &own->values[port]));
    TRY(GetTensorMutableData(own->values[port], &own->copies[port]));
    npufit_array copy = npufit_dense(tensor->type, own->copies[port], tensor->rank, tensor->shape);
    npufit_share_input(task, port, &copy, tensor->rank, tensor->shape);
    return 0;
}

int npufit_onnxruntime_open(npufit_task *task, npufit_add_provider *add_provider) {
    const OrtApi *api = OrtGetApiBase()->GetApi(ORT_API_VERSION);
    if (!api)
        return npufit_fail(task->error, "onnxruntime %s is older than its header. Upgrade it.",
                           OrtGetApiBase()->GetVersionString());
    int count = npufit_port_count(task);
    if (npufit_make_state(task, sizeof(state), 3 * sizeof(void *) + sizeof(bool))) return -1;
    state *own = task->state;
    own->api = api;
    own->values = (OrtValue **)(own + 1);
    own->names = (const char **)(own->values + count);
    own->copies = (void **)(own->names + count);
    own->is_fixed = (bool *)(own->copies + count);

    TRY(CreateEnv(ORT_LOGGING_LEVEL_FATAL, "npufit", &own->environment));
    TRY(DisableTelemetryEvents(own->environment));
    TRY(CreateSessionOptions(&own->options));
    TRY(SetIntraOpNumThreads(own->options, task->options.threads));
    for (const char *const *entry = task->part->settings; entry && *entry; entry += 2)
        if (strcmp(entry[0], "npufit.large_int8_sums"))
            TRY(AddSessionConfigEntry(own->options, entry[0], entry[1]));
        else if (sums_saturate())
            TRY(AddSessionConfigEntry(own->options, "session.disable_quant_qdq", "1"));
    if (add_provider && add_provider(task, api, own->environment, own->options)) return -1;
    ORTCHAR_T room[NPUFIT_MOST_PATH];
    TRY(CreateSession(own->environment, npufit_onnxruntime_path(task->path, room), own->options,
                      &own->session));
    TRY(CreateCpuMemoryInfo(OrtDeviceAllocator, OrtMemTypeDefault, &own->memory));
    TRY(GetAllocatorWithDefaultOptions(&own->allocator));
    for (int port = 0; port < count; port++)
        if (bind_port(task, port)) return -1;
    return 0;
}

/* An output whose size the run has decided. */
static int read_form(npufit_task *task, int port) {
    state *own = task->state;
    npufit_tensor *tensor = npufit_port_tensor(task, port);
    OrtTensorTypeAndShapeInfo *form;
    size_t rank = 0;
    TRY(GetTensorMutableData(own->values[port], &tensor->data));
    TRY(GetTensorTypeAndShape(own->values[port], &form));
    int failed = check(task, own->api->GetDimensionsCount(form, &rank)) ||
                 (rank > NPUFIT_MAX_RANK && npufit_foreign(task, port)) ||
                 check(task, own->api->GetDimensions(form, tensor->shape, rank));
    own->api->ReleaseTensorTypeAndShapeInfo(form);
    tensor->rank = failed ? 0 : (int)rank;
    return failed ? -1 : 0;
}

int npufit_onnxruntime_run(npufit_task *task) {
    state *own = task->state;
    int inputs = task->part->input_count, count = npufit_port_count(task);
    for (int port = 0; port < count; port++) {
        const npufit_tensor *tensor = npufit_port_tensor(task, port);
        if (own->copies[port] && tensor->data)
            memcpy(own->copies[port], tensor->data, npufit_bytes(tensor));
        if (own->is_fixed[port]) continue;
        own->api->ReleaseValue(own->values[port]);
        own->values[port] = NULL;
        if (port < inputs && wrap(task, port)) return -1;
    }
    TRY(Run(own->session, NULL, own->names, (const OrtValue *const *)own->values, (size_t)inputs,
            own->names + inputs, (size_t)(count - inputs), own->values + inputs));
    for (int port = inputs; port < count; port++)
        if (!own->is_fixed[port] && read_form(task, port)) return -1;
    return 0;
}

void npufit_onnxruntime_close(npufit_task *task) {
    state *own = task->state;
    for (int port = 0; port < npufit_port_count(task); port++)
        own->api->ReleaseValue(own->values[port]);
    own->api->ReleaseMemoryInfo(own->memory);
    own->api->ReleaseSession(own->session);
    own->api->ReleaseSessionOptions(own->options);
    if (own->environment) own->api->ReleaseEnv(own->environment);
}

static int open_part(npufit_task *task) { return npufit_onnxruntime_open(task, NULL); }

const npufit_engine npufit_onnxruntime = {open_part, npufit_onnxruntime_run,
                                          npufit_onnxruntime_close};
