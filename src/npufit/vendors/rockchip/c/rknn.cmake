if(RKNN_SMALL)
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
# A board's own copy is often older than the toolkit, so this one goes with the program.
use_sdk(RKNN INSTALL
  HEADER rknn_api.h
  HEADER_FOLDERS include
  LIBRARY ${RKNN_NAME}
  LIBRARY_FOLDERS lib ${RKNN_SYSTEM} Linux/${RKNN_SYSTEM} Android/${RKNN_SYSTEM}
  WHAT "Rockchip's runtime: rknpu2/runtime/${CMAKE_SYSTEM_NAME}/librknn_api in rknn-toolkit2")
