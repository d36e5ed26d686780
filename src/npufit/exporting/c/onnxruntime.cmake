use_sdk(ONNXRUNTIME
  HEADER onnxruntime_c_api.h
  HEADER_FOLDERS include include/onnxruntime include/onnxruntime/core/session
  LIBRARY onnxruntime
  LIBRARY_FOLDERS lib lib64
  WHAT "onnxruntime's C library, such as conda-forge's onnxruntime-cpp")
