# tenure_add_plugin(<target> [NAME <name>] SOURCES <source>...)
#
# Builds <name>.so, or else <target>.so. It exports only its entry point, which keeps plugins apart
# and lets the loader unmap them.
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
