tenure_find_cuda_libraries(cublas cublas)
if(NOT cublas)
  return()
endif()

# nvcc links these, as it would a user's program. tests/libraries runs them and compares them.
function(tenure_porting_program name folder source)
  set(program ${PROJECT_BINARY_DIR}/${folder}/${name})
  file(RELATIVE_PATH to_lib /${folder} /lib)
  cmake_path(ABSOLUTE_PATH source)
  tenure_compile_with_nvcc(object ${source} -I${CMAKE_CURRENT_SOURCE_DIR})
  add_custom_command(OUTPUT ${program} DEPENDS ${object} tenure
    COMMAND ${CMAKE_COMMAND} -E make_directory ${PROJECT_BINARY_DIR}/${folder}
    COMMAND ${TENURE_NVCC} -arch=compute_75 ${object} -o ${program} ${cublas} -L$<TARGET_FILE_DIR:tenure>
            -ltenure -Xlinker=--allow-shlib-undefined,-rpath=$ORIGIN/${to_lib}
    VERBATIM)
  add_custom_target(${name} ALL DEPENDS ${program})
  add_dependencies(${name} tenure_plugins)
  install(PROGRAMS ${program} DESTINATION ${folder} COMPONENT bundle EXCLUDE_FROM_ALL)
endfunction()

tenure_porting_program(porting_before tests/fixtures before.cu)
tenure_porting_program(porting_after examples after.cu)

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS after.cu)
file(READ after.cu port)
string(REPLACE "monitor.wait(compute);" "" port "${port}")
file(CONFIGURE OUTPUT without_wait.cu CONTENT "@port@" @ONLY)
tenure_porting_program(porting_without_wait tests/fixtures ${CMAKE_CURRENT_BINARY_DIR}/without_wait.cu)
