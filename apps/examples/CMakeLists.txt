# Builds examples/<name>, and runs it as a test. An example that needs a missing GPU exits with 77,
# which counts as a skip. The example depends on the PLUGINS that it names, or else on all plugins.
function(tenure_example name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "PLUGINS")
  add_executable(${name} ${arg_UNPARSED_ARGUMENTS})
  target_link_libraries(${name} PRIVATE tenure tenure_support tenure_dlpack_headers)
  if(arg_PLUGINS)
    list(TRANSFORM arg_PLUGINS PREPEND tenure_plugin_)
    add_dependencies(${name} ${arg_PLUGINS})
  else()
    add_dependencies(${name} tenure_plugins)
  endif()
  tenure_bundle(${name} examples)
  add_test(NAME example.${name} COMMAND ${name})
  set_tests_properties(example.${name} PROPERTIES SKIP_RETURN_CODE 77 ENVIRONMENT "TENURE_CACHE=0;TENURE_CHECK=1"
                       FAIL_REGULAR_EXPRESSION "check: ")
endfunction()

tenure_add_folders()
