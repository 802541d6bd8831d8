tenure_test(cuda CUDA SOURCES launch_test.cpp)
