/* The few declarations of Sophgo's libbmlib that an export uses. The tests link the real library. */
#pragma once

typedef struct bm_context *bm_handle_t;
typedef enum { BM_SUCCESS } bm_status_t;
/* An export only passes this on, so its size is all that matters. */
typedef struct {
    unsigned long opaque[3];
} bm_device_mem_t;

bm_status_t bm_dev_getcount(int *count);
bm_status_t bm_dev_request(bm_handle_t *device, int number);
bm_status_t bm_memcpy_s2d(bm_handle_t device, bm_device_mem_t to, void *from);
bm_status_t bm_memcpy_d2s(bm_handle_t device, void *to, bm_device_mem_t from);
bm_status_t bm_thread_sync(bm_handle_t device);
bm_status_t bm_thread_sync_from_core(bm_handle_t device, int core);
void bm_free_device(bm_handle_t device, bm_device_mem_t memory);
void bm_dev_free(bm_handle_t device);
