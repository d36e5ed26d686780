/* The few declarations of Sophgo's libbmrt that an export uses. The tests link the real library. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "bmlib_runtime.h"

typedef enum {
    BM_FLOAT32, BM_FLOAT16, BM_INT8, BM_UINT8, BM_INT16, BM_UINT16, BM_INT32, BM_UINT32
} bm_data_type_t;
typedef struct {
    int rank, sizes[8];
} bm_shape_t;
typedef struct {
    bm_data_type_t type;
    bm_shape_t shape;
    bm_device_mem_t device_mem;
    int storage;
} bm_tensor_t;
typedef struct {
    const char *name;
    bool dynamic;
    int input_num;
    const char **input_names;
    bm_data_type_t *input_dtypes;
    float *input_scales;
    int output_num;
    const char **output_names;
    bm_data_type_t *output_dtypes;
    float *output_scales;
    int stage_count;
    struct {
        bm_shape_t *input_shapes, *output_shapes;
    } *stages;
    void *unused[6];
    int core_num;
} bm_net_info_t;

void *bmrt_create(bm_handle_t device);
bool bmrt_load_bmodel(void *runtime, const char *path);
void bmrt_get_network_names(void *runtime, const char ***names);
const bm_net_info_t *bmrt_get_network_info(void *runtime, const char *name);
uint64_t bmrt_shape_count(const bm_shape_t *shape);
bool bmrt_tensor(bm_tensor_t *made, void *runtime, bm_data_type_t type, bm_shape_t shape);
bool bmrt_launch_tensor_ex(void *runtime, const char *name, const bm_tensor_t *taken, int inputs,
                           bm_tensor_t *given, int outputs, bool own_memory, bool own_storage);
bool bmrt_launch_tensor_multi_cores(void *runtime, const char *name, const bm_tensor_t *taken,
                                    int inputs, bm_tensor_t *given, int outputs, bool own_memory,
                                    bool own_storage, const int *cores, int count);
void bmrt_destroy(void *runtime);
