# `headers` and `jni` are the folders of Android's .aar file.
use_sdk(ONNXRUNTIME INSTALL
  HEADER onnxruntime_c_api.h
  HEADER_FOLDERS include include/onnxruntime include/onnxruntime/core/session headers
  LIBRARY onnxruntime
  LIBRARY_FOLDERS lib lib64 jni/${ANDROID_ABI}
  WHAT "onnxruntime's C library, such as conda-forge's onnxruntime-cpp")
# conda's build needs the C++ library of its environment, which is newer than most systems'.
get_filename_component(ONNXRUNTIME_FOLDER "${ONNXRUNTIME_LIBRARY}" DIRECTORY)
if(EXISTS "${ONNXRUNTIME_FOLDER}/../conda-meta" AND NOT WIN32)
  install_libraries("${ONNXRUNTIME_FOLDER}/libstdc++.so.6" "${ONNXRUNTIME_FOLDER}/libgcc_s.so.1")
endif()
