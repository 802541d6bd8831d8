if(NOT TENURE_BUILD_EXAMPLES)
  return()
endif()

# Runs an example on the simulated driver, with the check on. cuBLAS must find no real GPU.
function(tenure_simulate name)
  add_test(NAME sim.example.${name} COMMAND ${ARGN})
  set_tests_properties(sim.example.${name} PROPERTIES
    ENVIRONMENT "TENURE_CACHE=0;TENURE_CHECK=1;CUDA_VISIBLE_DEVICES=;${simulated}"
    FAIL_REGULAR_EXPRESSION "simulated driver:;check: ;replayed 0 ")
endfunction()

tenure_simulate(data_parallel data_parallel --small --ranks 3)
tenure_simulate(decode decode --small)
tenure_simulate(demo demo)
tenure_simulate(pipeline pipeline --small)
tenure_simulate(pipeline_unordered pipeline --small --unordered)
set_tests_properties(sim.example.pipeline_unordered PROPERTIES FAIL_REGULAR_EXPRESSION "simulated driver:"
  PASS_REGULAR_EXPRESSION "argument 1 of 'scramble' on stream 'compute' reads 400 bytes .* of 'in 0'")
