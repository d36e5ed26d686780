if(SOPHGO_SMALL)
  use_sdk(SOPHGO
    HEADER cviruntime.h
    HEADER_FOLDERS include
    LIBRARY cviruntime
    LIBRARY_FOLDERS lib
    WHAT "Sophgo's libcviruntime: the folder cvitek_tpu_sdk")
else()
  if(NOT SOPHGO_ROOT)
    set(SOPHGO_ROOT /opt/sophon/libsophon-current)
  endif()
  set(BMLIB_ROOT ${SOPHGO_ROOT})
  use_sdk(SOPHGO
    HEADER bmruntime_interface.h
    HEADER_FOLDERS include
    LIBRARY bmrt
    LIBRARY_FOLDERS lib
    WHAT "Sophgo's libsophon")
  use_sdk(BMLIB
    HEADER bmlib_runtime.h
    HEADER_FOLDERS include
    LIBRARY bmlib
    LIBRARY_FOLDERS lib
    WHAT "Sophgo's libsophon")
endif()
