# Every file of include/tenure is built in, so that kernels can include it with no path.
file(GLOB_RECURSE headers RELATIVE ${PROJECT_SOURCE_DIR}/include CONFIGURE_DEPENDS
     ${PROJECT_SOURCE_DIR}/include/tenure/*)
set(entries "")
foreach(header IN LISTS headers)
  set(file ${PROJECT_SOURCE_DIR}/include/${header})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
  file(READ ${file} contents)
  string(APPEND entries "{\"${header}\", R\"built_in(${contents})built_in\"},\n")
endforeach()
file(CONFIGURE OUTPUT built_in_headers.inc CONTENT "@entries@" @ONLY)

tenure_builtin_plugin(nvrtc SOURCES includes.cpp plugin.cpp
                      LIBRARIES tenure_toolkit tenure_nvrtc_headers)
target_include_directories(tenure_plugin_nvrtc PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
