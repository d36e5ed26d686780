/* As much of Ascend's ACL as the stand-in has, with the numbers of its manual. */
#include <stddef.h>
#include <stdint.h>

typedef int aclError;
enum { ACL_SUCCESS, ACL_ERROR_REPEAT_INITIALIZE = 100002 };
typedef enum {
    ACL_FLOAT, ACL_FLOAT16, ACL_INT8, ACL_INT32, ACL_UINT8, ACL_INT16 = 6, ACL_UINT16, ACL_UINT32,
    ACL_INT64, ACL_UINT64, ACL_DOUBLE, ACL_BOOL
} aclDataType;
typedef enum { ACL_DEVICE, ACL_HOST } aclrtRunMode;
typedef enum {
    ACL_MEMCPY_HOST_TO_DEVICE = 1, ACL_MEMCPY_DEVICE_TO_HOST, ACL_MEMCPY_DEVICE_TO_DEVICE
} aclrtMemcpyKind;
typedef enum { ACL_MEM_MALLOC_HUGE_FIRST } aclrtMemMallocPolicy;
typedef void *aclrtContext;
typedef struct aclmdlDesc aclmdlDesc;
typedef struct aclmdlDataset aclmdlDataset;
typedef struct aclDataBuffer aclDataBuffer;

aclError aclInit(const char *);
const char *aclrtGetSocName(void);
aclError aclrtSetDevice(int32_t);
aclError aclrtCreateContext(aclrtContext *, int32_t);
aclError aclrtSetCurrentContext(aclrtContext);
aclError aclrtDestroyContext(aclrtContext);
aclError aclrtGetRunMode(aclrtRunMode *);
aclError aclrtMalloc(void **, size_t, aclrtMemMallocPolicy);
aclError aclrtFree(void *);
aclError aclrtMemcpy(void *, size_t, const void *, size_t, aclrtMemcpyKind);
aclError aclmdlLoadFromFile(const char *, uint32_t *);
aclError aclmdlUnload(uint32_t);
aclError aclmdlExecute(uint32_t, const aclmdlDataset *, aclmdlDataset *);
aclmdlDesc *aclmdlCreateDesc(void);
aclError aclmdlDestroyDesc(aclmdlDesc *);
aclError aclmdlGetDesc(aclmdlDesc *, uint32_t);
size_t aclmdlGetNumInputs(aclmdlDesc *), aclmdlGetNumOutputs(aclmdlDesc *);
size_t aclmdlGetInputSizeByIndex(aclmdlDesc *, size_t), aclmdlGetOutputSizeByIndex(aclmdlDesc *, size_t);
const char *aclmdlGetInputNameByIndex(const aclmdlDesc *, size_t);
const char *aclmdlGetOutputNameByIndex(const aclmdlDesc *, size_t);
aclDataType aclmdlGetInputDataType(const aclmdlDesc *, size_t);
aclDataType aclmdlGetOutputDataType(const aclmdlDesc *, size_t);
aclmdlDataset *aclmdlCreateDataset(void);
aclError aclmdlDestroyDataset(const aclmdlDataset *);
aclError aclmdlAddDatasetBuffer(aclmdlDataset *, aclDataBuffer *);
aclDataBuffer *aclCreateDataBuffer(void *, size_t);
aclError aclDestroyDataBuffer(const aclDataBuffer *);
