# tenure_add_plugin(<target> <file name> <sources>...)
#
# Builds <file name>.so. It exports only its entry point, which keeps plugins apart and lets the
# loader unmap them.
function(tenure_add_plugin target name)
  add_library(${target} MODULE ${ARGN})
  set_target_properties(${target} PROPERTIES PREFIX "" OUTPUT_NAME ${name})
  target_link_libraries(${target} PRIVATE tenure::tenure)
  target_link_options(${target} PRIVATE
                      "LINKER:--version-script=${CMAKE_CURRENT_FUNCTION_LIST_DIR}/plugin.map")
endfunction()
