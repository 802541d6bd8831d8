tenure_test(tensor SOURCES *_test.cpp)

find_program(TENURE_NVCC nvcc PATHS /usr/local/cuda/bin)
if(TENURE_NVCC)
  add_test(NAME Strided.CompilesUnderNvcc
           COMMAND ${TENURE_NVCC} --ptx -Werror all-warnings
                   -I ${PROJECT_SOURCE_DIR}/modules/tensor/include
                   ${CMAKE_CURRENT_SOURCE_DIR}/strided.cu -o strided.ptx)
endif()
