if(TARGET tenure_cudart)
  tenure_example(gemm gemm.cpp)
  target_link_libraries(gemm PRIVATE tenure_cudart)
endif()
