# A third party's plugin. Copy this folder anywhere, and build it against an installed Tenure.
if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  cmake_minimum_required(VERSION 3.30)
  project(mapped_file LANGUAGES CXX)
  find_package(tenure REQUIRED)

  tenure_add_plugin(mapped_file_plugin NAME mapped_file SOURCES plugin.cpp)
  set_target_properties(mapped_file_plugin PROPERTIES LIBRARY_OUTPUT_DIRECTORY plugins)
  add_executable(mapped_file main.cpp)
  target_link_libraries(mapped_file PRIVATE tenure::tenure)
else()
  # The same targets, for a build inside Tenure's own tree.
  tenure_add_plugin(mapped_file_plugin NAME mapped_file SOURCES plugin.cpp)
  tenure_bundle(mapped_file_plugin examples/plugins)
  tenure_example(mapped_file main.cpp)
  add_dependencies(mapped_file mapped_file_plugin)
endif()
