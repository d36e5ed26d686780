# The provider's libraries are loaded at run time, so only the install step needs QNN_ROOT.
target_link_libraries(${MODEL} PRIVATE ${CMAKE_DL_LIBS})
set(QNN_ROOT "" CACHE STRING "The folders with the QNN provider and libQnnHtp.so, joined by ;")
if(NPUFIT_INSTALLS)
  set(QNN_FILES "")
  foreach(FOLDER IN LISTS QNN_ROOT)
    get_filename_component(FOLDER "${FOLDER}" ABSOLUTE)
    list(APPEND CMAKE_BUILD_RPATH "${FOLDER}")
    # With the HTP's own code, which is a Skel.so and on Windows a .cat, for each of its versions.
    file(GLOB FOUND "${FOLDER}/*onnxruntime_providers_qnn.*" "${FOLDER}/*QnnSystem.*"
      "${FOLDER}/*[Qq]nn[Hh]tp*" "${FOLDER}/*HtpPrepare.*")
    list(APPEND QNN_FILES ${FOUND})
    # The Python package's libraries look for their own in ../onnxruntime_qnn.libs.
    get_filename_component(FOLDER "${FOLDER}" REALPATH)
    install(DIRECTORY "${FOLDER}.libs" DESTINATION . OPTIONAL)
  endforeach()
  if(NOT QNN_FILES MATCHES "onnxruntime_providers_qnn\\." OR NOT QNN_FILES MATCHES "QnnHtp\\.")
    install(CODE "message(FATAL_ERROR \"The board needs the QNN provider and libQnnHtp.so. Give \"
      \"the folders that hold them as -DQNN_ROOT=FOLDER, or as -DQNN_ROOT='ONE;OTHER'.\")")
  endif()
  install(FILES ${QNN_FILES} DESTINATION $<IF:$<PLATFORM_ID:Windows>,.,lib>)
endif()
