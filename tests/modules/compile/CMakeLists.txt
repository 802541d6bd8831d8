tenure_test(compile SOURCES cache_test.cpp compile_test.cpp early_start_test.cpp host_code_test.cpp
            portability_test.cpp survey_test.cpp)
set(sample ${PROJECT_SOURCE_DIR}/tests/cmake/package/standard.cu)
configure_file(${sample} ${PROJECT_BINARY_DIR}/tests/standard.cu COPYONLY)
install(FILES ${sample} DESTINATION tests COMPONENT bundle EXCLUDE_FROM_ALL)
add_dependencies(compile_tests tenure_command)
tenure_test(code CUDA SOURCES code_test.cpp debug_source_test.cpp inference_test.cpp)
