use_sdk(DNN
  HEADER dnn/hb_dnn.h
  HEADER_FOLDERS include
  LIBRARY dnn
  LIBRARY_FOLDERS lib lib/hbbpu
  WHAT "Horizon's libdnn: /usr on the board, or the folder dnn of its SDK")
