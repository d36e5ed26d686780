# Links ${MODEL} with a library of the user's. It is looked for in ${NAME}_ROOT, in
# CMAKE_PREFIX_PATH and in the system. ${NAME}_INCLUDE_DIR and ${NAME}_LIBRARY name it exactly.
# With INSTALL, the install step copies it. The others belong to the board's system and its driver.
function(use_sdk NAME)
  cmake_parse_arguments(SDK "INSTALL" "HEADER;WHAT" "HEADER_FOLDERS;LIBRARY;LIBRARY_FOLDERS" ${ARGN})
  find_path(${NAME}_INCLUDE_DIR ${SDK_HEADER}
    HINTS ${${NAME}_ROOT} PATH_SUFFIXES ${SDK_HEADER_FOLDERS} CMAKE_FIND_ROOT_PATH_BOTH)
  find_library(${NAME}_LIBRARY NAMES ${SDK_LIBRARY}
    HINTS ${${NAME}_ROOT} PATH_SUFFIXES ${SDK_LIBRARY_FOLDERS} CMAKE_FIND_ROOT_PATH_BOTH)
  if(NOT ${NAME}_INCLUDE_DIR OR NOT ${NAME}_LIBRARY)
    message(FATAL_ERROR
      "This model needs ${SDK_WHAT}. Give its folder as -D${NAME}_ROOT=FOLDER. Or give the "
      "folder of ${SDK_HEADER} as -D${NAME}_INCLUDE_DIR, and lib${SDK_LIBRARY}.so as "
      "-D${NAME}_LIBRARY.")
  endif()
  target_include_directories(${MODEL} SYSTEM PRIVATE ${${NAME}_INCLUDE_DIR})
  target_link_libraries(${MODEL} PRIVATE ${${NAME}_LIBRARY})
  if(SDK_INSTALL)
    install_libraries(${${NAME}_LIBRARY})
  elseif(NPUFIT_INSTALLS AND NOT CMAKE_CROSSCOMPILING)
    # This machine is the board, and its loader may not search that folder.
    get_filename_component(FOLDER "${${NAME}_LIBRARY}" DIRECTORY)
    set(CMAKE_INSTALL_RPATH ${CMAKE_INSTALL_RPATH} "${FOLDER}" PARENT_SCOPE)
  endif()
  if(CMAKE_CROSSCOMPILING AND NOT WIN32)
    # The libraries that it needs in turn are on the board.
    target_link_libraries(${MODEL} PRIVATE -Wl,--allow-shlib-undefined)
  endif()
endfunction()
