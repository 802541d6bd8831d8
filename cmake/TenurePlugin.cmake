# tenure_add_plugin(<target> [NAME <name>] SOURCES <source>...)
#
# Builds a plugin: a shared object that Tenure loads at run time.
#
# - `<target>`: the name of the new target. It is a MODULE library that links `tenure::tenure`. Use
#   the usual `target_*` commands to give it more libraries or options.
# - `NAME`: the name of the file, which is `<name>.so` with no `lib` prefix. The default is
#   `<target>`.
# - `SOURCES`: one or more source files. One of them must define the entry point, `tenure_plugin`.
#
# The plugin exports only its entry point. That keeps plugins' symbols apart, and lets the loader
# unmap a plugin that has been unloaded.
#
# For example, this builds `scratch.so`:
#
#     tenure_add_plugin(scratch SOURCES plugin.cpp)
function(tenure_add_plugin target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" NAME SOURCES)
  if(arg_UNPARSED_ARGUMENTS OR NOT arg_SOURCES)
    message(FATAL_ERROR "write tenure_add_plugin(<target> [NAME <name>] SOURCES <source>...)")
  endif()
  if(NOT DEFINED arg_NAME)
    set(arg_NAME ${target})
  endif()
  add_library(${target} MODULE ${arg_SOURCES})
  set_target_properties(${target} PROPERTIES PREFIX "" OUTPUT_NAME ${arg_NAME})
  target_link_libraries(${target} PRIVATE tenure::tenure)
  target_link_options(${target} PRIVATE
                      "LINKER:--version-script=${CMAKE_CURRENT_FUNCTION_LIST_DIR}/plugin.map")
endfunction()
