# Every file of include/tenure is built in, so that kernels can include it with no path.
set(folder ${PROJECT_SOURCE_DIR}/modules/tensor/include)
file(GLOB_RECURSE headers RELATIVE ${folder} CONFIGURE_DEPENDS ${folder}/tenure/*)
set(entries "")
foreach(header IN LISTS headers)
  set(file ${folder}/${header})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
  file(READ ${file} contents)
  string(APPEND entries "{\"${header}\", R\"built_in(${contents})built_in\"},\n")
endforeach()
file(CONFIGURE OUTPUT built_in_headers.inc CONTENT "@entries@" @ONLY)

tenure_builtin_plugin(nvrtc
  SOURCES advice.cpp diagnostics.cpp functions.cpp host_code.cpp includes.cpp plugin.cpp
          standard_headers.cpp supplements.cpp
  LIBRARIES tenure_toolkit tenure_nvrtc_headers)
target_include_directories(tenure_plugin_nvrtc PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
