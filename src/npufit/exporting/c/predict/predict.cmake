# The program `predict`. It is left out if libjpeg or libpng is missing, or is for another processor.
if(WIN32)
  message(STATUS "The program `predict` is left out on Windows. The call of that name is there.")
  return()
endif()
include(CheckCSourceCompiles)
include(CMakePushCheckState)
find_package(JPEG QUIET)
find_package(PNG QUIET)
# Debian keeps jconfig.h here, and a cross-compiler does not look for it outside its sysroot.
set(JPEG_CONFIG_FOLDER ${JPEG_INCLUDE_DIR}/${CMAKE_LIBRARY_ARCHITECTURE})
if(JPEG_FOUND AND PNG_FOUND AND NOT NPUFIT_READS_PICTURES)
  unset(NPUFIT_READS_PICTURES CACHE)
  cmake_push_check_state(RESET)
  set(CMAKE_REQUIRED_INCLUDES ${JPEG_CONFIG_FOLDER})
  set(CMAKE_REQUIRED_LIBRARIES JPEG::JPEG PNG::PNG)
  check_c_source_compiles("#include <stdio.h>\n#include <jpeglib.h>\n#include <png.h>
    int main(void) { return !jpeg_std_error(NULL) || !png_access_version_number(); }"
    NPUFIT_READS_PICTURES)
  cmake_pop_check_state()
endif()
if(NOT NPUFIT_READS_PICTURES)
  message(STATUS "The program `predict` is left out, as it needs libjpeg and libpng for the system "
    "that will run it. Add their folder to CMAKE_PREFIX_PATH. On Debian, they are in libjpeg-dev "
    "and libpng-dev.")
  return()
endif()

set(PREDICT ${PROGRAM_PREFIX}predict)
add_executable(${PREDICT} predict/main.c predict/files.c predict/jpeg.c predict/png.c
  predict/exif.c predict/paths.c predict/print.c predict/draw.c)
target_compile_definitions(${PREDICT} PRIVATE _XOPEN_SOURCE=700 _FILE_OFFSET_BITS=64
  MODEL_NAME=${MODEL} MODEL_MACRO=${MODEL_MACRO} MODEL_HEADER="${MODEL}.h"
  MODEL_TAKES_16_BITS=${MODEL_TAKES_16_BITS})
target_include_directories(${PREDICT} SYSTEM PRIVATE ${JPEG_CONFIG_FOLDER})
target_link_libraries(${PREDICT} PRIVATE ${MODEL} JPEG::JPEG PNG::PNG m)
if(NPUFIT_INSTALLS)
  install(TARGETS ${PREDICT} DESTINATION .)
  if(CMAKE_CROSSCOMPILING)
    install_libraries(${JPEG_LIBRARIES} ${PNG_LIBRARY} ${ZLIB_LIBRARIES})
    # The loader searches `lib` only for what the program itself names, so it must name zlib too.
    target_link_options(${PREDICT} PRIVATE -Wl,--no-as-needed)
  endif()
endif()
