if(NPUFIT_CHIP MATCHES "^rv110[36]")
  target_compile_definitions(${MODEL} PRIVATE RKNN_SMALL)
  set(RKNN_NAME rknnmrt)
  set(RKNN_SYSTEM armhf-uclibc)
else()
  set(RKNN_NAME rknnrt)
  if(ANDROID)
    set(RKNN_SYSTEM ${ANDROID_ABI})
  elseif(CMAKE_SIZEOF_VOID_P EQUAL 8)
    set(RKNN_SYSTEM aarch64)
  else()
    set(RKNN_SYSTEM armhf)
  endif()
endif()
use_sdk(RKNN
  HEADER rknn_api.h
  HEADER_FOLDERS include
  LIBRARY ${RKNN_NAME}
  LIBRARY_FOLDERS lib ${RKNN_SYSTEM} Linux/${RKNN_SYSTEM} Android/${RKNN_SYSTEM}
  WHAT "Rockchip's runtime: rknpu2/runtime/Linux/librknn_api in rknn-toolkit2")
