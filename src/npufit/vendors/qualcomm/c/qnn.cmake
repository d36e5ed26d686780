# The provider's libraries are loaded at run time.
target_link_libraries(${MODEL} PRIVATE ${CMAKE_DL_LIBS})
