/* As much of Rockchip's interface as the stand-in has, with the numbers of its manual. */
#include <stdint.h>

#ifdef __arm__
typedef uint32_t rknn_context;
#else
typedef uint64_t rknn_context;
#endif

enum { RKNN_SUCC = 0, RKNN_ERR_PARAM_INVALID = -5, RKNN_ERR_MODEL_INVALID = -6 };
typedef enum {
    RKNN_QUERY_IN_OUT_NUM, RKNN_QUERY_INPUT_ATTR, RKNN_QUERY_OUTPUT_ATTR, RKNN_QUERY_SDK_VERSION = 5,
    RKNN_QUERY_NATIVE_INPUT_ATTR = 8, RKNN_QUERY_NATIVE_OUTPUT_ATTR, RKNN_QUERY_NATIVE_NHWC_OUTPUT_ATTR = 11
} rknn_query_cmd;
typedef enum {
    RKNN_TENSOR_FLOAT32, RKNN_TENSOR_FLOAT16, RKNN_TENSOR_INT8, RKNN_TENSOR_UINT8, RKNN_TENSOR_INT16,
    RKNN_TENSOR_UINT16, RKNN_TENSOR_INT32, RKNN_TENSOR_UINT32, RKNN_TENSOR_INT64, RKNN_TENSOR_BOOL
} rknn_tensor_type;
typedef enum { RKNN_TENSOR_QNT_NONE, RKNN_TENSOR_QNT_AFFINE_ASYMMETRIC = 2 } rknn_tensor_qnt_type;
typedef enum {
    RKNN_TENSOR_NCHW, RKNN_TENSOR_NHWC, RKNN_TENSOR_NC1HWC2, RKNN_TENSOR_UNDEFINED
} rknn_tensor_format;
typedef enum { RKNN_NPU_CORE_AUTO, RKNN_NPU_CORE_ALL = 0xffff } rknn_core_mask;

typedef struct { uint32_t n_input, n_output; } rknn_input_output_num;
typedef struct { char api_version[256], drv_version[256]; } rknn_sdk_version;
typedef struct {
    uint32_t index, n_dims, dims[16];
    char name[256];
    uint32_t n_elems, size;
    rknn_tensor_format fmt;
    rknn_tensor_type type;
    rknn_tensor_qnt_type qnt_type;
    int8_t fl;
    int32_t zp;
    float scale;
    uint32_t w_stride, size_with_stride;
    uint8_t pass_through;
    uint32_t h_stride;
} rknn_tensor_attr;
typedef struct {
    void *virt_addr;
    uint64_t phys_addr;
    int32_t fd, offset;
    uint32_t size, flags;
    void *priv_data;
} rknn_tensor_mem;

int rknn_init(rknn_context *, void *, uint32_t, uint32_t, void *);
int rknn_dup_context(rknn_context *, rknn_context *);
int rknn_destroy(rknn_context);
int rknn_query(rknn_context, rknn_query_cmd, void *, uint32_t);
int rknn_set_core_mask(rknn_context, rknn_core_mask);
int rknn_run(rknn_context, void *);
rknn_tensor_mem *rknn_create_mem(rknn_context, uint32_t);
int rknn_destroy_mem(rknn_context, rknn_tensor_mem *);
int rknn_set_io_mem(rknn_context, rknn_tensor_mem *, rknn_tensor_attr *);
