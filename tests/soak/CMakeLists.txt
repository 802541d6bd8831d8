tenure_test(soak CUDA SOURCES soak_test.cpp)
