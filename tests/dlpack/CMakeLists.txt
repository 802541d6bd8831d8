tenure_test(dlpack CUDA SOURCES dlpack_test.cpp)
