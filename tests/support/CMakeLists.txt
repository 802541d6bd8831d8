set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS kernels.cu)
file(READ kernels.cu kernels)
file(CONFIGURE OUTPUT kernels.inc CONTENT "R\"cuda(@kernels@)cuda\"\n" @ONLY)

add_library(tenure_test_support STATIC cuda.cpp main.cpp producer.cpp test.cpp)
target_include_directories(tenure_test_support PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
tenure_skip_optimising(tenure_test_support)
target_link_libraries(tenure_test_support PUBLIC tenure tenure_support tenure_cuda_headers
                      tenure_dlpack_headers GTest::gtest)

if(CMAKE_CXX_COMPILER_ID STREQUAL Clang)
  target_precompile_headers(tenure_test_support PRIVATE libraries.hpp)
endif()
